"""Drafts that nobody asked for: they gain where they can, and give way where they would do harm."""

import re
from itertools import pairwise

import pytest
from support import families, full_size
from support.checkpoint import write_config
from support.command import run_nibble
from support.drafting import AUTO, MTP, NO_DRAFTS, RING, Counts, estimated_gain, predictable, silence
from support.logprobs import distance, generate
from support.server import Server, refused_start

GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def tokens_of(server, prompt, count, **fields):
    return server.complete(prompt, max_tokens=count, **GREEDY, **fields)["choices"][0]["token_ids"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return silence(predictable(families.glm4_moe, doubt=0)).write(tmp_path_factory.mktemp("default"))


@pytest.fixture(scope="module")
def server(model, device):
    with Server(model, *AUTO, device=device) as server:
        yield server


def test_the_mtp_layer_drafts_where_nothing_repeats(server):
    before = Counts.of(server)
    assert tokens_of(server, RING[:5], 200) == RING[5:205]
    counts = Counts.of(server) - before
    assert counts.acceptance == 1 and counts.by_position[0] > 20 and not any(counts.by_position[7:])


def test_lookup_drafts_deeper_than_the_layer_where_text_repeats(server):
    before = Counts.of(server)
    assert tokens_of(server, RING + RING[:40], 200) == RING[40:240]
    assert (Counts.of(server) - before).by_position[7] > 5


def test_drafts_stop_where_none_is_accepted(model, device):
    """Drafts know nothing of the bias, which rules out every successor, and the penalty prevents repeats."""
    with Server(model, *AUTO, device=device) as server:
        bias = {str(token): -100 for token in RING[1::2]}
        tokens_of(server, RING[:1], 100, logit_bias=bias, presence_penalty=2)
        assert 0 < Counts.of(server).drafted < 12 and estimated_gain(server) > 0.9


def test_a_request_gets_the_same_steps_and_bits_every_time(tmp_path, device):
    """Here the layers count, and drafts are often wrong."""
    folder = predictable(families.glm4_moe_lite).write(tmp_path)
    with Server(folder, *AUTO, "--no-enable-prefix-caching", device=device) as server:
        runs = []
        for other in range(3):
            generate(server, [RING[other:9], RING[:3]], 20 + 30 * other, seed=other)
            before = Counts.of(server)
            fields = {"max_tokens": 300, "temperature": 0.5, "seed": 1, "logprobs": 1, "ignore_eos": True}
            reply = server.complete(RING[:9], **fields)["choices"][0]
            runs.append((reply, vars(Counts.of(server) - before)))
        assert runs[0] == runs[1] == runs[2] and runs[0][1]["drafted"] > 20


@pytest.mark.parametrize("invariant", [False, True], ids=["usual", "invariant"])
@pytest.mark.parametrize("family", [families.glm4_moe, families.glm4_moe_lite], ids=["grouped", "latent"])
def test_mixed_depths_beside_prompts_leave_the_logprobs_alone(tmp_path, family, invariant, device):
    """The layers count. Some replies can be copied and some cannot, and later prompts join in chunks."""
    if device == "plain":
        pytest.skip("the other paths cover it")
    folder = predictable(family, doubt=0.5).write(tmp_path)
    prompts = [RING[i:] + RING[: i + 20] if i % 3 else RING[i : i + 9] for i in range(9)]
    flags = ["--max-num-seqs", 6, "--max-num-batched-tokens", 128, *["--batch-invariant"] * invariant]
    with Server(folder, *AUTO, *flags, device=device) as server:
        replies = generate(server, prompts, 120, temperature=0) + generate(
            server, prompts[1:2], 120, temperature=0
        )
        for prompt, (tokens, logprobs) in zip(prompts + prompts[1:2], replies, strict=True):
            assert tokens == [RING[(RING.index(prompt[-1]) + 1 + i) % 256] for i in range(120)]
            scored = server.score(prompt + tokens)[-120:]
            assert scored == logprobs if invariant else distance(logprobs, scored) < 0.02
        counts = Counts.of(server)
        assert counts.by_position[0] > counts.by_position[7] > 0


@pytest.mark.parametrize(("first", "misses"), [(0, True), (3000, False)], ids=["common", "rare"])
def test_drafts_read_only_the_common_tokens_where_the_reply_keeps_to_those(tmp_path, device, first, misses):
    """The text runs through low or high tokens of the vocabulary, but for two that are very high."""
    text = list(range(first + 300, first + 700))
    text[350], text[351] = 4000, 4001  # Of two in a row, at least one is drafted.
    checkpoint = predictable(families.glm4_moe, successors=dict(pairwise(text)), doubt=0, vocab_size=4096)
    with Server(silence(checkpoint).write(tmp_path), *AUTO, device=device) as server:
        assert tokens_of(server, text[:140], 240) == text[140:380]
        counts = Counts.of(server)
        assert counts.drafted > 50 and counts.acceptance > 0.8 and (counts.acceptance < 1) == misses


def test_the_metrics_show_the_gain(server):
    tokens_of(server, RING[:5], 200)
    assert estimated_gain(server) > 1.02


@pytest.mark.parametrize("fault", ["dropped", "damaged"])
def test_lookup_remains_without_a_usable_layer(tmp_path, fault):
    checkpoint = silence(predictable(families.glm4_moe))
    missing = MTP if fault == "dropped" else MTP + "eh_proj"
    kept = {name: tensor for name, tensor in checkpoint.tensors().items() if not name.startswith(missing)}
    with Server(checkpoint.write(tmp_path, tensors=kept)) as server:
        assert tokens_of(server, RING + RING[:40], 60) == RING[40:100]
        assert Counts.of(server).acceptance == 1
    assert "Drafts: up to 15 a step, by looking up" in server.log
    assert bool(re.search("Drafting by lookup alone: the MTP layer.*eh_proj", server.log)) == (
        fault == "damaged"
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cache_that_just_holds_the_context_still_does(model, ranks):
    flags = ["-tp", ranks, "--max-model-len", 256]
    with Server(model, *flags, *NO_DRAFTS) as plain:
        token_bytes = int(re.search(r"Cache: (\d+) bytes per token", plain.log)[1])
    flags += ["--kv-cache-memory-bytes", 256 * token_bytes]
    with Server(model, *flags) as server:
        for start in (6, 7, 20):
            loop = tokens_of(server, RING[:start], 256 - start, allowed_token_ids=RING[:30])
            assert loop[: 30 - start] == RING[start:30]
        assert Counts.of(server).acceptance > 0.5
    assert "Drafting by lookup alone" in server.log
    assert "does not fit" in refused_start(model, *flags, "--spec-method", "mtp")


def test_a_small_budget_of_rows_keeps_its_sequences(model):
    with Server(model, "--max-num-seqs", 4, "--max-num-batched-tokens", 4) as server:
        assert [tokens for tokens, _ in generate(server, [RING[:9]] * 4, 30, temperature=0)] == [
            RING[9:39]
        ] * 4
    assert "4 sequences at once" in server.log


def test_on_a_gpu_the_layer_gives_way_to_the_context(tmp_path):
    write_config(tmp_path, full_size.MODELS["flash"]())

    def plan(memory, length, *flags):
        line = ["--load-format", "dummy", "--dry-run", memory, "--max-model-len", length]
        done = run_nibble("serve", tmp_path, *line, *flags)
        log = done.stdout + done.stderr
        assert done.returncode == 0, log
        return log, int(re.search(r"Limits: (\d+) tokens", log)[1])

    _, longest = plan("24G", "auto", *NO_DRAFTS, "--max-num-seqs", 16, "--max-num-batched-tokens", 2048)
    log, length = plan("24G", longest, *AUTO)
    assert length == longest and "MTP formats" not in log and re.search("lookup alone|Not drafting", log)
    assert "from the MTP layer" in plan("24G", longest // 2, *AUTO)[0]
    log, length = plan("22G", "auto", *AUTO)
    assert "lookup alone" in log and length > 0.9 * plan("22G", "auto", *NO_DRAFTS)[1]
