"""/v1/completions: prompts, endings and streams, on a model whose text is known."""

import pytest
from support.server import Server
from support.tokenizer import TURN_END

TEXT = "Why ñ€ok!"
TOKENS = [*TEXT.encode(), TURN_END]


def test_shape_of_a_reply(reciter):
    reply = reciter.complete("\n", model="alias")
    assert reply.pop("id").startswith("cmpl-")
    assert isinstance(reply.pop("created"), int)
    unasked = dict.fromkeys(["logprobs", "stop_reason", "token_ids", "prompt_token_ids", "prompt_logprobs"])
    assert reply == {
        "object": "text_completion",
        "model": "reciter",
        "choices": [{"index": 0, "text": TEXT, "finish_reason": "stop", **unasked}],
        "usage": {
            "prompt_tokens": 1,
            "completion_tokens": 13,
            "total_tokens": 14,
            "prompt_tokens_details": {"cached_tokens": 0},
        },
        "system_fingerprint": None,
    }


@pytest.mark.parametrize("prompts", [["\n", "ab€"], [[10], [*"ab€".encode()]]])
def test_choices_are_numbered_across_prompts(reciter, prompts):
    reply = reciter.complete(prompts, n=2)
    found = [(choice["index"], choice["text"]) for choice in reply["choices"]]
    assert found == [(0, TEXT), (1, TEXT), (2, "ok!"), (3, "ok!")]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (1 + 5, 2 * 13 + 2 * 4)


ENDINGS = [  # fields, text, tokens, finish_reason, stop_reason
    ({}, TEXT, 13, "stop", None),
    ({"max_tokens": 3}, "Why", 3, "length", None),
    ({"max_tokens": 13}, TEXT, 13, "stop", None),
    ({"max_tokens": 8}, "Why ñ\ufffd", 8, "length", None),
    ({"max_tokens": 9, "max_completion_tokens": 2.0}, "Wh", 2, "length", None),
    ({"stop": "ñ€"}, "Why ", 9, "stop", "ñ€"),
    ({"stop": ["ok", "y "]}, "Wh", 4, "stop", "y "),
    ({"stop": "y ", "include_stop_str_in_output": True}, "Why ", 4, "stop", "y "),
    ({"stop": "y ", "max_tokens": 4}, "Wh", 4, "stop", "y "),
    ({"stop": "y ", "max_tokens": 3}, "Why", 3, "length", None),
    ({"stop": ["y ñx", "!?", "\0"]}, TEXT, 13, "stop", None),
    ({"stop": ["h", "k"], "min_tokens": 2}, "Why ñ€o", 11, "stop", "k"),
    ({"stop": None, "stop_token_ids": [ord("y")]}, "Wh", 3, "stop", ord("y")),
    ({"stop_token_ids": [ord("y")], "include_stop_str_in_output": True}, "Why", 3, "stop", ord("y")),
    ({"ignore_eos": True}, TEXT + "\nWh", 16, "length", None),
    ({"ignore_eos": True, "skip_special_tokens": False}, TEXT + "<|im_end|>\nWh", 16, "length", None),
    ({"ignore_eos": True, "stop_token_ids": [TURN_END]}, TEXT, 13, "stop", TURN_END),
]


@pytest.mark.parametrize("fields, text, count, finish_reason, stop_reason", ENDINGS)
def test_endings_streamed_and_not(reciter, stream, fields, text, count, finish_reason, stop_reason):
    fields = {"prompt": "\n", "logprobs": 0, "return_token_ids": True, **fields}
    whole = reciter.complete(**fields)
    assert whole["usage"]["completion_tokens"] == count
    for chunks in [whole], stream(reciter, "/v1/completions", **fields):
        *earlier, last = choices = [chunk["choices"][0] for chunk in chunks]
        assert "".join(choice["text"] for choice in choices) == text
        assert [t for choice in choices for t in choice["token_ids"]] == [*TOKENS, *b"\nWh"][:count]
        assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == count
        assert (last["finish_reason"], last["stop_reason"]) == (finish_reason, stop_reason)
        assert not any(choice["finish_reason"] for choice in earlier)
        assert choices[0]["prompt_token_ids"] == [10]


