"""What agents replay, and the prompt that it makes."""

import json
import uuid

import pytest
from support.prompts import prompt_of


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def use(name="clock", **input):
    return {"type": "tool_use", "id": "t1", "name": name, "input": input}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "t1", "content": content, **more}


def thinking(words):
    return {"type": "thinking", "thinking": words, "signature": "from elsewhere"}


def prompt_of_messages(server, **body):
    return prompt_of(server, "/v1/messages", body | {"max_tokens": 1})


def prompt_of_responses(server, **body):
    return prompt_of(server, "/v1/responses", body | {"max_output_tokens": 1})


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
GO = user(text("go"))


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        (
            [GO, assistant(thinking("hm"), text("So."), use("scan", z=1, a=[])), user(result("a.c"))],
            '[user]go[assistant](hm)So.<call>scan{"z": 1, "a": []}</call>[tool]a.c',
        ),
        # One block to a message, as some agents store them.
        (
            [GO, assistant(thinking("hm")), assistant(use()), user(result([text("09:30")]))],
            "[user]go[assistant](hm)<call>clock{}</call>[tool]09:30",
        ),
        (
            [GO, assistant(thinking("hm"), use()), user(result("9"), text("<system-reminder>r"))],
            "[user]go[assistant](hm)<call>clock{}</call>[tool]9\n<system-reminder>r",
        ),
        (
            [GO, assistant(use()), user(text("stop that"), result("no", is_error=True))],
            "[user]go[assistant]<call>clock{}</call>[tool]Error: no[user]stop that",
        ),
        (
            [
                GO,
                assistant({"type": "redacted_thinking", "data": "x"}, use("nonesuch")),
                user(result([IMAGE])),
            ],
            "[user]go[assistant]<call>nonesuch{}</call>[tool][image omitted: this model reads only text]",
        ),
        ([user(result(None)), assistant(), GO], "[tool][assistant][user]go"),
        ([user({"type": "document", "source": {"type": "text", "data": "a b"}})], "[user]a b"),
        ([GO, {"role": "system", "content": "900 left"}, assistant()], "[user]go[system]900 left"),
    ],
)
def test_messages_render(actor, messages, prompt):
    assert prompt_of_messages(actor, messages=messages) == prompt


def test_a_last_message_of_the_assistant_is_continued(actor):
    body = {"messages": [GO, assistant(text("It is 09:30 "))], "max_tokens": 9}
    assert actor.call("/v1/messages", **body)["content"] == [text("in Köln.")]


@pytest.mark.parametrize(
    "system",
    [
        lambda line: [text(line), text("Be brief.")],
        lambda line: [text("Be brief."), text(line)],
        lambda line: [text(f"{line}\nBe brief.")],
        lambda line: f"{line}\r\n\r\nBe brief.",
    ],
)
def test_a_changing_attribution_line_does_not_defeat_the_cache(actor, system):
    body = {"messages": [user(text("x" * 200))], "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
    systems = [system(f"x-anthropic-billing-header: cch=0000{i};") for i in (1, 2)]
    first, second = (actor.call("/v1/messages", system=system, **body)["usage"] for system in systems)
    assert first["cache_read_input_tokens"] == 0 and second["cache_read_input_tokens"] > 180
    assert prompt_of_messages(actor, system=systems[0], messages=[GO]) == "[system]Be brief.[user]go"


def test_system_messages_between_turns_keep_the_prefix(actor):
    history, prompts, usages = [user(text("x" * 200))], [], []
    for left in (900, 800):
        history += [assistant(thinking(f"at {left}"), use()), user(result("y" * 100))]
        history.append({"role": "system", "content": [text(f"{left} left")]})
        prompts.append(prompt_of_messages(actor, system="Be brief.", messages=history))
        usages.append(actor.call("/v1/messages", system="Be brief.", messages=history, max_tokens=1)["usage"])
    assert prompts[1].startswith(prompts[0]) and "(at 900)" in prompts[1]
    assert prompts[1].endswith("[system]800 left")
    assert usages[1]["cache_read_input_tokens"] > 320


def said(role, words):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": words}]}


def called(arguments, **more):
    return {"type": "function_call", "call_id": "c1", "name": "scan", "arguments": arguments, **more}


def returned(output):
    return {"type": "function_call_output", "call_id": "c1", "output": output}


ASK = said("user", "go")
THOUGHT = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]}


