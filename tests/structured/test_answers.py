"""Constrained text. Python's `re` and the jsonschema package judge the replies."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.server import Server
from support.tokenizer import TURN_END, TURN_START

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 6},
        "âge": {"type": "integer", "minimum": -3, "maximum": 120},
        "role": {"enum": ["admin", "ünknown", None, 1.5]},
        "code": {"type": "string", "pattern": "^[a-c]{2}-[0-9]+$"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "âge", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"type": "boolean"}, NUMBER]}},
}
NO_THINKING = {"chat_template_kwargs": {"opening": "</think>"}}
CLOCK = [{"type": "function", "function": {"name": "clock"}}]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def contents(choices):
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize(
    "fields",
    [
        schema_format(PERSON),
        {"structured_outputs": {"json": PERSON}},
        {"guided_json": json.dumps(PERSON), "response_format": {"type": "text"}},
        schema_format(PERSON) | {"tools": CLOCK, "tool_choice": "none"},
    ],
    ids=["response_format", "structured_outputs", "guided_json", "beside tools"],
)
def test_replies_fit_the_schema(glm, sample, fields):
    texts = contents(sample(glm, **fields))
    for text in texts:
        jsonschema.validate(json.loads(text), PERSON)
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_object_is_any_object(glm, sample, fields):
    values = [json.loads(text) for text in contents(sample(glm, **fields))]
    assert all(isinstance(value, dict) for value in values) and any(values)


TAG = {"type": "tag", "begin": "<n>", "content": {"type": "regex", "pattern": "[0-9]"}, "end": "</n>"}
KINDS = {
    "regex": ("regex", r"[a-f]{3}(é|€)\d?", r"[a-f]{3}(é|€)\d?"),
    "choice": ("choice", ["yes", "yes.", 'a "b" \\ [c]\n+', "日本"], r'yes\.?|a "b" \\ \[c\]\n\+|日本'),
    "ebnf": ("grammar", 'root ::= item ("," item)?\nitem ::= [x-z] | "()"', r"([x-z]|\(\))(,([x-z]|\(\)))?"),
    "lark": ("grammar", 'start: "go " WAY\nWAY: "left" | "right"', "go (left|right)"),
    "structural_tag": ("structural_tag", json.dumps({"type": "structural_tag", "format": TAG}), r"<n>\d</n>"),
}


@pytest.mark.parametrize("key, value, pattern", KINDS.values(), ids=KINDS)
def test_each_kind_in_chats_and_completions(glm, sample, key, value, pattern):
    older = {key if key == "structural_tag" else f"guided_{key}": value}
    texts = contents(sample(glm, structured_outputs={key: value}))
    assert texts == contents(sample(glm, **older))
    reply = glm.complete(["a", "b"], n=2, max_tokens=40, structured_outputs={key: value})
    for text in texts + [choice["text"] for choice in reply["choices"]]:
        assert re.fullmatch(pattern, text)
    assert len(set(texts)) > 1


def test_the_older_structural_tag(glm, sample):
    structure = {"begin": "Sure:", "schema": {"enum": [1, 2]}, "end": ";"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["Sure"]}
    (choice,) = sample(glm, {"Sure": 100}, n=1, max_tokens=8, response_format=tag, **NO_THINKING)
    assert re.fullmatch("(Sure:[12];){2}", choice["message"]["content"])


def test_thinking_is_free(glm, sample, ids):
    # Broken characters and tokens that no text would show are ruled out, so neither reply may have them.
    bias = dict.fromkeys([*range(128, 256), *range(264, 267), *range(279, 300)], -100) | {
        ids["</think>"]: 3,
        ids["</think"]: -100,
    }
    fields = {"logit_bias": bias, "max_tokens": 60, "return_token_ids": True}
    free, held = (
        [choice["message"]["reasoning"] for choice in sample(glm, **fields, **more)]
        for more in [{}, schema_format(NUMBER)]
    )
    assert free == held and sum(len(text or "") for text in free) > 50


@pytest.mark.parametrize("thought", range(5))
@pytest.mark.parametrize("favourite", ["{", "Sure"])
def test_the_schema_holds_from_the_token_after_thinking(glm, sample, ids, thought, favourite):
    fields = {"thinking_token_budget": thought, "return_token_ids": True, "temperature": 0, "n": 1}
    (choice,) = sample(glm, {favourite: 100, "}": 50, "7": 25}, **fields, **schema_format(NUMBER))
    assert choice["token_ids"][: thought + 2] == [ids[favourite]] * thought + [ids["</think>"], ids["{"]]
    assert json.loads(choice["message"]["content"]) == {"n": 7}


def test_a_token_may_end_the_thinking_and_start_the_answer(glm, sample, ids):
    # With this penalty the model takes the favoured tokens in order, each once.
    bias = {"</think": 100, ">Sure": 80, ">{": 60}
    fields = {"repetition_penalty": 100, "temperature": 0, "n": 1, "return_token_ids": True}
    (free,) = sample(glm, bias, max_tokens=2, **fields)
    assert free["message"]["content"] == "Sure"
    (held,) = sample(glm, bias, guided_choice=["{}"], **fields)
    assert held["token_ids"][:2] == [ids["</think"], ids[">{"]] and held["message"]["content"] == "{}"


@pytest.mark.parametrize("opens", [100, -100])
def test_a_model_that_opens_its_own_thinking_may_do_without(glm, sample, opens):
    fields = {"chat_template_kwargs": {"opening": ""}, "thinking_token_budget": 2, "guided_choice": ["a"]}
    (choice,) = sample(glm, {"<think>": opens, "<": -100, "\n": -100}, n=1, **fields)
    assert choice["message"]["content"] == "a" and bool(choice["message"]["reasoning"]) == (opens > 0)


def test_constrained_text_is_parsed_like_any_other(glm, sample):
    (choice,) = sample(glm, n=1, tools=CLOCK, guided_regex="now<tool_call>clock</tool_call>")
    (call,) = choice["message"]["tool_calls"]
    assert (choice["message"]["content"], call["function"]) == ("now", {"name": "clock", "arguments": "{}"})
    assert choice["finish_reason"] == "tool_calls"


def test_a_call_inside_thinking_cannot_evade_the_constraint(glm, sample, ids):
    fields = {"tools": CLOCK, "guided_choice": ["a"], "return_token_ids": True, "n": 1}
    (choice,) = sample(glm, {"<tool_call>": 100, "</think>": 50}, **fields)
    assert choice["token_ids"] == [ids["</think>"], ids["a"], TURN_END]


@pytest.mark.parametrize("favourite, character", [("\\", "\\"), ("n", "\n"), ('"', '"')])
@pytest.mark.parametrize("limits", [{"maxLength": 6}, {"minLength": 6, "maxLength": 6, "pattern": "[^a]"}])
def test_an_escape_is_one_character_of_a_bounded_string(glm, favourite, character, limits):
    """The model would like a raw tab best, and then a backslash; after one, it prefers its favourite."""
    bias = {ord("\t"): 100, ord("\\"): 90}
    words = {"bad_words": ["\\\\"]} if favourite != "\\" else {}
    fields = {"logit_bias": {ord(favourite): 60} | bias, "max_tokens": 30, **words}
    (choice,) = glm.complete("a", guided_json={"type": "string", **limits}, **fields)["choices"]
    assert json.loads(choice["text"]) == character * 6


def test_tokens_that_the_reply_would_drop_do_not_count(glm):
    reply = glm.complete("a", guided_regex="[^\n]{12}", logit_bias={TURN_START: 100, 299: 100}, max_tokens=60)
    assert len(reply["choices"][0]["text"]) == 12


def test_lengths_and_end_tokens(glm):
    def run(pattern, **fields):
        (choice,) = glm.complete("a", guided_regex=pattern, logit_bias={TURN_END: 100}, **fields)["choices"]
        return choice["text"], choice["finish_reason"]

    assert run("x+") == ("x", "stop")
    assert run("x+", min_tokens=5) == ("xxxxx", "stop")
    assert run("xy", min_tokens=5) == ("xy", "stop")
    assert run("xy", ignore_eos=True) == ("xy", "length")
    assert run("xyz", max_tokens=2) == ("xy", "length")
    assert run("xyz", stop="z") == ("xy", "stop")


def test_each_sequence_of_a_batch_gets_its_own_mask(glm):
    def run(letter):
        fields = {"guided_regex": f"{letter}{{40}}"} if letter else {"ignore_eos": True}
        return glm.complete("a", max_tokens=50, **fields)["choices"][0]

    letters = [*"bcd", "", *"fg", "", "j"]
    with ThreadPoolExecutor(len(letters)) as pool:
        for letter, choice in zip(letters, pool.map(run, letters), strict=True):
            assert choice["text"] == letter * 40 if letter else len(set(choice["text"])) > 5


def test_an_ambiguous_grammar_allows_the_same_as_an_unambiguous_one(glm):
    def write(grammar):
        fields = {
            "guided_grammar": grammar,
            "min_tokens": 60,
            "max_tokens": 60,
            "bad_words": ["c"],
            "seed": 1,
        }
        return glm.complete("a", **fields)["choices"][0]["text"]

    # The first has a parse for every way to bracket the text.
    text = write("root ::= root root | [a-d]")
    assert text == write("root ::= [a-d]+") and set(text) == set("abd")


def test_white_space_in_json_is_bounded(glm, sample):
    def longest(**outputs):
        bias = {" ": 100, "}": 50}
        (text,) = contents(
            sample(glm, bias, n=1, structured_outputs={"json": NUMBER, **outputs}, **NO_THINKING)
        )
        return max(map(len, re.findall(" +", text)))

    assert (longest(), longest(disable_any_whitespace=True), longest(whitespace_pattern=" {0,3}")) == (
        20,
        1,
        3,
    )


@pytest.mark.parametrize(
    "flags", [[], ["--reasoning-parser", "glm45", "--structured-outputs-config.enable_in_reasoning", "true"]]
)
def test_the_constraint_can_cover_the_whole_output(marked_model, sample, ids, flags):
    with Server(marked_model, *flags) as server:
        (choice,) = sample(server, n=1, guided_choice=["a"], return_token_ids=True)
    assert choice["token_ids"] == [ids["a"], TURN_END]
