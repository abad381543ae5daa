"""/v1/messages on the wire."""

import json
import re

import pytest

PATH = "/v1/messages?beta=true"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def tools(functions):
    return [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]


def assemble(events):
    """The message that a stream builds, with each call's input as the text that came."""
    order = "".join(event["type"].replace("content_block", "") + " " for event in events)
    assert re.fullmatch("message_start (_start (_delta )*_stop )*message_delta message_stop ", order)
    blocks = []
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        assert event["index"] == len(blocks) - 1
        for key, piece in event.get("delta", {}).items():
            if key != "type":
                blocks[-1][key] = blocks[-1].get(key, "") + piece
    return events[0]["message"] | events[-2]["delta"] | {"content": blocks, "usage": events[-2]["usage"]}


def test_every_limit_says_max_tokens_and_streams_agree(actor, events, tools):
    for limit in range(1, 11):
        body = {"messages": HELLO, "tools": tools, "max_tokens": limit}
        whole, streamed = actor.call(PATH, **body), assemble(events(actor, PATH, **body))
        assert whole["stop_reason"] == streamed["stop_reason"] == ("max_tokens" if limit < 10 else "tool_use")
        assert whole["usage"]["output_tokens"] == streamed["usage"]["output_tokens"] == limit
        for block, pieces in zip(whole["content"], streamed["content"], strict=True):
            assert all(block.get(key) == pieces.get(key) for key in ("type", "thinking", "text", "name"))
            if block.get("name") == "scan" and limit < 8:
                assert block["input"] == {}
                with pytest.raises(json.JSONDecodeError):
                    json.loads(pieces.get("partial_json", ""))
            elif "input" in block:
                assert block["input"] == json.loads(pieces["partial_json"])


def test_a_stop_sequence_is_named(actor, events):
    body = {"messages": HELLO, "max_tokens": 99, "stop_sequences": ["never", ":30 in"]}
    for reply in (actor.call(PATH, **body), assemble(events(actor, PATH, **body))):
        assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", ":30 in")
        assert reply["content"][-1] == {"type": "text", "text": "It is 09"}


@pytest.mark.parametrize(
    ("thinking", "types"),
    [
        ({"type": "disabled"}, ["text"]),
        ({"type": "adaptive"}, ["thinking", "text"]),
        ({"type": "enabled", "budget_tokens": 31999}, ["thinking", "text"]),
    ],
)
def test_thinking_can_be_switched(actor, thinking, types):
    unknown = {"metadata": {"user_id": "u"}, "context_management": {"edits": []}}
    body = {"messages": HELLO, "max_tokens": 99, "output_config": {"effort": "high"}, **unknown}
    assert [block["type"] for block in actor.call(PATH, thinking=thinking, **body)["content"]] == types


def test_tool_choice(actor, tools):
    def called(messages=HELLO, **choice):
        reply = actor.call(PATH, messages=messages, tools=tools, max_tokens=400, tool_choice=choice, seed=1)
        return [block["name"] for block in reply["content"] if block["type"] == "tool_use"]

    answered = [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "9"}]}]
    assert called(type="auto") == ["scan", "clock"]
    assert called(type="auto", disable_parallel_tool_use=True) == ["scan"]
    assert called(type="none") == called(answered, type="auto") == []
    assert called(answered, type="any")
    assert set(called(answered, type="tool", name="clock")) == {"clock"}


def test_a_schema_binds_the_answer(actor):
    format = {"type": "json_schema", "schema": {"const": {"n": 7}}}
    reply = actor.call(PATH, messages=HELLO, max_tokens=400, output_config={"format": format}, seed=1)
    assert json.loads(reply["content"][-1]["text"]) == {"n": 7}


@pytest.mark.parametrize(("size", "max_tokens"), [(5000, 1), (100, 4000)])
def test_overflow_is_worded_for_compaction_and_can_be_counted(actor, size, max_tokens):
    messages = [{"role": "user", "content": "x" * size}]
    count = actor.call("/v1/messages/count_tokens", messages=messages)["input_tokens"]
    response = actor.post(PATH, {"messages": messages, "max_tokens": max_tokens, "stream": True})
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and count > size
    assert message.startswith(f"prompt is too long: {count + max_tokens} tokens > 4096 maximum")
    assert (f"exceed context limit: {count} + {max_tokens} > 4096" in message) == (count < 4096)
    assert "maximum context length is 4096 tokens" in message


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens: "),
        ({"messages": []}, "messages: "),
        ({"messages": ["hi"]}, "messages[0]: "),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role: "),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content: "),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text: "),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]},
            "messages[0].content[0].name",
        ),
        ({"system": {}}, "system: "),
        ({"stop_sequences": [""]}, "stop_sequences: "),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: "),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name: "),
        ({"tool_choice": {"type": "any"}}, "tool_choice: "),
        ({"tool_choice": {"type": "some"}}, "tool_choice.type: "),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking.budget_tokens: "),
    ],
)
def test_a_bad_field_is_named_in_anthropics_shape(actor, fields, start):
    response = actor.post(PATH, {"messages": HELLO, "max_tokens": 9, **fields})
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert body["error"]["message"].startswith(start)