@pytest.mark.parametrize(
    ("items", "prompt"),
    [
        ("go", "[user]go"),
        (
            [said("developer", "rules"), ASK, said("assistant", "done"), said("user", "more")],
            "[system]rules[user]go[assistant]done[user]more",
        ),
        (
            [ASK, said("assistant", "done"), {"role": "developer", "content": "new rules"}, ASK],
            "[user]go[assistant]done[system]new rules[user]go",
        ),
        (
            [
                ASK,
                THOUGHT,
                said("assistant", "So."),
                called('{"z": 1}'),
                called(""),
                returned("a"),
                returned("b"),
            ],
            '[user]go[assistant](hm)So.<call>scan{"z": 1}</call><call>scan{}</call>[tool]a[tool]b',
        ),
        (
            [ASK, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}, called("{}")],
            "[user]go[assistant](hm)<call>scan{}</call>",
        ),
        (
            [
                ASK,
                {"type": "reasoning", "encrypted_content": "x", "content": None},
                {"type": "web_search_call"},
            ],
            "[user]go",
        ),
        (
            [ASK, called("{}", namespace="files"), returned([{"type": "input_image", "image_url": "data:"}])],
            "[user]go[assistant]<call>files__scan{}</call>"
            "[tool][input_image omitted: this model reads only text]",
        ),
        (
            [
                {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "+x"},
                {"type": "custom_tool_call_output", "call_id": "c", "output": "ok"},
            ],
            '[assistant]<call>apply_patch{"input": "+x"}</call>[tool]ok',
        ),
    ],
)
def test_responses_render(actor, items, prompt):
    assert prompt_of_responses(actor, input=items, tools=[], tool_choice="auto") == prompt


@pytest.mark.parametrize("arguments", ['{"dir": "a', "[1]", "null", "so it goes"])
def test_a_models_past_mistake_is_accepted(actor, arguments):
    prompt = prompt_of_responses(actor, input=[ASK, called(arguments), returned("bad arguments")])
    assert "<call>scan" in prompt and prompt.endswith("[tool]bad arguments")


def as_messages(request):
    messages = []
    for message in request["messages"]:
        blocks = [text(message["content"])] if message["content"] else []
        if message.get("reasoning_content"):
            blocks.insert(0, thinking(message["reasoning_content"]))
        for call in message.get("tool_calls", []):
            blocks.append(
                use(call["function"]["name"]) | {"input": json.loads(call["function"]["arguments"])}
            )
        is_result = message["role"] == "tool"
        messages.append(user(result(blocks)) if is_result else {"role": message["role"], "content": blocks})
    functions = [tool["function"] for tool in request.get("tools", [])]
    tools = [{"input_schema": function["parameters"], **function} for function in functions]
    return {"messages": messages, "tools": tools, "max_tokens": 300}


def as_responses(request):
    items = []
    for message in request["messages"]:
        if message.get("reasoning_content"):
            items.append(
                THOUGHT | {"content": [{"type": "reasoning_text", "text": message["reasoning_content"]}]}
            )
        if message["content"]:
            is_result = message["role"] == "tool"
            items.append(
                returned(message["content"]) if is_result else said(message["role"], message["content"])
            )
        items += [called(**call["function"]) for call in message.get("tool_calls", [])]
    return {
        "input": items,
        "tools": [{"type": "function", **t["function"]} for t in request.get("tools", [])],
    }


def test_a_trained_model_gives_its_known_replies_in_both_formats(trained):
    server, chats = trained
    for chat in chats:
        request = chat["request"]
        alike = {"temperature": 0, "chat_template_kwargs": request.get("chat_template_kwargs")}
        calls = [(call["name"], call["arguments"]) for call in chat["tool_calls"]]
        expected = [part for part in (chat["reasoning"], chat["content"]) if part] + calls

        reply = server.call("/v1/messages", **as_messages(request), **alike)
        parts = [(b["name"], b["input"]) if "name" in b else b[b["type"]] for b in reply["content"]]
        counted = reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
        assert (parts, counted) == (expected, len(chat["prompt"])), chat["name"]

        reply = server.call("/v1/responses", **as_responses(request), **alike)
        parts = [
            (item["name"], json.loads(item["arguments"])) if "name" in item else item["content"][0]["text"]
            for item in reply["output"]
        ]
        assert (parts, reply["usage"]["input_tokens"]) == (expected, len(chat["prompt"])), chat["name"]
