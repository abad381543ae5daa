"""tool_choice "required" and named: calls come in the model's own markup and fit their schemas."""

import json

import jsonschema
import pytest
from support.server import GLM_PARSERS, Server

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
SCHEMAS = {
    "clock": None,
    "edit": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "text": {"type": "string"}},
        "required": ["path", "text"],
    },
    "scan": {
        "type": "object",
        "properties": {
            "dir": {"type": "string", "minLength": 2, "maxLength": 5},
            "depth": {"type": "integer", "minimum": 1, "maximum": 9},
            "hidden": {"type": "boolean"},
            "globs": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
            "opts": {"type": "object"},
        },
        "required": ["dir", "depth"],
    },
    "scan_more": {
        "properties": {
            "unit": {"$ref": "#/$defs/unit"},
            "day": {"type": "string", "format": "date"},
            "code": {"type": "string", "pattern": "^[a-c]{2}$"},
            "limit": {"type": ["integer", "null"]},
            "from": {"anyOf": [{"$ref": "#/$defs/point"}, {"const": "here"}]},
            "path": {"type": "array", "items": {"$ref": "#/properties/from"}, "maxItems": 2},
            "anything": {},
        },
        "required": ["unit", "day", "code", "limit", "from", "path"],
        "additionalProperties": False,
        "$defs": {"unit": {"type": "string", "enum": ["°C", "°F", "12"]}, "point": POINT},
    },
    "escaped": {
        "properties": {"unit": {"$ref": "#/$defs/m~1s%20only"}},
        "required": ["unit"],
        "additionalProperties": False,
        "$defs": {"m/s only": {"type": "string", "enum": ["m/s", "7"]}},
    },
    "count": {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": s}} for name, s in SCHEMAS.items()]


def named(name):
    return {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}}


def checked_calls(choice):
    """The names of a reply's calls, which must be all there is to it."""
    assert not choice["message"]["content"] and choice["finish_reason"] != "length", choice["message"]
    calls = [call["function"] for call in choice["message"]["tool_calls"]]
    for call in calls:
        schema = SCHEMAS[call["name"]] or {"const": {}}
        jsonschema.validate(
            json.loads(call["arguments"]), schema, format_checker=jsonschema.FormatChecker([])
        )
    return [call["name"] for call in calls]


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_named_tool_is_called_once(glm, sample, name):
    bias = {"</think>": 4, "</arg_value>": 4, "</arg_key>": 4, '"': 4, "]": 3, "}": 3, ",": 2, " ": 2}
    for choice in sample(glm, bias, n=12, **named(name)):
        assert checked_calls(choice) == [name]


def test_required_gives_one_call_or_more(glm, sample):
    fields = {"tools": TOOLS[:3], "tool_choice": "required", "n": 16}
    choices = sample(glm, **fields)
    calls = [checked_calls(choice) for choice in choices]
    assert {choice["finish_reason"] for choice in choices} == {"tool_calls"}
    assert {name for names in calls for name in names} == {"clock", "edit", "scan"}
    assert max(map(len, calls)) > 1 and any(choice["message"]["reasoning"] for choice in choices)
    for choice in sample(glm, **fields, parallel_tool_calls=False, return_token_ids=True):
        assert len(checked_calls(choice)) == 1


def test_tags_inside_a_json_value_do_not_end_the_call(glm, sample):
    value = ["a</arg_value></tool_call>b</arg_value><arg_key>"]
    schema = {"properties": {"a": {"type": "array", "const": value}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    (choice,) = sample(glm, n=1, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": value}


def test_a_forced_call_may_end_the_thinking(glm, sample, ids):
    (choice,) = sample(glm, {"<tool_call>": 100}, n=1, return_token_ids=True, **named("clock"))
    assert choice["token_ids"][0] == ids["<tool_call>"] and checked_calls(choice) == ["clock"]


def test_a_forced_call_sets_response_format_aside(glm, sample):
    (choice,) = sample(glm, n=1, response_format={"type": "json_object"}, **named("edit"))
    assert checked_calls(choice) == ["edit"]


# As each family's template writes a past call.
MARKUP = {
    "glm47": "<tool_call>f<arg_key>a</arg_key><arg_value>b</arg_value></tool_call>",
    "glm45": "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>b</arg_value>\n</tool_call>",
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call>",
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"a":"b"}}\n</tool_call>',
    "llama3_json": '{"name": "f", "parameters": {"a":"b"}}',
    "cohere_command3": '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "f", '
    '"parameters": {"a":"b"}}\n]<|END_ACTION|>',
}


@pytest.mark.parametrize("parser", MARKUP)
def test_each_family_calls_in_its_own_markup(marked_model, sample, parser):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser]
    schema = {"type": "object", "properties": {"a": {"const": "b"}}, "required": ["a"]}
    fields = {"tool_choice": "required", "chat_template_kwargs": {"opening": ""}, "return_token_ids": True}
    with Server(marked_model, *flags) as server:
        bias = {"<|START_THINKING|>": -100, "<": -100, "0": 20, '"': 40} | dict.fromkeys(" \n\r\t", -100)
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        (choice,) = sample(server, bias, n=1, tools=tools, parallel_tool_calls=False, **fields)
        output = server.call("/detokenize", tokens=choice["token_ids"][:-1])["prompt"]
        assert output.lstrip("\n") == MARKUP[parser]

        bias = {
            "<|END_THINKING|>": 5,
            "</parameter>": 4,
            "</arg_value>": 4,
            '"': 4,
            "]": 3,
            "}": 3,
            ",": 1,
            "\n": 2,
        }
        choices = sample(server, bias, n=24, tools=TOOLS[:4], max_tokens=600, **fields)
    calls = [checked_calls(choice) for choice in choices if choice["finish_reason"] != "length"]
    assert len(calls) > 8
    assert all(calls) and (max(map(len, calls)) > 1) == (parser != "llama3_json")


@pytest.mark.parametrize("model", ["glm4-moe-lite", "glm4-moe-lite-w4g32"])
def test_a_trained_model_that_would_call_anyway_is_undisturbed(shared, device, model):
    folder = shared / "models" / model
    chats = json.loads((folder / "expected.json").read_text())["chats"]
    chats = [chat for chat in chats if chat["tool_calls"] and not chat["content"]]
    assert chats
    with Server(folder, *GLM_PARSERS, device=device) as server:
        for chat in chats:
            reply = server.chat(
                **chat["request"], tool_choice="required", temperature=0, return_token_ids=True
            )
            assert reply["choices"][0]["token_ids"] == chat["tokens"], chat["name"]
        hello = [{"role": "user", "content": "hello"}]
        for fields in [named("clock"), {"tools": TOOLS[:1], "tool_choice": "required"}]:
            assert checked_calls(server.chat(hello, temperature=0, max_tokens=400, **fields)["choices"][0])
