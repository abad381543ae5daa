"""A constraint that is wrong or costly concerns only its own request."""

import functools
import json

import pytest
from support.server import Server, refused_start


def tools(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def member(schema):
    return {"type": "object", "properties": {"a": schema}}


DEEP = functools.reduce(lambda schema, _: {"type": "array", "items": schema}, range(200), {})
BAD = [
    ({"response_format": {"type": "xml"}}, "response_format", "json_schema"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "`schema`"),
    ({"response_format": {"type": "structural_tag"}}, "response_format", "`format`"),
    ({"structured_outputs": "json"}, "structured_outputs", "object"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "not JSON"),
    ({"structured_outputs": {"json": [1]}}, "structured_outputs.json", "an array"),
    ({"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs.regex", "one kind"),
    ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format", "guided_regex"),
    ({"guided_regex": "a", "tools": tools({}), "tool_choice": "required"}, "tool_choice", "one kind"),
    ({"guided_regex": "a", "allowed_token_ids": [1]}, "allowed_token_ids", "one kind"),
    ({"guided_regex": "(a"}, "guided_regex", "parenthesis"),
    ({"guided_regex": "(?<=a)a"}, "guided_regex", "lookbehind"),
    ({"guided_regex": r"(a)\1"}, "guided_regex", "backreferences"),
    ({"guided_regex": "a\0b"}, "guided_regex", "NUL"),
    ({"guided_regex": "(" * 100_000 + "a" + ")" * 100_000}, "guided_regex", "nested"),
    ({"guided_choice": []}, "guided_choice", "at least one"),
    ({"guided_choice": ["a", 1]}, "guided_choice", "string"),
    ({"guided_choice": ["a" * 2_000_000]}, "guided_choice", "at most 1048576"),
    ({"guided_grammar": "root ::= missing"}, "guided_grammar", "missing"),
    (
        {"guided_grammar": "root ::= root", "chat_template_kwargs": {"opening": "</think>"}},
        "guided_grammar",
        "satisfy",
    ),
    ({"guided_json": {"type": "banana"}}, "guided_json", "banana"),
    ({"guided_json": {"type": "integer", "minimum": 5, "maximum": 1}}, "guided_json", "minimum"),
    ({"guided_json": {"$ref": "#"}}, "guided_json", "circular"),
    ({"guided_json": member({"$ref": "other.json"})}, "guided_json", "$ref"),
    (
        {"guided_json": {"$ref": "#/$defs/list/first", "$defs": {"list": [{"const": 7}]}}},
        "guided_json",
        "$ref",
    ),
    ({"guided_json": member({"type": "array", "uniqueItems": True})}, "guided_json", "uniqueItems"),
    ({"guided_json": member({"type": "number", "multipleOf": 0.1})}, "guided_json", "multipleOf"),
    ({"guided_json": member({"pattern": "(?<!a)b"})}, "guided_json", "`pattern`"),
    ({"guided_json": member({"maxLength": "3"})}, "guided_json", "`maxLength`"),
    ({"guided_json": {"type": "object", "minProperties": 2}}, "guided_json", "minProperties"),
    (
        {"guided_json": {"allOf": [member({})], "unevaluatedProperties": False}},
        "guided_json",
        "unevaluatedProperties",
    ),
    ({"guided_json": {"$dynamicRef": "#a"}}, "guided_json", "$dynamicRef"),
    ({"guided_json": {"not": {"multipleOf": 2}}}, "guided_json", "`not`"),
    ({"structured_outputs": {"json_schema": {}}}, "structured_outputs", "json_schema"),
    ({"structured_outputs": {"choice": ["a"], "choices": ["b"]}}, "structured_outputs", "choices"),
    ({"guided_grammar": 'root ::= "a"\nnext ::= "b'}, "guided_grammar", "line 2"),
    ({"guided_grammar": 'start[lazy]: "a"'}, "guided_grammar", "lazy"),
    ({"structural_tag": {"format": {"type": "deferred"}}}, "structural_tag", "deferred"),
    ({"guided_json": {"allOf": [{"items": {}}] * 2000}}, "guided_json", "more than 1024 schemas"),
    ({"guided_json": DEEP}, "guided_json", "nested"),
    ({"structural_tag": {"format": {"type": "token", "token": 9999}}}, "structural_tag", "vocabulary"),
    ({"tools": tools(DEEP), "tool_choice": "required"}, "tools", "nested"),
]


@pytest.mark.parametrize("fields, param, words", BAD, ids=[f"{param}: {words}" for _, param, words in BAD])
def test_refused_by_name(glm_on_cpu, fields, param, words):
    body = {"messages": [{"role": "user", "content": "go"}], "stream": True, **fields}
    response = glm_on_cpu.post("/v1/chat/completions", body)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"] == param and words in error["message"], error


def test_a_property_may_have_a_keyword_for_a_name(glm_on_cpu):
    schema = {"type": "object", "properties": {"not": {"const": {"if": 1}}}, "required": ["not"]}
    reply = glm_on_cpu.complete("a", guided_json=schema, max_tokens=200)
    assert json.loads(reply["choices"][0]["text"]) == {"not": {"if": 1}}


def test_a_tool_that_refers_to_itself_is_callable(glm_on_cpu, sample):
    schema = member({"$ref": "#/$defs/a"}) | {"required": ["a"]}
    schema["$defs"] = {"a": {"anyOf": [{"const": 1}, {"$ref": "#/$defs/a"}, {"$ref": "#/$defs/a"}]}}
    (choice,) = sample(
        glm_on_cpu, n=1, tools=tools(schema), tool_choice="required", parallel_tool_calls=False
    )
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}


def test_a_model_without_a_tokenizer_takes_no_constraint(marked_model):
    with Server(marked_model, "--skip-tokenizer-init") as server:
        response = server.post("/v1/completions", {"prompt": [1], "guided_choice": ["a"]})
    assert response.status_code == 400 and "tokenizer" in response.text


@pytest.mark.parametrize("key, value", [("enable_in_reasoning", "perhaps"), ("compile_seconds", 0)])
def test_a_bad_setting_stops_start_up(marked_model, key, value):
    assert key in refused_start(marked_model, f"--structured-outputs-config.{key}", value)
