"""With routed experts in host memory, a GPU gives the bits that it gives with all of them resident."""

import json

import pytest
from support import full_size
from support.cases import CASES
from support.checkpoint import Checkpoint, write_config
from support.command import run_nibble
from support.drafting import DRAFT_CASES, NO_DRAFTS, PROMPT, speculate
from support.families import glm4_moe_lite
from support.formats import CompressedTensors
from support.gpu import needs_gpu
from support.logprobs import generate
from support.machines import ranks_on_one_gpu
from support.server import Server
from support.tiers import metric

pytestmark = needs_gpu

TOKENS = CASES["glm4_moe"].tokens
LIMITS = ["--max-num-batched-tokens", 100, "--max-num-seqs", 16, "--kv-cache-memory-bytes", "64M"]


def offload(pool_bytes):
    return ["--cpu-offload-gb", 1, "--offloaded-expert-pool-bytes", pool_bytes]


def replies(server, tokens):
    """One prompt at a time, since a batch's bits depend on who shares a step. The lengths reach the direct
    kernels, the fetching of sorted experts and streaming, and the longest takes two chunks."""
    lengths = 1, 3, 7, 20, 60, len(tokens)
    return [(server.score(tokens[-n - 1 :]), generate(server, [tokens[:n]], 10, seed=n)) for n in lengths]


def counts(server):
    return [metric(server, f"offloaded_expert_{name}_total") for name in ("hits", "queries")]


def expert_bytes(folder):
    run = run_nibble("inspect", folder, "--gpu", "H100", "--cpu-offload-gb", 1, "--json")
    return json.loads(run.stdout)["host_expert_bytes"]


@pytest.mark.parametrize(
    "name",
    [
        *("glm4_moe", "glm4_moe_lite-as-flash", "qwen3_moe", "cohere2_moe", "cohere2_moe-averaged"),
        *("mixed-glm4_moe", "mixed-glm4_moe_lite", "mixed-fp8-nvfp4"),
        *("qwen3_5_moe-mixed", "qwen3_5_moe-fp8-nvfp4", "glm5_next-nvfp4"),
    ],
)
def test_cuda_families_and_formats_keep_their_bits(recorded, name):
    model = recorded(name)
    line = [model.folder, *LIMITS, *NO_DRAFTS]
    with Server(*line, device="cuda") as server:
        expected = replies(server, model.tokens)
    with Server(*line, *offload(expert_bytes(model.folder) // 3), device="cuda") as server:
        assert replies(server, model.tokens) == expected
        hits, queries = counts(server)
        assert 0 < hits < queries


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Four layers of 24 experts, of 27 KiB each. Each staging buffer is used twice in a step."""
    config = glm4_moe_lite(n_routed_experts=24, num_hidden_layers=5)
    return Checkpoint(config, CompressedTensors()).write(tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize(
    ("flags", "offloaded"),
    [
        (NO_DRAFTS, offload("200K")),  # fewer slots than a step needs
        (NO_DRAFTS, ["--cpu-offload-gb", 0.0015, "--offloaded-expert-pool-bytes", "600K"]),  # half the layers
        (["--kernel", "mma", *NO_DRAFTS], offload("1M")),
        (speculate("ngram", 2), offload("1M")),
        (speculate("ngram", 7), offload("1M")),
    ],
)
def test_cuda_pools_that_evict_keep_the_bits(deep_model, flags, offloaded):
    with Server(deep_model, *LIMITS, *flags, device="cuda") as server:
        expected = replies(server, TOKENS)
    with Server(deep_model, *LIMITS, *flags, *offloaded, device="cuda") as server:
        assert replies(server, TOKENS) == expected
        hits, queries = counts(server)
        assert 0 < hits < queries


def test_cuda_a_pool_without_a_slot_keeps_the_bits(deep_model):
    with Server(deep_model, *LIMITS, *NO_DRAFTS, device="cuda") as server:
        expected = replies(server, TOKENS)
    with Server(deep_model, *LIMITS, *NO_DRAFTS, *offload(1), device="cuda") as server:
        assert replies(server, TOKENS) == expected
        hits, queries = counts(server)
        assert hits == 0 < queries


@pytest.mark.parametrize("drafts", [NO_DRAFTS, speculate("mtp", 2)], ids=["plain", "drafts"])
def test_cuda_real_widths_keep_their_bits(tmp_path, drafts):
    """Experts of this size take long enough to arrive for a kernel that does not wait to be caught."""
    write_config(tmp_path, full_size.flash(4) | {"vocab_size": 1024, "eos_token_id": 1, "pad_token_id": 1})
    line = [tmp_path, "--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", 1024, *drafts]
    tokens = 3 * TOKENS
    with Server(*line, "--max-num-seqs", 4, device="cuda") as server:
        expected = replies(server, tokens), generate(server, [[1]], 200, seed=1)
    with Server(*line, "--max-num-seqs", 4, *offload("600M"), device="cuda") as server:
        assert (replies(server, tokens), generate(server, [[1]], 200, seed=1)) == expected
        hits, queries = counts(server)
        assert 0 < hits < queries


def test_cuda_batches_keep_their_bits(deep_model):
    prompts = [TOKENS[i : 9 * i + 1] for i in range(16)]
    line = [deep_model, *LIMITS, *NO_DRAFTS, "--batch-invariant"]
    with Server(*line, device="cuda") as server:
        expected = generate(server, prompts, 30, seed=1)
    with Server(*line, *offload("1M"), device="cuda") as server:
        assert generate(server, prompts, 30, seed=1) == expected


def test_cuda_a_prompt_leaves_the_experts_of_decoding_on_the_gpu(deep_model):
    """Three tokens need at most 48 experts, and the pool has 75 slots."""

    def misses_of_reply(server):
        before = counts(server)
        generate(server, [[5]], 3, seed=1)
        hits, queries = (now - then for now, then in zip(counts(server), before, strict=True))
        return queries - hits

    with Server(deep_model, *LIMITS, *NO_DRAFTS, *offload("2M"), device="cuda") as server:
        assert misses_of_reply(server) > 0
        misses_of_reply(server)
        for length in 3, 20, 150:
            server.complete(TOKENS[-length:], max_tokens=1)
        assert misses_of_reply(server) == 0


def test_cuda_the_mtp_layer_drafts_as_before(tmp_path):
    line = [DRAFT_CASES["lite-packed"]().write(tmp_path), *LIMITS, *speculate("mtp", 3)]
    with Server(*line, device="cuda") as server:
        expected = generate(server, [PROMPT], 40, seed=1)
    with Server(*line, *offload("100K"), device="cuda") as server:
        assert generate(server, [PROMPT], 40, seed=1) == expected


@pytest.mark.parametrize("flags", [[], ["-ep"]], ids=["cut", "dealt"])
def test_cuda_ranks_keep_their_bits(recorded, flags):
    model = recorded("glm4_moe_lite-as-flash" if flags else "mixed-glm4_moe")
    with ranks_on_one_gpu(model.folder, 2, *LIMITS, *NO_DRAFTS, *flags) as server:
        expected = replies(server, model.tokens)
    half_of_a_ranks = offload(expert_bytes(model.folder) // 4)
    with ranks_on_one_gpu(model.folder, 2, *LIMITS, *NO_DRAFTS, *flags, *half_of_a_ranks) as server:
        assert replies(server, model.tokens) == expected
        hits, queries = counts(server)
        assert hits < queries
