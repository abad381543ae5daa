"""Other requests, and a cache too small for them all, change a reply's speed and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.logprobs import decoding_distance, distance, generate
from support.server import CACHE_VALUE_BYTES, Server

# What one token keeps in the cache: layers * values.
TOKEN_VALUES = {"glm4_moe": 2 * 256, "ct4-asymmetric": 2 * 576, "cohere2": 4 * 256}


@pytest.mark.parametrize("name", TOKEN_VALUES)
def test_prompts_scored_together_match_transformers(recorded, name, device):
    model = recorded(name)
    lengths = [150, 33, 64, 97, 65, 128, 40, 149]
    flags = ["--max-num-batched-tokens", 100, "--max-num-seqs", 6]
    with Server(model.folder, *flags, device=device) as server, ThreadPoolExecutor(len(lengths)) as pool:
        for found in pool.map(lambda length: server.score(model.tokens[:length]), lengths):
            assert distance(found, model.logprobs[: len(found)]) < 1.5 * model.tolerance(device)


@pytest.mark.parametrize("name", TOKEN_VALUES)
def test_a_reply_is_the_same_alone_and_in_a_batch(recorded, name, device):
    model = recorded(name)
    prompts = [model.tokens[i : 6 * i + 1] for i in range(12)]
    with Server(model.folder, device=device) as server:
        together = generate(server, prompts, 16, temperature=0)
        alone = [generate(server, [prompt], 16, temperature=0)[0] for prompt in prompts]
    if device == "plain":
        assert together == alone
    # Elsewhere rounding may break a near tie either way. Up to that step, itself included, logprobs agree.
    found, expected = [], []
    for (tokens, logprobs), (own_tokens, own_logprobs) in zip(together, alone, strict=True):
        steps = next((i + 1 for i in range(16) if tokens[i] != own_tokens[i]), 16)
        found += logprobs[:steps]
        expected += own_logprobs[:steps]
    assert len(found) > 12 * 8
    assert distance(found, expected) < model.tolerance(device)


@pytest.mark.parametrize("name", TOKEN_VALUES)
def test_preempted_sequences_resume_where_they_were(recorded, name, device):
    """Six short prompts start together, and grow to three times what the cache holds."""
    model = recorded(name)
    prompts = [model.tokens[10 * i : 10 * i + 5] for i in range(6)]
    cache_bytes = 320 * TOKEN_VALUES[name] * CACHE_VALUE_BYTES[device]
    flags = ["--kv-cache-memory-bytes", cache_bytes, "--max-model-len", 192]
    with Server(
        model.folder, *flags, "--max-num-batched-tokens", 32, "--max-num-seqs", 8, device=device
    ) as server:
        assert decoding_distance(server, prompts, 155) < model.tolerance(device)
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance(device)
