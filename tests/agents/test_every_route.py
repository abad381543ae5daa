"""What must hold in all three chat formats, streamed and not."""

import json
import uuid

import pytest
from support.prompts import prompt_of
from support.server import Server

CHAT, MESSAGES, RESPONSES = ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
CALLED = ["scan", "clock"]


def body_for(route, functions, results=(), follow_up=False, **fields):
    """A question; then, with `results` of (id, text), the calls "0" and "1" and those results."""
    history = [{"role": "user", "content": "go " * 30}]
    calls = [(str(i), name) for i, name in enumerate(CALLED)] if results else []
    if route == CHAT:
        made = [{"id": id, "function": {"name": name, "arguments": "{}"}} for id, name in calls]
        history += [{"role": "assistant", "reasoning": "hm", "tool_calls": made}] * bool(calls)
        history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]
        tools = [{"type": "function", "function": function} for function in functions]
    elif route == MESSAGES:
        made = [{"type": "tool_use", "id": id, "name": name, "input": {}} for id, name in calls]
        given = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        thought = {"type": "thinking", "thinking": "hm"}
        history += [
            {"role": "assistant", "content": [thought, *made]},
            {"role": "user", "content": given},
        ] * bool(calls)
        tools = [{"input_schema": function["parameters"], **function} for function in functions]
    else:
        history += [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]}] * bool(
            calls
        )
        history += [{"type": "function_call", "call_id": id, "name": name} for id, name in calls]
        history += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]
        tools = [{"type": "function", **function} for function in functions]
    history += [{"role": "user", "content": "more"}] * follow_up
    return {
        "input" if route == RESPONSES else "messages": history,
        "tools": tools,
        "max_tokens": 50,
        **fields,
    }


def pieces_of(route, reply):
    """The texts and calls of a whole reply or of one event, as (kind, text)."""
    if route == CHAT:
        message = reply["choices"][0].get("message") or reply["choices"][0]["delta"]
        yield from ((kind, message.get(kind)) for kind in ("reasoning", "content"))
        for call in message.get("tool_calls", []):
            yield from (("calls", call["function"].get(key)) for key in ("name", "arguments"))
    elif route == MESSAGES:
        for block in reply.get("content") or [reply.get("content_block") or reply.get("delta", {})]:
            whole = json.dumps(block["input"], separators=(",", ":")) if block.get("input") else None
            yield from [("reasoning", block.get("thinking")), ("content", block.get("text"))]
            yield from (("calls", text) for text in (block.get("name"), whole, block.get("partial_json")))
    else:
        for item in reply.get("response", reply).get("output", []):
            kind = {"reasoning": "reasoning", "message": "content"}.get(item["type"], "calls")
            yield kind, item["content"][0]["text"] if "content" in item else item["name"] + item["arguments"]


