"""Faults that other servers have had with these models."""

import re

import numpy as np
import pytest
from support import families
from support.cases import CASES, LATENT_FORMATS
from support.checkpoint import write_config
from support.logprobs import decoding_distance, distance, next_logprob
from support.server import CACHE_VALUE_BYTES, Server


def test_expert_zero_points_over_their_whole_range(recorded, device):
    experts = [w for name, w in CASES["ct4-asymmetric"].build().weights.items() if "experts" in name]
    assert all(set(matrix.zeros.flat) == set(range(16)) for matrix in experts)
    model = recorded("ct4-asymmetric")
    # Steps of four rows: few enough that experts are indexed directly, without sorting.
    with Server(model.folder, "--max-num-batched-tokens", 4, "--max-num-seqs", 1, device=device) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance(device)


def test_symmetric_gptq_experts_store_their_zero_point_less_one(recorded, device):
    checkpoint = CASES["gptq4-symmetric"].build()
    tensors, weights = checkpoint.tensors(), checkpoint.dequantized()
    assert all((t == 0x77777777).all() for name, t in tensors.items() if name.endswith("qzeros"))
    for module in ("0.mlp", "1.mlp.experts.0"):
        assert weights[f"model.layers.{module}.down_proj.weight"][0, :3].tolist() == [-4, 0, 3.5]
    model = recorded("gptq4-symmetric")
    with Server(model.folder, "--max-num-batched-tokens", 4, "--max-num-seqs", 1, device=device) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance(device)


def test_glm_routes_by_sigmoid_and_its_bias_only_chooses(recorded, device):
    """With logits [2, 0, -1, 1] and bias [0, 0, 0.6, 0], experts 0 and 2 run with weights 1.379 and 0.421."""
    model, weights = recorded("fixed-router"), CASES["fixed-router"].build().dequantized()

    def mlp(name, x):
        gate, up, down = (
            weights[f"model.layers.0.mlp.{name}.{m}_proj.weight"] for m in ("gate", "up", "down")
        )
        return (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T

    x = weights["model.embed_tokens.weight"][model.tokens[:-1]]
    x = x + 1.379 * mlp("experts.0", x) + 0.421 * mlp("experts.2", x) + mlp("shared_experts", x)
    x = x / np.sqrt((x * x).mean(1, keepdims=True)) * weights["model.norm.weight"]
    logits = x @ weights["lm_head.weight"].T
    expected = logits[np.arange(len(x)), model.tokens[1:]] - np.log(np.exp(logits).sum(1))
    assert distance(model.logprobs, expected) < 0.001
    with Server(model.folder, device=device) as server:
        assert distance(server.score(model.tokens), expected) < model.tolerance(device)


def chunked(model, rows, device):
    flags = ["--max-num-batched-tokens", rows, "--max-num-seqs", 4, "--enable-prompt-tokens-details"]
    return Server(model.folder, *flags, device=device)


def cached_distance(server, model, lengths):
    """The distance over prompts of these lengths, and the fewest tokens that one took from the cache."""
    logprobs, hits = zip(
        *(next_logprob(server, model.tokens[:n], model.tokens[n]) for n in lengths), strict=True
    )
    return distance(logprobs, [model.logprobs[n - 1] for n in lengths]), min(hits)


@pytest.mark.parametrize("name", LATENT_FORMATS)
def test_packed_kv_b_proj_across_chunks_and_cache_hits(recorded, name, device):
    model = recorded(name)
    tolerance = model.tolerance(device)
    with chunked(model, 64, device) as server:
        for length in (63, 64, 65, 1000):
            found = server.score(model.tokens[:length])
            assert distance(found, model.logprobs[: length - 1]) < tolerance, length
        assert distance(found[-64:], model.logprobs[935:999]) < tolerance
        found, hit = cached_distance(server, model, range(1010, 1030))
        assert hit >= 900
        assert found < 1.5 * tolerance  # few values


@pytest.mark.parametrize("name", LATENT_FORMATS)
def test_packed_kv_b_proj_in_long_chunks_and_decoding(recorded, name, device):
    model = recorded(name)
    # The plain path has one way to attend, which the test above has taken to full length.
    length = 200 if device == "plain" else len(model.tokens)
    with chunked(model, 600, device) as server:
        found = server.score(model.tokens[:length])
        assert distance(found, model.logprobs[: length - 1]) < model.tolerance(device)
        assert decoding_distance(server, [model.tokens[: length - 30]], 30) < model.tolerance(device)


def test_mla_caches_only_the_latent(tmp_path, device):
    """47 layers of 512 + 64 values in 16 bits are 54,144 bytes a token, whatever the number of heads."""
    config = families.glm4_moe_lite(num_hidden_layers=47, num_attention_heads=4, n_routed_experts=4)
    write_config(tmp_path, config)
    flags = ["--load-format", "dummy", "--kv-cache-memory-bytes", 4096 * 47 * 576 * CACHE_VALUE_BYTES[device]]
    with Server(tmp_path, *flags, "--spec-method", "none", device=device) as server:
        assert re.search(r"\b4,?096 tokens", server.log), server.log


def test_cohere2_layer_pattern_around_the_window(recorded, device):
    model = recorded("cohere2")
    tolerance = model.tolerance(device)
    with chunked(model, 7, device) as server:
        for _cold_then_cached in range(2):
            lengths = (15, 16, 17, 100)
            found, _ = cached_distance(server, model, lengths)
            assert found < 2 * tolerance  # few values
            for length in lengths:
                found = server.score(model.tokens[:length])
                assert distance(found, model.logprobs[: length - 1]) < 1.5 * tolerance, length
        found, hit = cached_distance(server, model, range(100, 150))
        assert hit >= 64
        assert found < tolerance
