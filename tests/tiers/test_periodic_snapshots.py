"""A long history with recurrent state keeps most of its hit when its end is evicted or edited."""

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.logprobs import sampled_reply
from support.server import Server
from support.tiers import tokens, wait_for_copies

PAGE_BYTES = 8192
PERIOD = 8 * 3 * 16  # tokens: a snapshot takes three pages
HISTORY = tokens("history", 1800)
CHUNKS = ["--max-num-batched-tokens", 100, "--max-num-seqs", 2, "--max-model-len", 1900]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = families.qwen3_5(linear_num_value_heads=4, linear_value_head_dim=16)
    return Checkpoint(config).write(tmp_path_factory.mktemp("model"))


def cache_of(pages):
    return ["--kv-cache-memory-bytes", pages * PAGE_BYTES]


def test_an_edit_costs_a_period_at_most(model):
    edited = HISTORY[:1300] + tokens("edit", 20)
    with Server(model, *CHUNKS) as server:
        sampled_reply(server, HISTORY, 1, 0)
        found, cached = sampled_reply(server, edited, 5, 0)
        assert cached == 3 * PERIOD
    with Server(model, "--no-enable-prefix-caching") as cold:
        assert sampled_reply(cold, edited, 5, 0)[0] == found


def ask_in_turn(server, *prompts):
    """Returns the last one's reply, and how many of its tokens were cached."""
    for prompt in prompts:
        result = sampled_reply(server, prompt, 5, 0)
        wait_for_copies(server)
    return result


def others(*lengths):
    return [tokens(length, length) for length in lengths]


# Below, the second turn neither takes nor reads a periodic snapshot. Other prompts then evict its end.
def test_they_outlast_the_end_of_their_history_on_the_device(model):
    with Server(model, *CHUNKS, *cache_of(160)) as server:
        expected, _ = ask_in_turn(server, HISTORY[:1700], HISTORY)
        assert ask_in_turn(server, *others(1000), HISTORY) == (expected, 3 * PERIOD)


def test_they_do_in_host_memory(model):
    with Server(model, *CHUNKS, *cache_of(130), "--kv-offloading-size", 160 * PAGE_BYTES / 2**30) as server:
        expected, _ = ask_in_turn(server, HISTORY[:1700], *others(1500), HISTORY)
        assert ask_in_turn(server, *others(1800, 700), HISTORY) == (expected, 2 * PERIOD)


def test_they_do_on_the_disk(model, tmp_path):
    flags = [*CHUNKS, "--kv-cache-dir", tmp_path, "--kv-cache-dir-size", "1400K"]
    with Server(model, *flags) as server:
        expected, _ = ask_in_turn(server, HISTORY[:1700], HISTORY)
        ask_in_turn(server, *others(1000))
    with Server(model, *flags) as server:
        assert ask_in_turn(server, HISTORY) == (expected, 3 * PERIOD)
