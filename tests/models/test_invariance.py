"""With --batch-invariant, a reply has the same bits whatever the batch, chunks, cache or drafts."""

import pytest
from support import families
from support.cases import CASES
from support.checkpoint import Checkpoint
from support.drafting import NO_DRAFTS, speculate
from support.formats import CompressedTensors, Gptq
from support.gpu import needs_gpu
from support.logprobs import distance, generate
from support.machines import ranks_on_one_gpu
from support.server import Server

PROMPT = [(7 * i * i + i) % 256 for i in range(300)]
OTHERS = [PROMPT[i : 18 * i] for i in range(1, 16)]
MODELS = {
    "latent": (
        lambda: Checkpoint(families.glm4_moe_lite(num_nextn_predict_layers=1), CompressedTensors()),
        "mtp",
    ),
    "grouped": (lambda: Checkpoint(families.glm4_moe(num_nextn_predict_layers=1), Gptq()), "mtp"),
    "recurrent": (lambda: Checkpoint(families.qwen3_5_moe(num_nextn_predict_layers=1), Gptq()), "mtp"),
    "windowed": (lambda: CASES["cohere2"].build(), "ngram"),
}


def replies(server, others=()):
    """Greedy and seeded. Each prompt of a request has the request's seed."""
    draws = [{"temperature": 0}, {"seed": 5}]
    return [generate(server, [*others, PROMPT], 20, **draw)[-1] for draw in draws]


@pytest.mark.parametrize("kernel", ["auto", "mma"])
@pytest.mark.parametrize("name", MODELS)
def test_cold_cached_crowded_chunked_and_drafted(tmp_path, name, device, kernel):
    if kernel == "mma" and device != "cuda":
        pytest.skip("only a GPU has families of kernels")
    build, method = MODELS[name]
    folder, flags = build().write(tmp_path), ["--batch-invariant", "--kernel", kernel]
    with Server(folder, *flags, *NO_DRAFTS, device=device) as server:
        cold = replies(server)
        assert replies(server) == cold
        assert replies(server, OTHERS) == cold
        assert server.score(PROMPT + cold[0][0])[-20:] == cold[0][1]
    flags = ["--kernel", kernel, "--max-num-batched-tokens", 70, "--max-num-seqs", 16, *speculate(method, 3)]
    with Server(folder, *flags, device=device, env={"VLLM_BATCH_INVARIANT": "1"}) as server:
        assert replies(server, OTHERS) == cold
        assert replies(server) == cold


@pytest.mark.parametrize("name", ["mixed-glm4_moe", "kv_b-others", "mixed-fp8-nvfp4", "qwen2-window"])
def test_it_still_matches_transformers(recorded, name, device):
    model = recorded(name)
    with Server(model.folder, "--batch-invariant", device=device) as server:
        whole = server.score(model.tokens)
        assert distance(whole, model.logprobs) < model.tolerance(device)
        assert server.score(model.tokens[:3]) == whole[:2]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=needs_gpu)], ids=["cpu", "cuda"])
def test_four_ranks(tmp_path, on_gpu):
    build, _ = MODELS["grouped"]
    folder, flags = build().write(tmp_path), ["--batch-invariant", "--no-enable-prefix-caching"]
    with ranks_on_one_gpu(folder, 4, *flags) if on_gpu else Server(folder, "-tp", 4, *flags) as server:
        assert replies(server, OTHERS) == replies(server)
