"""Random schemas against the jsonschema package. NIBBLE_SCHEMAS=N tries N times as many."""

import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from structured.probe import schema_rule
from structured.random_schemas import is_valid, orders, random_schema, random_value, values_near
from support.server import Server

SCALE = int(os.environ.get("NIBBLE_SCHEMAS", 1))
MOST_ORDERS = 24


def check_refusal(message, schema):
    """It names a keyword or a limit, or says that nothing fits. `oneOf` and `not` can imply two keywords."""
    named = re.search(r"the schema's `(\S+)` cannot be enforced", message)
    if named:
        assert f'"{named[1]}"' in json.dumps(schema) or named[1] in ["contains", "minProperties"], (
            message,
            schema,
        )
    else:
        assert "satisfy" in message or "the grammar needs more than" in message, (message, schema)
    return "unsatisfiable" if "satisfy" in message else "refused"


def candidates(random, schema):
    values = [values_near(random, schema, schema) for _ in range(16)] + [
        random_value(random) for _ in range(8)
    ]
    return [value for value in values if len(orders(value)) <= MOST_ORDERS]


def allowed(probe, rule, values, write):
    """For each value, whether the rule allows it with its members in some order. None for a refusal."""
    texts = [[write(order) for order in orders(value)] for value in values]
    answer = probe.ask(rule, [text for group in texts for text in group], samples=4)
    verdicts = iter(answer.get("accepted", []))
    return answer, [sum(next(verdicts, False) for _ in group) > 0 for group in texts]


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def test_a_grammar_allows_exactly_the_valid_values(probe):
    seen = Counter()
    for seed in range(400 * SCALE):
        random = Random(seed)
        schema = random_schema(random, explicit=True)
        values = candidates(random, schema)
        answer, verdicts = allowed(probe, schema_rule(schema), values, as_json)
        outcome = check_refusal(answer["refusal"], schema) if "refusal" in answer else "compiled"
        seen[outcome] += 1
        for value, verdict in zip(values, verdicts, strict=True):
            assert outcome == "refused" or verdict == is_valid(value, schema), (
                seed,
                verdict,
                as_json(value),
                as_json(schema),
            )
            seen[verdict] += 1
        for text in answer.get("samples", []):
            assert is_valid(json.loads(text), schema), (seed, text, as_json(schema))
            seen["samples"] += 1
    assert seen["compiled"] > 220 * SCALE and seen["refused"] > 10 * SCALE
    assert min(seen[True], seen[False]) > 2000 * SCALE and seen["samples"] > 800 * SCALE


def check_valid_arguments(probe, rule, values, write):
    """Gives how many of the values are valid arguments, all of which the rule must allow."""
    schema = rule["json_schema"]
    values = [value for value in values if isinstance(value, dict) and is_valid(value, schema)]
    answer, verdicts = allowed(probe, rule | {"tool": "f"}, values, write)
    assert all(verdicts) or "too many cases" in answer.get("refusal", ""), (
        verdicts,
        as_json(values),
        as_json(schema),
    )
    return len(values)


def test_what_is_passed_over_in_a_tool_narrows_nothing(probe):
    passed_over = 0
    for seed in range(400 * SCALE):
        random = Random(f"tool {seed}")
        schema = random_schema(random, "object", explicit=True)
        if "cannot be enforced" in probe.ask(schema_rule(schema)).get("refusal", ""):
            passed_over += check_valid_arguments(
                probe, schema_rule(schema, gap=""), candidates(random, schema), as_json
            )
    assert passed_over > 100 * SCALE


def bare(value):
    return value if isinstance(value, str) else as_json(value)


def has_lookalike(value):
    return isinstance(value, dict) and any(
        member in ["7", "12", "true", "null", "[1]"] for member in value.values()
    )


TAGS = {
    "glm_xml": ("", lambda key, value: f"<arg_key>{key}</arg_key><arg_value>{bare(value)}</arg_value>"),
    "qwen_xml": ("\n", lambda key, value: f"<parameter={key}>\n{bare(value)}\n</parameter>\n"),
}


@pytest.mark.parametrize("style", TAGS)
def test_valid_arguments_can_be_written_in_tags(probe, style):
    """But for a string that reads as JSON, which the markup cannot tell from that value."""
    gap, member = TAGS[style]
    written = 0
    for seed in range(150 * SCALE):
        random = Random(f"tags {seed}")
        schema = random_schema(random, "object", explicit=True, typed=True)
        values = [value for value in candidates(random, schema) if not has_lookalike(value)]
        rule = schema_rule(schema, style=style, gap=gap)
        written += check_valid_arguments(
            probe, rule, values, lambda value: "".join(member(*item) for item in value.items())
        )
    assert written > 400 * SCALE


ENDERS = {
    "</think>": 100,
    "</arg_value>": 4,
    "</arg_key>": 4,
    '"': 4,
    "]": 3,
    "}": 3,
    ",": 1,
    "</tool_call>": 1,
}


def test_replies_fit_random_schemas(glm_on_cpu, ids):
    def ask(seed):
        schema = random_schema(Random(f"reply {seed}"))
        body = {
            "messages": [{"role": "user", "content": "go"}],
            "n": 3,
            "seed": seed,
            "temperature": 2,
            "max_tokens": 120,
        }
        body |= {"logit_bias": {ids[text]: bias for text, bias in ENDERS.items()}}
        body |= {"structured_outputs": {"json": schema, "disable_any_whitespace": True}}
        response = glm_on_cpu.post("/v1/chat/completions", body)
        if response.status_code == 400:
            check_refusal(response.json()["error"]["message"], schema)
            return 0
        texts = [c["message"]["content"] for c in response.json()["choices"] if c["finish_reason"] == "stop"]
        for text in texts:
            assert is_valid(json.loads(text), schema), (seed, text, as_json(schema))
        return len(texts)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(ask, range(120 * SCALE))) > 150 * SCALE


@pytest.mark.parametrize(
    "parser, style", [("glm47", "glm_xml"), ("qwen3_coder", "qwen_xml"), ("hermes", "json")]
)
def test_forced_and_strict_calls_fit_random_schemas(marked_model, probe, ids, parser, style):
    """Of those schemas that are enforced in full."""
    schemas = {
        seed: random_schema(Random(f"call {seed}"), "object") | {"type": "object"}
        for seed in range(60 * SCALE)
    }
    schemas = {
        seed: schema
        for seed, schema in schemas.items()
        if "refusal" not in probe.ask(schema_rule(schema, style=style))
    }
    bias = ENDERS | {
        "<tool_call>": 100,
        "</parameter>": 4,
        "</function>": 3,
        ">": 3,
        "\n": 3 * (parser == "qwen3_coder"),
    }

    def ask(seed):
        function = {"name": "f", "parameters": schemas[seed], "strict": seed % 2 == 0}
        fields = {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
        fields |= {
            "tool_choice": "auto" if function["strict"] else "required",
            "n": 3,
            "seed": seed,
            "temperature": 2,
        }
        fields |= {"logit_bias": {ids[text]: value for text, value in bias.items()}, "max_tokens": 150}
        choices = server.chat([{"role": "user", "content": "go"}], return_token_ids=True, **fields)["choices"]
        whole = [choice for choice in choices if choice["finish_reason"] != "length"]
        for choice in whole:
            arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
            assert is_valid(json.loads(arguments), schemas[seed]), (seed, arguments, as_json(schemas[seed]))
        return len(whole)

    flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser]
    with Server(marked_model, *flags) as server, ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(ask, schemas)) > 50 * SCALE
