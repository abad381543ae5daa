"""Which texts a regex, a grammar, a structural tag or a format allows, against outside references."""

import itertools
import json
import re
from decimal import Decimal
from pathlib import Path
from random import Random

import pytest
from structured.probe import schema_rule
from structured.random_schemas import FORMATS, is_valid
from structured.samples import RULES, regex, tag

RECORDED = json.loads((Path(__file__).parent / "recorded.json").read_text())


@pytest.mark.parametrize("name", RULES)
def test_grammars_allow_what_xgrammar_does(probe, name):
    verdicts = RECORDED[name]
    assert probe.accepted(RULES[name], verdicts) == [text for text, allowed in verdicts.items() if allowed]
    assert any(verdicts.values())


def test_rules_for_whole_tokens(probe, ids):
    """`Sure` is a token, and `ure` is three."""
    sure = {"type": "token", "token": "Sure"}
    texts = ["Sure", "ure", "Surex", "xSure", "Surex</think>", "x"]
    assert probe.accepted(sure, texts) == ["Sure"]
    assert probe.accepted({"type": "exclude_token", "exclude_tokens": ["Sure"]}, texts) == ["x"]
    assert probe.accepted({"type": "any_tokens", "max_tokens": 2}, texts) == ["Sure", "Surex", "xSure", "x"]
    thought = tag(sure, {"type": "any_tokens"}, {"type": "token", "token": ids["</think>"]})
    triggered = {"type": "token_triggered_tags", "trigger_tokens": ["Sure"], "tags": [thought]}
    assert probe.accepted(triggered, texts) == ["ure", "Surex</think>", "x"]
    dispatch = {"type": "token_dispatch", "rules": [["Sure", regex("x")]], "loop": False}
    assert probe.accepted(dispatch, texts) == ["ure", "Surex", "x"]
    for syntax, source in [
        ("ebnf", f"root ::= Token({ids['Sure']}) ExcludeToken(1)"),
        ("lark", f"start: <[{ids['Sure']}]> <[^1-3]>"),
    ]:
        assert probe.accepted({"type": "grammar", "syntax": syntax, "grammar": source}, texts) == ["Surex"]


def random_regex(random, depth=3, asserts=True):
    atoms = [
        "a",
        "b",
        "é",
        " ",
        ".",
        "[ab]",
        "[^a]",
        r"\w",
        r"\S",
        r"\s",
        '"',
        r"\\",
        r"\n",
        "(?i:A)",
        r"[\x61-c]",
    ]
    if not depth:
        return random.choice(atoms + ["^", r"\Z", r"\b"] * asserts)
    kind = random.choice(["join"] * 4 + ["or", "repeat", "repeat", "optional"] + ["look"] * asserts)
    first = random_regex(random, depth - 1, asserts and kind != "repeat")
    second = random_regex(random, random.randrange(depth), asserts)
    count = random.choice(["*", "+", "{2}", "{1,2}", "{2,}", "*?"])
    forms = {
        "join": first + second,
        "or": f"({first}|{second})",
        "repeat": f"(?:{first}){count}",
        "optional": f"({first})?",
    }
    return forms.get(kind, f"(?{random.choice('=!')}{first}){second}")


TEXTS = ["".join(letters) for size in range(4) for letters in itertools.product('ab é"\\\n', repeat=size)]


def test_a_regex_is_a_whole_match_and_a_pattern_is_a_search(probe):
    matches = 0
    for seed in range(150):
        random = Random(seed)
        pattern, texts = random_regex(random), random.sample(TEXTS, 30) + TEXTS[:8]
        whole = probe.ask(regex(pattern), texts)
        expected = [bool(re.fullmatch(pattern, text, re.ASCII | re.DOTALL)) for text in texts]
        assert whole.get("accepted", [False] * len(texts)) == expected, (pattern, whole)

        search = probe.ask(schema_rule({"type": "string", "pattern": pattern}), map(json.dumps, texts))
        found = [bool(re.search(pattern, text, re.ASCII)) for text in texts]
        assert search.get("accepted", [False] * len(texts)) == found, (pattern, search)
        matches += sum(expected) + sum(found)
    assert matches > 1000


def test_unicode_in_patterns(probe):
    rule = schema_rule({"type": "string", "pattern": r"^\p{Lu}[\p{Ll}\u{1F600}-\uD83D\uDE02]\P{L}$"})
    texts = ['"Éß1"', r'"\u00C9\ud83d\ude01\n"', '"A😀 "', '"éa1"', '"A😃1"', '"Aaa"', r'"A\ud83d1"']
    assert probe.accepted(rule, texts) == texts[:3]


