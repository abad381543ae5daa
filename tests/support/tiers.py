"""What the tests and the benchmark of the KV cache's tiers share."""

import random
import re
from collections import Counter

from support.server import until

PROMPT_TOKENS = 300
SMALL_CACHE = ["--kv-cache-memory-bytes", "2M", "--max-model-len", 384]


def tokens(text, count=PROMPT_TOKENS, vocab=256):
    """The same ids for the same `text`, and others for another."""
    return random.Random(text).choices(range(vocab), k=count)


def by_tier(server, name):
    found = re.findall(rf'^vllm:{name}\{{.*source="(\w+)"\}} (\d+)$', server.get("/metrics").text, re.M)
    assert found, name
    return Counter({tier: int(value) for tier, value in found})


def hits(server):
    return by_tier(server, "prompt_tokens_cached_by_source_total")


def metric(server, name):
    return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)$", server.get("/metrics").text, re.M)[1])


def wait_for_copies(server):
    until(lambda: not metric(server, "kv_cache_pending_copies"))


def ask(server, text, **fields):
    """A reply's tokens with the logprobs of their alternatives, and the tokens that each tier gave to it."""
    before = hits(server)
    fields = {
        "max_tokens": 8,
        "seed": 1,
        "ignore_eos": True,
        "logprobs": 5,
        "return_token_ids": True,
    } | fields
    reply = server.complete(tokens(text), **fields)
    found = hits(server) - before
    assert found.total() == reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return (reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]), found


def flood(server):
    """Fills the device's cache with other prompts."""
    wait_for_copies(server)
    capacity = int(re.search(r"capacity (\d+) tokens", server.log)[1])
    others = [tokens(f"other {i}") for i in range(3 * capacity // (2 * PROMPT_TOKENS) + 2)]
    server.complete(others, max_tokens=1, cache_salt=str(by_tier(server, "kv_cache_saved_bytes_total")))
    wait_for_copies(server)
