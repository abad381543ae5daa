"""What starts, fits: no request that the server accepts needs more memory than it planned."""

import math
import random
import re

import pytest
from support import families
from support.checkpoint import write_config
from support.crowd import longest_prompt_among_streams
from support.logprobs import distance
from support.server import Server, refused_start


@pytest.fixture
def dummy(tmp_path, device):
    """Gives the first arguments of a server with random weights for a config."""
    if device == "plain":
        pytest.skip("the plain path plans its memory as the fast one does")

    def write(config):
        write_config(tmp_path, config)
        return [tmp_path, "--load-format", "dummy"]

    return write


@pytest.mark.parametrize("family", [families.llama, families.glm4_moe_lite, families.cohere2])
def test_a_refusal_names_the_very_length_that_auto_takes(dummy, device, family):
    line = [*dummy(family()), "--kv-cache-memory-bytes", "1M", "--max-num-batched-tokens", 64]
    length = int(re.search(r"Pass --max-model-len (\d+)", refused_start(*line, device=device))[1])
    assert f"--max-model-len {length}," in refused_start(*line, "--max-model-len", length + 1, device=device)
    for value in (length, "auto"):
        with Server(*line, "--max-model-len", value, device=device) as server:
            assert server.get("/v1/models").json()["data"][0]["max_model_len"] == length
            assert server.complete([7] * (length - 1), max_tokens=1)["usage"]["total_tokens"] == length


@pytest.mark.parametrize("family", [families.glm4_moe_lite, families.cohere2])
def test_the_longest_prompt_while_eight_streams_decode(dummy, device, family):
    flags = ["--kv-cache-memory-bytes", "1M", "--max-model-len", "auto", "--max-num-batched-tokens", 128]
    with Server(*dummy(family()), *flags, device=device) as server:
        assert "--max-model-len auto" in server.log, "the cache must be what limits the length"
        longest_prompt_among_streams(server)


def test_prompt_logprobs_over_a_large_vocabulary_twice(dummy, device):
    length, vocab = 512, 150_000
    config = families.llama(vocab_size=vocab, hidden_size=64, max_position_embeddings=length)
    prompt = random.Random(0).choices(range(vocab), k=length - 1)
    with Server(*dummy(config), device=device) as server:
        server.complete(prompt, max_tokens=1)  # leaves the prefix cached
        before = server.memory_bytes("VmHWM")
        replies = [server.complete(prompt, echo=True, logprobs=1, max_tokens=1) for _ in range(2)]
        all_logits = 4 * length * vocab
        assert server.memory_bytes("VmHWM") - before < all_logits / 4
    cold, again = (reply["choices"][0]["logprobs"] for reply in replies)
    for found in (cold, again):
        assert len(found["token_logprobs"]) == len(found["top_logprobs"]) == length
        assert all(found["top_logprobs"][1:]) and all(map(math.isfinite, found["token_logprobs"][1:]))
    assert distance(cold["token_logprobs"][1:-1], again["token_logprobs"][1:-1]) < 1e-3