EXAMPLES = {
    "date": ["2024-02-29", "2000-02-29", "1999-12-31"],
    "time": ["23:59:59Z", "08:30:00.25+01:00"],
    "date-time": ["2024-04-30T12:00:00-07:00"],
    "duration": ["P1Y2M3DT4H5M6S", "P2W", "PT30M"],
    "email": ["first.last+tag@mail.example.org"],
    "hostname": ["a-1.example.org", "localhost"],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::", "2001:db8::1", "::ffff:192.0.2.1", "1:2:3:4:5:6:7:8"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uri": ["https://me@example.org:8080/a%20b/?q=1#top", "urn:isbn:1", "file:///etc/hosts", "http://[::1]/"],
    "uri-reference": ["../a?b", "#top", "", "//example.org"],
    "json-pointer": ["", "/a~1b/0"],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_formats(probe, name):
    answer = probe.ask(
        schema_rule({"type": "string", "format": name}), map(json.dumps, EXAMPLES[name]), samples=40
    )
    assert all(answer["accepted"]) and len(answer["samples"]) > 10 and name in FORMATS.checkers
    for text in answer["samples"]:
        FORMATS.check(json.loads(text), name)


def test_bounds_on_numbers_hold_in_every_notation(probe):
    values = [
        0,
        1,
        -1,
        9,
        10,
        255,
        -128,
        0.1,
        0.001,
        1e-7,
        -2.5e-3,
        99.99,
        1e15,
        1e21,
        2**53 + 1,
        2**63 - 1,
        -1e300,
    ]
    for seed in range(150):
        random = Random(seed)
        low, high = sorted(random.sample(values, 2))
        schema = {"type": random.choice(["number", "number", "integer"])}
        schema |= random.choice([{"minimum": low}, {"exclusiveMinimum": low}, {}])
        schema |= random.choice([{"maximum": high}, {"exclusiveMaximum": high}, {}])
        small = [value for value in values if abs(value) <= 1e15]
        texts = [
            form
            for value in small
            for form in (f"{Decimal(str(value)):f}".removesuffix(".0"), f"{value:e}")
            if value
        ]
        texts = [text for text in texts if schema["type"] == "number" or text.lstrip("-").isdigit()]
        answer = probe.ask(schema_rule(schema), texts, samples=20)
        assert answer.get("accepted", [False] * len(texts)) == [
            is_valid(json.loads(t), schema) for t in texts
        ], schema
        for text in answer.get("samples", []):
            assert is_valid(json.loads(text), schema), (schema, text)


OLDER_DRAFTS = [
    (
        {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
        ["2"],
        ["1", "3"],
    ),
    ({"items": [{"const": 1}], "additionalItems": {"const": 2}}, ["[]", "[1,2,2]"], ["[2]", "[1,1]"]),
    (
        {"$ref": "#/definitions/a", "definitions": {"a": {"type": "STRING", "enum": None, "x-any": 1}}},
        ['"a"'],
        ["1"],
    ),
]
DEFAULTS = [
    (
        {"type": "object", "properties": {"a": {}, "b": {}}},
        ['{"a":1,"b":2}', "{}"],
        ['{"c":1}', '{"b":2,"a":1}'],
    ),
    ({"type": "object", "required": ["a"]}, ['{"a":1,"c":2}'], ['{"a":1,"a":2}', r'{"a":1,"\u0061":2}']),
    (
        {"oneOf": [{"properties": {key: {}}, "required": [key]} for key in "ab"]},
        ['{"a":1}', '{"b":1}'],
        ["{}", "1"],
    ),
]


@pytest.mark.parametrize("schema, allowed, refused", OLDER_DRAFTS + DEFAULTS)
def test_older_drafts_and_what_objects_hold_by_default(probe, schema, allowed, refused):
    assert probe.accepted(schema_rule(schema), allowed + refused) == allowed


def test_a_bare_string_never_spells_an_invalid_value_of_another_type(probe):
    def allowed(schema, values):
        rule = schema_rule(schema, style="glm_xml")
        texts = {f"<arg_key>x</arg_key><arg_value>{value}</arg_value>": value for value in values}
        return [texts[text] for text in probe.accepted(rule, texts)]

    member = {"type": ["string", "integer"], "minimum": 5}
    assert allowed({"properties": {"x": member}}, ["3", " 3", "7", "3 m"]) == ["7", "3 m"]
    assert allowed({"properties": {"x": {"enum": ["3", 7]}}}, ["3", "7", "8"]) == ["3", "7"]
    assert allowed({"enum": [{"x": "3"}, {"x": "a"}]}, ["3", "a"]) == ["a"]
    assert allowed({"patternProperties": {"x": member}}, ["3", "7"]) == ["7"]


def test_a_long_output_outlives_the_states_that_it_leaves_behind(probe):
    """Each character has states of its own, far more than a sequence keeps."""
    rule = schema_rule(
        {"type": "array", "items": {"type": "string", "minLength": 2000, "maxLength": 30_000, "pattern": "z"}}
    )
    texts = [json.dumps(["a" * (size - 1) + last]) for size, last in [(30_000, "z"), (30_000, "a")]]
    assert probe.accepted(rule, texts) == texts[:1]
