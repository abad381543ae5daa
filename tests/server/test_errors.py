"""A bad request gets a JSON 4xx that names its field, and harms no other."""

import json
import random

import pytest

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "clock"}}]
GOOD = {
    "/v1/completions": {"prompt": "\n"},
    "/v1/chat/completions": {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}

BAD_IN_BOTH = {
    "model": [5],
    "temperature": [-1, "hot", 1e300],
    "top_p": [0, 1.1],
    "top_k": [-2, 1.5],
    "min_p": [2],
    "repetition_penalty": [0],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "seed": [10**30, "1"],
    "n": [0, 129, True],
    "best_of": [2],
    "max_tokens": [0, -1, 2**40],
    "max_completion_tokens": [0],
    "min_tokens": [-1, 600],
    "logit_bias": [[], {"296": 1}, {"-1": 1}, {"01": 1}, {"a": 1}, {"1": "x"}, dict.fromkeys(range(1025), 1)],
    "stop": ["", [1], {}, ["x" * 9000] * 2],
    "stop_token_ids": [1, [296], [1] * 1024],
    "prompt_logprobs": [21, -1],
    "stream": ["yes"],
    "stream_options": [{"include_usage": True}, 1],
    "priority": [1],
    "cache_salt": ["", "a\0b"],
    "request_id": ["x" * 257],
    "truncate_prompt_tokens": [-2, 513],
    "truncation_side": ["up"],
    "response_format": [{"type": "yaml"}, {}, "text"],
    "structured_outputs": ["a"],
    "guided_json": [1],
    "allowed_token_ids": [[], [-1], 1],
    "bad_words": [[""], [1], "a"],
    "use_beam_search": [True],
}
BAD = {
    "/v1/completions": BAD_IN_BOTH
    | {
        "prompt": [None, "", [], [[]], 5, [296], [-1], [1, "a"], ["a", 1], [[[1]]], [1.5], ["a"] * 2049],
        "logprobs": [21, True],
        "suffix": ["a"],
    },
    "/v1/chat/completions": BAD_IN_BOTH
    | {
        "messages": [None, [], "Hi", [5], [{"content": "Hi"}], [{"role": "user", "content": 5}]],
        "logprobs": [1],
        "top_logprobs": [1, 21],
        "tools": [{}, "clock"],
        "tool_choice": ["any", "required"],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [[]],
    },
    "/tokenize": {"prompt": [None, [1]], "add_special_tokens": [1]},
    "/detokenize": {"tokens": [None, "a", [-1], [296], [None]]},
}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["Content-Type"] == "application/json"
    error = response.json()["error"]
    assert list(error) == ["message", "type", "param", "code"]
    assert (error["code"], error["type"]) == (status, "NotFoundError" if status == 404 else "BadRequestError")
    return error


@pytest.mark.parametrize("path, field", [(path, field) for path in BAD for field in BAD[path]])
def test_a_bad_field_is_named(reciter, path, field):
    for value in BAD[path][field]:
        error = error_of(reciter.post(path, {**GOOD[path], field: value}))
        assert error["param"].startswith(field) and field in error["message"], value


@pytest.mark.parametrize(
    "fields, named",
    [
        ({"tools": TOOLS}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        ({"stream": True, "stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_bad_combinations(reciter, fields, named):
    assert named in error_of(reciter.post("/v1/chat/completions", {"messages": HELLO, **fields}))["message"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_null_and_switched_off_fields_are_accepted(reciter, path):
    off = {
        "response_format": {"type": "text"},
        "bad_words": [],
        "use_beam_search": False,
        "stop": [],
        "top_k": -1,
    }
    for fields in dict.fromkeys(BAD[path]), off:
        assert reciter.call(path, **fields | GOOD[path])["usage"]["completion_tokens"] == 13


@pytest.mark.parametrize("path", GOOD)
def test_an_unknown_model(reciter, path):
    assert (
        "`other` does not exist"
        in error_of(reciter.post(path, {**GOOD[path], "model": "other"}), 404)["message"]
    )


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000, "{}".encode("utf-16")], ids=range(6)
)
def test_a_body_that_is_no_json_object(reciter, body):
    assert "JSON object" in error_of(reciter.post("/v1/completions", data=body))["message"]


def test_a_body_saved_on_windows(reciter):
    response = reciter.post("/v1/completions", data=b'\xef\xbb\xbf{\r\n"prompt": "o"\r\n}\r\n')
    assert response.json()["choices"][0]["text"] == "k!"


@pytest.mark.parametrize("streamed", [False, True])
def test_overflow_has_the_wording_that_clients_match(reciter, streamed):
    body = {"prompt": [[1], [1] * 500], "max_tokens": 13, "stream": streamed}
    message = error_of(reciter.post("/v1/completions", body))["message"]
    assert "maximum context length is 512 tokens" in message
    assert "you requested 13 output tokens and your prompt contains at least 500 input tokens" in message
    for size in 512, 10_000_000:
        body = {"messages": [{"role": "user", "content": "x" * size}], "stream": streamed}
        assert (
            "maximum context length is 512" in error_of(reciter.post("/v1/chat/completions", body))["message"]
        )


def test_size_limits(reciter):
    assert "32 MiB" in error_of(reciter.post("/tokenize", data=b" " * (33 << 20)), 413)["message"]
    assert "32 MiB" in error_of(reciter.post("/tokenize", data=b" " * (65 << 20)), 413)["message"]
    assert "JSON values" in error_of(reciter.post("/tokenize", {"x": [0] * 2_200_000}), 413)["message"]
    assert reciter.call("/tokenize", prompt="a", x='\\",' * 2_200_000)["count"] == 1
    body = {"prompt": [[1] * 400] * 16, "n": 128, "prompt_logprobs": 20}
    assert "split the request" in error_of(reciter.post("/v1/completions", body))["message"]


def test_json_inside_strings_is_counted_before_it_is_parsed(reciter):
    half = json.dumps({"a": [{}] * 600_000})
    calls = [{"function": {"name": "f", "arguments": text}} for text in (half, json.dumps(half))]
    body = {"messages": [{"role": "assistant", "tool_calls": calls}, *HELLO]}
    assert "JSON values" in error_of(reciter.post("/v1/chat/completions", body))["message"]
    body = {"prompt": "a", "guided_json": half + "no JSON"}
    assert "expected at most 1048576" in error_of(reciter.post("/v1/completions", body))["message"]


def test_min_tokens_must_leave_a_token_allowed(reciter):
    body = {"prompt": "a", "allowed_token_ids": [97], "stop_token_ids": [97], "min_tokens": 3}
    assert error_of(reciter.post("/v1/completions", body))["param"] == "min_tokens"
    reply = reciter.call("/v1/completions", **body | {"allowed_token_ids": [97, 98], "max_tokens": 3})
    assert reply["choices"][0]["text"] == "bbb"


def test_unknown_routes_and_methods(reciter):
    error_of(reciter.get("/v1/models2"), 404)
    for method in "GET", "PUT", "OPTIONS":
        response = reciter.session.request(method, reciter.url + "/v1/completions")
        assert method in error_of(response, 405)["message"] and response.headers["Allow"] == "POST"


def test_any_mix_of_values_is_answered(reciter):
    values = [
        None,
        True,
        False,
        0,
        1,
        2,
        -1,
        0.5,
        1e-40,
        2**31,
        2**63,
        "",
        "a",
        "\0",
        [],
        [1],
        ["a"],
        {},
        {"1": 1},
    ]
    rng = random.Random(0)
    statuses = set()
    for _ in range(600):
        path = rng.choice(list(GOOD))
        names = rng.sample([*BAD[path], "echo", "ignore_eos", "return_token_ids"], rng.randint(1, 3))
        body = GOOD[path] | {name: rng.choice(values) for name in names}
        response = reciter.post(path, body)
        assert response.status_code in (200, 400, 404), body
        assert ('{"error":' in response.text) != response.ok, body
        statuses.add(response.status_code)
    assert {200, 400} <= statuses
    assert reciter.complete("o")["choices"][0]["text"] == "k!"
