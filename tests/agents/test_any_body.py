"""Whatever a client gets wrong in a body, the answer is a reply or a 400."""

import copy

import pytest

TEXT = {"type": "text", "text": "t"}
SCHEMA = {"type": "json_schema", "schema": {"const": 1}}
MESSAGES = {
    "max_tokens": 1,
    "system": [TEXT],
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "t"},
                {"type": "tool_use", "id": "i", "name": "f", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "i", "content": [TEXT]}, TEXT]},
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "d"}}]},
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": {}}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "output_config": {"effort": "low", "format": SCHEMA},
    "chat_template_kwargs": {},
}
RESPONSES = {
    "max_output_tokens": 1,
    "instructions": "i",
    "input": [
        {"type": "reasoning", "content": [{"text": "t"}]},
        {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "c", "name": "p", "input": "i"},
        {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
        {"role": "user", "content": "c"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": {}}]},
        {"type": "custom", "name": "p", "format": {"definition": "d"}},
    ],
    "tool_choice": {"type": "custom", "name": "p"},
    "reasoning": {"effort": "low"},
    "text": {"format": SCHEMA},
}


def variants(value):
    """Copies of a JSON value, each with one part replaced by something else."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    for key in keys:
        for other in (None, 7, "", "a\0", [], {}, *variants(value[key])):
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/messages", MESSAGES), ("/v1/messages/count_tokens", MESSAGES), ("/v1/responses", RESPONSES)],
)
def test_each_part_may_be_wrong(actor, path, body):
    actor.call(path, **body)
    for variant in variants(body):
        response = actor.post(path, variant)
        assert response.status_code in (200, 400) and response.json(), variant