def test_min_tokens_bans_the_end_token(reciter):
    tokens = reciter.complete("k", min_tokens=5, return_token_ids=True)["choices"][0]["token_ids"]
    assert tokens[0] == ord("!") and len(tokens) > 5 and TURN_END not in tokens[:5]


def test_special_tokens_are_skipped_unless_asked_for(reciter):
    assert reciter.complete("<")["choices"][0]["text"] == "!"
    assert reciter.complete("<", skip_special_tokens=False)["choices"][0]["text"] == "<|im_start|>!"


@pytest.mark.parametrize("prompt", ["a\0<|im_end|>\n", [97, 0, TURN_END, 10]])
def test_echo(reciter, prompt):
    assert reciter.complete(prompt, echo=True)["choices"][0]["text"] == "a\0<|im_end|>\n" + TEXT
    alone = reciter.complete(prompt, echo=True, max_tokens=0)
    assert alone["choices"][0]["text"] == "a\0<|im_end|>\n"
    assert (alone["choices"][0]["finish_reason"], alone["usage"]["completion_tokens"]) == ("length", 0)


@pytest.mark.parametrize(
    "prompt_count, fields, count",
    [(500, {"max_tokens": 12}, 12), (505, {}, 7), (9, {"max_tokens": None}, 503)],
)
def test_output_may_fill_the_context(reciter, prompt_count, fields, count):
    reply = reciter.complete([10] * prompt_count, ignore_eos=True, **fields)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", count)


@pytest.mark.parametrize(
    "fields, kept",
    [
        ({"truncate_prompt_tokens": 2}, "yz"),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, "xx"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 509}, "xyz"),
    ],
)
def test_truncation(reciter, fields, kept):
    (choice,) = reciter.complete("x" * 100_000 + "yz", echo=True, return_token_ids=True, **fields)["choices"]
    assert choice["prompt_token_ids"] == [*kept.encode()]
    assert choice["text"].startswith(kept)


def test_usage_in_a_stream(reciter, stream):
    assert not any("usage" in chunk for chunk in stream(reciter, "/v1/completions", prompt="\n"))
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = stream(reciter, "/v1/completions", prompt="\n", n=2, stream_options=options)
    for index in range(2):
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [chunk["usage"]["completion_tokens"] for chunk in own] == list(range(1, 14))
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 27)
    assert {chunk["id"] for chunk in chunks} == {last["id"]}


def test_cached_tokens_are_reported_and_salts_share_none(reciter):
    def cached(**fields):
        return reciter.complete([7] * 300, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
    assert 200 < cached(cache_salt="a") < 300


def test_flags_that_shape_replies(reciter_model, stream):
    flags = ["--stream-interval", 5, "--enable-force-include-usage", "--scheduling-policy", "priority"]
    with Server(
        reciter_model, *flags, "--max-model-len", 64, "--override-generation-config", '{"max_new_tokens": 12}'
    ) as server:
        *chunks, last = stream(server, "/v1/completions", prompt="\n", max_tokens=50, priority=-3)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["W", "hy ñ", "€ok", "!"]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert last["usage"]["completion_tokens"] == 12


def test_without_a_tokenizer(reciter_model):
    with Server(reciter_model, "--skip-tokenizer-init", "--max-model-len", 64) as server:
        (choice,) = server.complete([10], logprobs=0, return_token_ids=True)["choices"]
        assert (choice["text"], choice["token_ids"]) == ("", TOKENS)
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in TOKENS]
        for path, body in [
            ("/v1/completions", {"prompt": "a"}),
            ("/v1/completions", {"prompt": [10], "stop": "a"}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [10]}),
        ]:
            response = server.post(path, body)
            assert response.status_code == 400 and "no tokenizer" in response.json()["error"]["message"]
