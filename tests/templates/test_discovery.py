"""Where the template comes from, and the flags and fields that change what it sees."""

import json
import shutil

import pytest
from support.server import Server, refused_start

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
NAMED = [{"name": name, "template": f"named {name}"} for name in ("default", "tool_use", "rag")]


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def configure(model, **settings):
    path = model / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def prompt(server, messages=HELLO, **fields):
    tokens = server.call("/tokenize", messages=messages, **fields)["tokens"]
    return server.call("/detokenize", tokens=tokens)["prompt"]


def refusal(server, **fields):
    response = server.post("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1, **fields})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_files_beat_the_configuration_however_they_were_saved(model):
    (model / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{% if true %}\r\na\r\n{% endif %}\r\nb\r\n")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("for tools")
    with Server(model) as server:
        assert (prompt(server), prompt(server, tools=TOOLS)) == ("a\nb", "for tools")
        assert "chat_template.jinja" in server.log


def test_named_templates(model):
    configure(model, chat_template=NAMED)
    with Server(model) as server:
        assert (prompt(server), prompt(server, tools=TOOLS)) == ("named default", "named tool_use")
    with Server(model, "--chat-template", "rag") as server:
        assert prompt(server) == prompt(server, tools=TOOLS) == "named rag"


def test_a_processors_template_is_the_last_resort(model):
    configure(model, chat_template=None)
    (model / "chat_template.json").write_text('{"chat_template": "from the processor"}')
    with Server(model) as server:
        assert prompt(server) == "from the processor"


def test_without_a_template_only_chat_is_refused(model):
    configure(model, chat_template=None)
    with Server(model) as server:
        assert "--chat-template" in refusal(server)
        assert server.complete("Hello", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"a\n{% if %}", "line 2"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("{{ 1 }}".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_broken_template_stops_start_up_unless_it_is_replaced(model, content, complaint):
    (model / "chat_template.jinja").write_bytes(content)
    log = refused_start(model)
    assert "chat_template.jinja" in log and complaint in log
    with Server(model, "--chat-template", "{{ messages[0].content }}!") as server:
        assert prompt(server) == "Hello!"


def test_a_mistyped_path_is_not_taken_for_a_template(tiny_model):
    assert "'missing.jinja' is not a file" in refused_start(tiny_model, "--chat-template", "missing.jinja")


def test_special_tokens_then_defaults_then_the_request(model):
    configure(model, bos_token={"__type": "AddedToken", "content": "<|endoftext|>"})
    template = "{{ bos_token }}{{ eos_token }}{{ pad_token is defined }} {{ a }}{{ b }} {{ enable_thinking }}"
    defaults = '{"a": 1, "b": 2, "enable_thinking": false}'
    with Server(model, "--chat-template", template, "--default-chat-template-kwargs", defaults) as server:
        assert prompt(server, chat_template_kwargs={"b": 3}) == "<|endoftext|><|im_end|>False 13 False"
        assert prompt(server, reasoning_effort="low").endswith(" 12 True")
        assert "chat_template_kwargs" in refusal(server, chat_template_kwargs={"messages": []})
        assert "leaves out" in refusal(server, continue_final_message=True, add_generation_prompt=False)
        assert "add_generation_prompt" in refusal(
            server, continue_final_message=True, add_generation_prompt=True
        )


@pytest.mark.parametrize(("format", "expected"), [("auto", "list"), ("string", "string"), ("openai", "list")])
def test_the_content_format_flag(tiny_model, format, expected):
    loop = "" if format == "openai" else "{% for part in m.content %}{% endfor %}"
    template = (
        "{% for m in messages %}" + loop + "{{ 'string' if m.content is string else 'list' }}{% endfor %}"
    )
    with Server(tiny_model, "--chat-template", template, "--chat-template-content-format", format) as server:
        assert prompt(server) == expected


def test_a_failing_template_fails_only_its_request(tiny_model):
    template = "{{ raise_exception('No ' ~ word) if word }}{{ 'x' * count|default(1) }}"
    with Server(tiny_model, "--chat-template", template) as server:
        assert "No é" in refusal(server, chat_template_kwargs={"word": "é" * 2000})
        assert "memory" in refusal(server, chat_template_kwargs={"count": 10**12})
        assert prompt(server) == "x"
