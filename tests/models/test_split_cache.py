"""Ranks that each keep only a share of a latent cache give transformers' logprobs and one rank's replies."""

import random
import re

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.drafting import AUTO, DRAFT_CASES, PROMPT, Counts, speculate
from support.gpu import needs_gpu
from support.logprobs import decoding_distance, distance, score_together
from support.machines import Node, ranks_on_one_gpu
from support.server import PATIENCE, Server


def split(model, ranks, *flags, device):
    if device == "cuda":
        return ranks_on_one_gpu(model, ranks, "-dcp", ranks, *flags)
    return Server(model, "-tp", ranks, "-dcp", ranks, *flags, device=device)


@pytest.mark.parametrize(
    ("name", "ranks"), [("kv_b-gptq", 2), ("glm4_moe_lite-as-flash", 2), ("mixed-latent-four-heads", 4)]
)
def test_logprobs_match_transformers(recorded, device, name, ranks):
    """The shortest prompts leave some ranks without any position."""
    model = recorded(name)
    with split(model.folder, ranks, device=device) as server, Server(model.folder, device="plain") as alone:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance(device)
        for prompts in [model.tokens[:1]], [model.tokens[:length] for length in (1, 2, 3, 60)]:
            assert decoding_distance(server, prompts, 8, alone) < 2 * model.tolerance(device)


@needs_gpu
@pytest.mark.parametrize(
    ("name", "ranks", "memory"),
    [("glm4_moe_lite-as-flash", 2, "host"), ("mixed-latent-four-heads", 4, "peer")],
)
def test_cuda_few_rows_are_merged_through_slots(recorded, name, ranks, memory):
    model = recorded(name)
    with (
        ranks_on_one_gpu(model.folder, ranks, "-dcp", ranks, memory=memory) as server,
        Server(model.folder, device="plain") as alone,
    ):
        assert f"go through {memory} memory" in server.log
        for prompts in [model.tokens[:1]], [model.tokens[:length] for length in (1, 2, 3, 60)]:
            assert decoding_distance(server, prompts, 8, alone) < 2 * model.tolerance("cuda")


@pytest.mark.parametrize("drafts", [speculate("mtp", 3), AUTO], ids=["fixed", "auto"])
def test_drafts_stand_as_with_one_rank(tmp_path, device, drafts):
    folder = DRAFT_CASES["lite-packed"]().write(tmp_path)

    def run(server):
        reply = server.complete(PROMPT, max_tokens=40, temperature=0, ignore_eos=True, return_token_ids=True)
        return reply["choices"][0]["token_ids"], Counts.of(server).acceptance

    with Server(folder, *drafts, device=device) as server:
        tokens, acceptance = run(server)
    with split(folder, 2, *drafts, device=device) as server:
        split_tokens, split_acceptance = run(server)
    assert split_tokens == tokens and min(acceptance, split_acceptance) > 0.2
    if drafts != AUTO:  # The link's cost changes which steps draft.
        assert split_acceptance == pytest.approx(acceptance, abs=0.1)


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        ("cpu", []),
        ("cpu", ["--kv-cache-dtype", "int8_per_token_head"]),
        pytest.param("cuda", ["--kv-cache-dtype", "int8_per_token_head"], marks=needs_gpu),
        pytest.param("cuda", [], marks=needs_gpu),
        pytest.param("cuda", ["--kernel", "mma"], marks=needs_gpu),
        pytest.param("cuda", ["--kv-cache-dtype", "fp8", "--batch-invariant"], marks=needs_gpu),
    ],
    ids=["cpu", "cpu-int8", "cuda-int8", "cuda", "cuda-mma", "cuda-fp8-invariant"],
)
def test_long_prompts_in_chunks(tmp_path, device, flags):
    """Every token takes every expert, so rounding cannot tip a router."""
    config = families.glm4_moe_lite(n_routed_experts=4, num_experts_per_tok=4, max_position_embeddings=4096)
    folder = Checkpoint(config).write(tmp_path)
    prompts = [random.Random(length).choices(range(256), k=length) for length in (5, 301, 40, 2400)]
    flags = [*flags, "--max-num-batched-tokens", 1001, "--max-num-seqs", 4]

    with Server(folder, *flags, device=device) as alone, split(folder, 2, *flags, device=device) as server:
        pairs = zip(score_together(server, prompts), score_together(alone, prompts), strict=True)
        distances = [distance(*pair) for pair in pairs]
        distances.append(decoding_distance(server, [prompts[0][:1], prompts[1]], 8, alone))
    assert max(distances) < 0.03, distances


def test_a_rank_holds_only_its_share(tmp_path):
    folder = Checkpoint(families.glm4_moe_lite(num_attention_heads=4, num_key_value_heads=4)).write(tmp_path)

    def sizes(*flags):
        with Server(folder, "-tp", 4, "--kv-cache-memory-bytes", "9M", *flags) as server:
            return map(int, re.search(r"(\d+) bytes per token, capacity (\d+)", server.log).groups())

    (whole_bytes, whole_tokens), (own_bytes, tokens) = sizes(), sizes("-dcp", 4)
    assert 4 * own_bytes == whole_bytes and tokens == 4 * whole_tokens


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("glm4_moe", ["-tp", 2, "-dcp", 2], "this model has grouped-query layers"),
        ("glm4_moe_lite", ["-dcp", 2], "expected 1, or the same power of two"),
        ("glm4_moe_lite", ["-tp", 3, "-dcp", 3], "expected 1, or the same power of two"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, family, flags, message):
    with Node(Checkpoint(getattr(families, family)()).write(tmp_path), *flags) as node:
        assert node.process.wait(PATIENCE) != 0 and message in node.log
