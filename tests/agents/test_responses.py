"""/v1/responses on the wire."""

import json

import pytest

PATH = "/v1/responses"


@pytest.fixture
def tools(functions):
    return [{"type": "function", **function} for function in functions]


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def final_response(events):
    """Checks that the pieces, the finished items and the last event tell the same."""
    response = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{response['status']}"
    for index, item in enumerate(response["output"]):
        added, *middle, done = (event for event in events if event.get("output_index") == index)
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        assert "".join(event.get("delta", "") for event in middle) == text_of(item)
    return response


def test_every_limit_is_incomplete_and_streams_agree(actor, events, tools):
    for limit in range(1, 11):
        body = {"input": "hello", "tools": tools, "max_output_tokens": limit}
        replies = actor.call(PATH, **body), final_response(events(actor, PATH, **body))
        for reply in replies:
            assert reply["status"] == ("incomplete" if limit < 10 else "completed")
            assert reply["incomplete_details"] == ({"reason": "max_output_tokens"} if limit < 10 else None)
            assert reply["usage"]["total_tokens"] == reply["usage"]["input_tokens"] + limit
            scans = [item["status"] for item in reply["output"] if item.get("name") == "scan"]
            assert scans == ([] if limit < 4 else ["incomplete"] if limit < 8 else ["completed"])
        assert list(map(text_of, replies[0]["output"])) == list(map(text_of, replies[1]["output"]))


def test_custom_and_namespaced_tools_come_back_as_they_were_declared(actor, events):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "list"}]},
    ]
    body = {"input": "hello", "tools": tools, "chat_template_kwargs": {"script": "patch"}}
    for reply in (actor.call(PATH, **body), final_response(events(actor, PATH, **body))):
        _, patch, listing = reply["output"]
        assert (patch["type"], patch["name"]) == ("custom_tool_call", "apply_patch")
        assert patch["input"] == '*** Begin\n+\t"é"\n*** End'
        assert (listing["type"], listing["namespace"], listing["name"]) == ("function_call", "files", "list")
        assert patch["call_id"] != listing["call_id"] and reply["tools"] == tools


def test_effort_format_and_tool_choice(actor, tools):
    terse = actor.call(PATH, input="hello", reasoning={"effort": "none"})
    assert list(map(text_of, terse["output"])) == ["No thoughts."]
    format = {"type": "json_schema", "name": "seven", "schema": {"const": {"n": 7}}}
    bound = actor.call(PATH, input="hello", text={"format": format}, seed=1)
    assert json.loads(text_of(bound["output"][-1])) == {"n": 7}
    named = actor.call(
        PATH, input="hello", tools=tools, tool_choice={"type": "function", "name": "clock"}, seed=1
    )
    assert {item["name"] for item in named["output"] if "name" in item} == {"clock"}


def test_overflow_has_the_code_that_codex_compacts_on(actor, events):
    response = actor.post(PATH, {"input": "x" * 5000})
    failed = final_response(events(actor, PATH, input="x" * 5000))
    assert (response.status_code, failed["status"]) == (400, "failed")
    for error in (response.json()["error"], failed["error"]):
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 4096 tokens" in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [1]}, "input[0]"),
        ({"input": [{"content": "x"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0].text"),
        ({"input": [{"type": "function_call"}]}, "input[0].name"),
        ({"input": [{"type": "item_reference", "id": "r"}]}, "input[0].type"),
        ({"instructions": 1}, "instructions"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"type": "namespace", "name": "n" * 300, "tools": []}]}, "tools[0].name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_bad_field_is_named(actor, fields, param):
    response = actor.post(PATH, {"input": "hello", "stream": True, **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