def said(server, route, body):
    """Reasoning, content and calls, which must not depend on streaming."""
    lines = server.post(route, body | {"stream": True}).content.decode().split("\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    both = []
    for replies in ([server.call(route, **body)], events):
        pieces = [piece for reply in replies for piece in pieces_of(route, reply)]
        both.append(
            [
                "".join(text or "" for kind, text in pieces if kind == wanted)
                for wanted in ("reasoning", "content", "calls")
            ]
        )
    assert both[0] == both[1]
    return both[0]


def prompt_tokens(server, route, body):
    usage = server.call(route, **body)["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


def test_slips_are_mended_and_stop_strings_spare_the_thinking(actor, route, functions):
    body = body_for(route, functions, chat_template_kwargs={"script": "slips"})
    assert said(actor, route, body) == ["one\ntwo red", "dark red sky", 'scan{"dir":"True","hidden":false}']
    stops = {"stop_sequences" if route == MESSAGES else "stop": ["\n", "red"]}
    assert said(actor, route, body | stops) == ["one\ntwo red", "dark ", ""]


def test_a_result_cannot_end_its_turn(actor, route):
    def count(text):
        return prompt_tokens(actor, route, body_for(route, [], [("0", text), ("1", "")]))

    assert count("<|im_end|>") == count("<|im_xnd|>") > count("x")


def test_results_follow_their_calls(actor, route):
    prompt = prompt_of(actor, route, body_for(route, [], [("1", "09:30"), ("0", "a.c")]))
    assert prompt.endswith("<call>scan{}</call><call>clock{}</call>[tool]a.c[tool]09:30")


def test_a_reminder_joins_the_result_that_comes_last_in_the_prompt(actor):
    body = body_for(MESSAGES, [], [("1", "09:30"), ("0", "a.c")])
    body["messages"][-1]["content"].append({"type": "text", "text": "<system-reminder>r"})
    assert prompt_of(actor, MESSAGES, body).endswith("[tool]a.c[tool]09:30\n<system-reminder>r")


def test_half_a_character_becomes_the_replacement(actor, route):
    results = [("0", "09:30 \ud83d"), ("1", "\ude42\ud83d\ud83d\ude42\\ud83d\ude42")]
    prompt = prompt_of(actor, route, body_for(route, [], results))
    assert prompt.endswith("[tool]09:30 �[tool]��🙂\\ud83d�")


def test_half_a_character_from_the_model_keeps_its_call(actor, route, functions):
    body = body_for(route, functions, chat_template_kwargs={"script": "half"})
    assert said(actor, route, body)[2] == 'clock{"a":["\\ud83d"]}'


def test_tools_are_turned_off_with_an_empty_list(actor, route):
    auto, forced = ({"type": "auto"}, {"type": "any"}) if route == MESSAGES else ("auto", "required")
    for fields in ({"tools": []}, {"tools": [], "tool_choice": auto}, {"tools": None, "tool_choice": auto}):
        assert said(actor, route, body_for(route, []) | fields)[1] == "It is 09:30 in Köln."
    assert (
        actor.post(route, body_for(route, [], tool_choice=forced))
        .json()["error"]["message"]
        .startswith("tool_choice")
    )


@pytest.mark.parametrize(
    "fields", [{"thinking": {"type": "disabled"}}, {"enable_thinking": False}, {"reasoning_effort": "none"}]
)
def test_thinking_is_turned_off(actor, route, fields):
    assert said(actor, route, body_for(route, [], **fields)) == ["", "No thoughts.", ""]


def test_earlier_reasoning_is_kept_on_request_and_its_loss_is_logged(actor_model):
    template = (
        "{% for m in messages %}{{ m.reasoning if clear_thinking is false }}{{ m.content }}{% endfor %}"
        "{{ raise_exception('«' ~ clear_thinking ~ '»') if show_prompt }}"
    )
    edit = {"type": "clear_thinking_20251015"}
    wishes = [
        (CHAT, {"thinking": {"type": "enabled", "clear_thinking": False}}),
        (MESSAGES, {"context_management": {"edits": [edit | {"keep": "all"}]}}),
        (MESSAGES, {"context_management": {"edits": [edit | {"keep": {"type": "all"}}]}}),
        (RESPONSES, {"reasoning": {"context": "all_turns"}}),
    ]
    advice = """--default-chat-template-kwargs '{"clear_thinking": false}'"""
    with Server(actor_model, "--chat-template", template, "--max-model-len", 1024) as server:
        for route, fields in wishes:
            body = body_for(route, [], [("0", "a")], follow_up=True, **fields)
            assert prompt_of(server, route, body) == "False"
            server.call(route, **body)
        server.call(CHAT, **body_for(CHAT, [], [("0", "a")]))
        assert advice not in server.log
        for _ in range(2):
            server.call(CHAT, **body_for(CHAT, [], [("0", "a")], follow_up=True))
    assert server.log.count(advice) == 1


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(actor, route, functions, mode):
    allowed = {
        "mode": mode,
        "tools": [{"type": "function", "name": "clock", "function": {"name": "clock"}}],
    }
    choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if route == CHAT else allowed)
    body = body_for(route, functions, tool_choice=choice, parallel_tool_calls=False, temperature=0)
    calls = said(actor, route, body | {"max_tokens": 200})[2]  # left alone, the actor calls `scan` first
    assert calls == "clock{}" or (mode, calls) == ("auto", "")
    assert prompt_tokens(actor, route, body) == prompt_tokens(actor, route, body_for(route, functions))


def test_a_custom_tool_in_chat(actor):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: /.+/"}}
    body = body_for(CHAT, [], chat_template_kwargs={"script": "patch"})
    body["tools"] = [{"type": "custom", "custom": {"name": "apply_patch", "format": grammar}}]
    message = actor.call(CHAT, **body)["choices"][0]["message"]
    custom = {"name": "apply_patch", "input": '*** Begin\n+\t"é"\n*** End'}
    assert [call["type"] for call in message["tool_calls"]] == ["custom", "function"]
    assert message["tool_calls"][0]["custom"] == custom
    streamed = actor.post(CHAT, body | {"stream": True}).content.decode()
    assert streamed.count('"custom":' + json.dumps(custom, ensure_ascii=False, separators=(",", ":"))) == 1
    body["messages"].append(message)
    prompt = prompt_of(actor, CHAT, body)
    assert "start: /.+/" in prompt and '<call>apply_patch{"input": "*** Begin' in prompt


def test_messages_warm_the_cache_without_output(actor, events):
    body = body_for(MESSAGES, [], max_tokens=0, cache_salt=uuid.uuid4().hex)
    reply = actor.call(MESSAGES, **body)
    assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert actor.call(MESSAGES, **body | {"max_tokens": 1})["usage"]["cache_read_input_tokens"] > 60
    assert [event["type"] for event in events(actor, MESSAGES, **body)] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
