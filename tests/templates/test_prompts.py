"""Prompts through the server, against those recorded from transformers by tools/record_templates.py."""

import hashlib
import json
from pathlib import Path

import pytest
from support.server import Server

FOLDER = Path(__file__).parent
REQUESTS = json.loads((FOLDER / "requests.json").read_text())
OWN = json.loads((FOLDER / "recorded" / "prompts.json").read_text())
PUBLISHED = json.loads((FOLDER / "recorded" / "published.json").read_text())

# For a request's field or title, the templates in which transformers lets it have no effect.
LOSES = {
    "tools": ["parts", "ollama", "rag", "trl"],
    "documents": ["parts", "GLM", "Llama", "Qwen", "trl"],
    "unknown role": ["GLM", "Qwen", "command"],
    "no effort": ["command-a-reasoning"],
}


# In these, transformers drops the text beside calls, so its prompt is that of the request without the text.
DROPS_TEXT_BESIDE_CALLS = ["Llama", "r7b"]


def serve(model, template):
    defaults = json.dumps(OWN["variables"])
    return Server(model, "--chat-template", template, "--default-chat-template-kwargs", defaults)


def prompt_of(server, request):
    """The prompt, or None if the request is refused."""
    response = server.post("/tokenize", request)
    if response.status_code == 400:
        return None
    assert response.status_code == 200, response.text
    return server.call("/detokenize", tokens=response.json()["tokens"])["prompt"]


def recorded_requests(name):
    """Those that transformers renders without losing a part. test_nothing_vanishes.py has the others."""
    for title, request in REQUESTS.items():
        fields = [title, *request]
        if any(part in name for field in fields for part in LOSES.get(field, [])):
            continue
        messages = request["messages"]
        if any(part in name for part in DROPS_TEXT_BESIDE_CALLS):
            messages = [m | {"content": None} if m.get("tool_calls") else m for m in messages]
        yield title, request | {"messages": messages}


@pytest.mark.parametrize("name", OWN["prompts"])
def test_own_templates(tiny_model, name):
    with serve(tiny_model, FOLDER / name) as server:
        for title, request in recorded_requests(name):
            assert prompt_of(server, request) == OWN["prompts"][name][title], title


@pytest.mark.parametrize("name", PUBLISHED["prompts"])
def test_published_templates(tiny_model, shared, name):
    with serve(tiny_model, shared / "reference" / "real" / name) as server:
        for title, request in recorded_requests(name):
            prompt = prompt_of(server, request)
            digest = None if prompt is None else hashlib.sha256(prompt.encode()).hexdigest()[:16]
            assert digest == PUBLISHED["prompts"][name][title], f"{title}:\n{prompt}"


def agent_turns(assistant, result):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    return [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "tool_calls": [call], **assistant},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]


@pytest.fixture(scope="module", params=["plain.jinja", "parts.jinja", "all_parts.jinja"])
def own(tiny_model, request):
    with serve(tiny_model, FOLDER / request.param) as server:
        yield lambda *arguments: prompt_of(server, {"messages": agent_turns(*arguments)})


def test_null_absent_and_empty_content_render_alike(own):
    (prompt,) = {
        own(content, "09:30") for content in ({}, {"content": None}, {"content": ""}, {"content": []})
    }
    assert "None" not in prompt


def test_a_tool_result_in_parts_renders_as_its_string(own):
    assert "09:30" in own({}, "09:30") == own({}, [{"type": "text", "text": "09:30"}])


@pytest.mark.parametrize("own", ["plain.jinja", "parts.jinja"], indirect=True)
def test_reasoning_goes_by_any_name(own):
    spellings = [
        {"reasoning": "hm"},
        {"reasoning_content": "hm"},
        {"reasoning": "", "reasoning_content": "hm"},
    ]
    (prompt,) = {own(spelling, "09:30") for spelling in spellings}
    assert "hm" in prompt == own({"thinking": "hm"}, "09:30")


def test_an_agent_turn_of_glm(tiny_model, shared):
    with serve(tiny_model, shared / "reference/real/GLM-4.7-Flash/chat_template.jinja") as server:
        messages = agent_turns({"content": None}, [{"type": "text", "text": "09:30"}])
        turn = "</think><tool_call>clock</tool_call><|observation|><tool_response>09:30</tool_response>"
        assert "<|assistant|>" + turn in prompt_of(server, {"messages": messages})
        for name in ("reasoning", "reasoning_content"):
            request = {"messages": agent_turns({name: "check first"}, "09:30")}
            assert "<think>check first</think>" in prompt_of(server, request)
            request["messages"].append({"role": "user", "content": "Again"})
            assert "check first" not in prompt_of(server, request)
            request["chat_template_kwargs"] = {"clear_thinking": False}
            assert "<think>check first</think>" in prompt_of(server, request)


REFUSES_LATE_SYSTEM = (
    "{% for m in messages %}{{ raise_exception('late') if m.role == 'system' and not loop.first }}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
)


def check_reminders_keep_the_prefix(server, role):
    first = [*agent_turns({"reasoning": "hm"}, "09:30"), {"role": role, "content": "900 left"}]
    second = [*first, *agent_turns({}, "09:31")[1:], {"role": role, "content": "800 left"}]
    short, long = (
        prompt_of(server, {"messages": m, "add_generation_prompt": False}) for m in (first, second)
    )
    assert long.startswith(short)
    assert short.index("09:30") < short.index("900 left") < long.index("800 left")
    return long


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("template", [FOLDER / "plain.jinja", REFUSES_LATE_SYSTEM], ids=["shown", "refused"])
def test_instructions_inside_a_conversation_stay_there(tiny_model, template, role):
    with serve(tiny_model, template) as server:
        assert check_reminders_keep_the_prefix(server, role).count("<user>") == 1


@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_inside_a_conversation_of_glm(tiny_model, shared, role):
    with serve(tiny_model, shared / "reference/real/GLM-4.7-Flash/chat_template.jinja") as server:
        prompt = check_reminders_keep_the_prefix(server, role)
        assert "<think>hm</think>" in prompt and "<|system|>900 left" in prompt
