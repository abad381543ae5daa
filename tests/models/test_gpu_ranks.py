"""NCCL ranks that share one GPU give transformers' logprobs and one rank's replies."""

import re

import pytest
from support.drafting import AUTO, DRAFT_CASES, PROMPT, Counts, speculate
from support.logprobs import decoding_distance, distance
from support.machines import PATIENCE, ranks_on_one_gpu
from support.server import Server, has_gpu

pytestmark = pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU")


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("kv_b-gptq", 2, []),
        ("cohere2-four-heads", 4, []),
        ("mixed-glm4_moe", 2, []),
        ("mixed-latent-four-heads", 4, []),
        ("glm4_moe_lite-as-flash", 2, ["-ep"]),
        ("qwen3_moe-respelled", 4, ["-ep"]),
        ("qwen3_5_moe-mixed", 2, []),
        ("glm5_next-fp8", 2, []),
        ("glm5_next-nvfp4", 4, ["-ep"]),
    ],
)
def test_cuda_ranks_match_transformers(recorded, name, ranks, flags):
    model = recorded(name)
    with ranks_on_one_gpu(model.folder, ranks, *flags) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance("cuda")
        with Server(model.folder, device="plain") as reference:
            for prompts in [model.tokens[:9]], [model.tokens[:length] for length in range(1, 7)]:
                assert decoding_distance(server, prompts, 12, reference) < 2 * model.tolerance("cuda")
        assert re.search(r"Link: NCCL 2\.\d+ over sockets on lo; a reduction takes \d+ us", server.log)
        assert server.stop() == 0 and all(other.process.wait(PATIENCE) == 0 for other in server.others)


def replies(server):
    """The first two compare the ranks' winners only; the last gathers whole rows of logits."""
    fields = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    draws = [
        {"temperature": 0},
        {"seed": 1, "temperature": 1.5},
        {"seed": 2, "temperature": 1.5, "top_p": 0.9},
    ]
    return [server.complete(PROMPT, **fields, **draw)["choices"][0]["token_ids"] for draw in draws]


@pytest.mark.parametrize(
    ("name", "ranks", "drafts"),
    [
        ("lite-packed", 2, speculate("mtp", 3)),
        ("gptq-bf16", 4, speculate("mtp", 3)),
        ("lite-packed", 2, AUTO),
    ],
    ids=["latent", "grouped", "auto"],
)
def test_cuda_ranks_draft_as_one_does(tmp_path, name, ranks, drafts):
    folder = DRAFT_CASES[name]().write(tmp_path)
    with Server(folder, *drafts, device="cuda") as server:
        expected, own_counts = replies(server), Counts.of(server)
    with ranks_on_one_gpu(folder, ranks, *drafts) as server:
        assert replies(server) == expected and expected[0] != expected[1]
        assert Counts.of(server).acceptance == pytest.approx(
            own_counts.acceptance, abs=0.1 if drafts == AUTO else 0.05
        )


def test_cuda_ranks_end_when_one_dies(tiny_model):
    with ranks_on_one_gpu(tiny_model, 2) as server:
        server.complete([1, 2, 3], max_tokens=2)
        server.others[0].process.kill()
        assert server.post("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 50}).status_code == 503
        assert server.process.wait(PATIENCE) == 1 and re.search("[Rr]ank 1", server.log)
