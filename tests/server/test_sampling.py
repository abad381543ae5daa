"""Sampling fields reach the back end, and logprobs come back in each of their spellings."""

import json
import math
import shutil

import pytest
from support.server import Server

PROMPT = [*b"some prompt"]


def samples(server, prompt=PROMPT, **fields):
    reply = server.complete(
        prompt, **{"max_tokens": 24, "ignore_eos": True, "return_token_ids": True, **fields}
    )
    return [tuple(choice["token_ids"]) for choice in reply["choices"]]


def test_seeds(tiny_server):
    three = samples(tiny_server, seed=5, n=3)
    assert len(set(three)) == 3
    assert samples(tiny_server, seed=5, n=3) == three
    assert samples(tiny_server, [[1, 2], PROMPT], seed=5)[1] == three[0]
    assert samples(tiny_server, seed=6)[0] not in three
    unseeded = samples(tiny_server, n=2) + samples(tiny_server)
    unseeded += samples(tiny_server, seed=-1) + samples(tiny_server, seed=-1)
    assert len(set(unseeded)) == 5


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_way_to_be_greedy(tiny_server, fields):
    logprobs = tiny_server.complete(PROMPT, logprobs=1, ignore_eos=True, **fields)["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [max(top.values()) for top in logprobs["top_logprobs"]]


@pytest.mark.parametrize(
    "penalty, value", [("repetition_penalty", 50), ("presence_penalty", 2), ("frequency_penalty", 2)]
)
def test_penalties_reduce_repetition(tiny_server, penalty, value):
    (free,), (penalized,) = (
        samples(tiny_server, temperature=0, max_tokens=100, **f) for f in ({}, {penalty: value})
    )
    assert len(set(penalized)) > len(set(free))


def test_bias_is_clamped_and_leaves_logprobs_raw(tiny_server):
    assert samples(tiny_server, logit_bias={"0": 1e300, "66": 50}, max_tokens=3) == [(0, 0, 0)]
    reply = tiny_server.complete(PROMPT, logit_bias={"65": 100}, logprobs=0, max_tokens=1)
    forced = reply["choices"][0]["logprobs"]
    assert forced["token_logprobs"] == pytest.approx(tiny_server.score([*PROMPT, 65])[-1:], abs=0.05)


def test_defaults_yield_to_the_request(tiny_model):
    with Server(tiny_model, "--override-generation-config", '{"temperature": 0}') as server:
        assert len(set(samples(server, n=2, temperature=None))) == 1
        assert len(set(samples(server, n=2, temperature=1))) == 2


def test_scoring_as_lm_eval_does(tiny_server):
    """Most byte tokens have the text U+FFFD, and none may hide a likelier one."""
    prompt = [*range(100, 256)]
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 5, "echo": True}
    texts = tiny_server.complete(prompt, **fields)["choices"][0]["logprobs"]
    ids = tiny_server.complete(prompt, **fields, return_tokens_as_token_ids=True)["choices"][0]["logprobs"]
    assert {len(values) for values in texts.values()} == {len(prompt) + 1}
    assert texts["token_logprobs"][0] is None and texts["top_logprobs"][0] is None
    assert ids["tokens"][:-1] == [f"token_id:{token}" for token in prompt]
    assert texts["token_logprobs"][-1] == max(texts["top_logprobs"][-1].values())
    for at in range(1, len(prompt) + 1):
        assert max(texts["top_logprobs"][at].values()) == max(ids["top_logprobs"][at].values())
        assert ids["top_logprobs"][at][ids["tokens"][at]] == ids["token_logprobs"][at]
        assert len(ids["top_logprobs"][at]) in (5, 6)


@pytest.mark.parametrize("prompt, max_tokens", [("the thing", 6), ("the thing", 0), ("a", 0)])
def test_streamed_logprobs_join_to_the_whole(tiny_server, stream, prompt, max_tokens):
    fields = {"prompt": prompt, "max_tokens": max_tokens, "seed": 1, "logprobs": 2, "echo": True}
    (whole,) = tiny_server.complete(**fields)["choices"]
    pieces = [chunk["choices"][0] for chunk in stream(tiny_server, "/v1/completions", **fields)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][name]] == values


def test_text_offsets_count_characters(reciter):
    logprobs = reciter.complete("a the€", echo=True, logprobs=0, max_tokens=1)["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["a", " the", "\ufffd", "\ufffd", "\ufffd", "o"]
    assert logprobs["text_offset"] == [0, 1, 5, 6, 7, 8]


def test_prompt_logprobs_over_the_whole_vocabulary(tiny_model):
    with Server(tiny_model, "--max-logprobs", 296) as server:
        (choice,) = server.complete(PROMPT, prompt_logprobs=-1, logprobs=1, echo=True, max_tokens=1)[
            "choices"
        ]
    first, *rows = choice["prompt_logprobs"]
    assert first is None
    assert all(len(top) <= 2 for top in choice["logprobs"]["top_logprobs"][1:])
    for token, logprob, row in zip(PROMPT[1:], choice["logprobs"]["token_logprobs"][1:-1], rows, strict=True):
        rank = 1 + sum(entry["logprob"] > logprob for entry in row.values())
        assert next(iter(row.items())) == (
            str(token),
            {"logprob": logprob, "rank": rank, "decoded_token": chr(token)},
        )
        assert len(row) == 296
        assert sum(math.exp(entry["logprob"]) for entry in row.values()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_of_the_checkpoint_are_defaults(tiny_model, tiny_server, tmp_path, penalty):
    def tokens(server, **fields):
        reply = server.complete(
            "a", max_tokens=40, temperature=0, ignore_eos=True, return_token_ids=True, **fields
        )
        return reply["choices"][0]["token_ids"]

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({penalty: -2}))
    with Server(folder) as server:
        assert tokens(server) == tokens(tiny_server, **{penalty: -2}) != tokens(tiny_server)
        assert tokens(server, **{penalty: 0}) == tokens(tiny_server)
