"""tool_choice "auto" beside a JSON format or a strict tool: the model chooses, and what it chooses fits."""

import json

import jsonschema
import pytest
from support.actor import write_actor
from support.server import GLM_PARSERS, Server

SCAN = {"type": "object", "properties": {"dir": {"enum": ["src", "doc"]}}, "required": ["dir"]}
EDIT = {"type": "object", "properties": {"text": {"type": "string", "pattern": r"\S"}}, "required": ["text"]}
ANSWER = {"type": "object", "properties": {"say": {"type": "string"}}, "required": ["say"]}
TEMPLATE = "{{ 'tools ' if tools }}{{ messages[-1].content }}"


def call(parser, name, key, value):
    return {
        "glm47": f"<tool_call>{name}<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>",
        "qwen3_coder": f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n"
        f"</function>\n</tool_call>",
        "hermes": f'<tool_call>\n{{"name": "{name}", "arguments": {{"{key}": "{value}"}}}}\n</tool_call>',
        "llama3_json": f'{{"name": "{name}", "parameters": {{"{key}": "{value}"}}}}',
    }[parser]


@pytest.fixture(scope="module", params=["glm47", "qwen3_coder", "hermes", "llama3_json"])
def actor(request, tmp_path_factory):
    """Each cue has it try to say one thing, in one token; but it would write `lib` as a token of its own."""
    parser = request.param
    before, _, after = call(parser, "scan", "dir", "lib").partition("lib")
    scripts = {
        "[lib]": [before, "lib", after],
        "[doc]": [call(parser, "scan", "dir", "doc")],
        "[edit]": [call(parser, "edit", "text", "hello there")],
        "[words]": ["It is {noon}."],
        "[json]": [json.dumps({"say": "noon"})],
        "[late]": ["\n\n", json.dumps({"say": "late"})],
        "[quote]": [json.dumps({"say": "<tool_call>scan</tool_call>"})],
    }
    folder = write_actor(tmp_path_factory.mktemp("actor"), scripts, TEMPLATE)
    with Server(folder, "--enable-auto-tool-choice", "--tool-call-parser", parser) as server:
        yield server
    assert server.process.returncode == 0, server.log


def through_chat(server, cue, tools, schema, **more):
    fields = {"tools": [{"type": "function", "function": tool} for tool in tools]}
    if schema:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    message = server.chat([{"role": "user", "content": cue}], **fields, **more)["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return message["content"] or "", [(call["name"], json.loads(call["arguments"])) for call in calls]


def through_messages(server, cue, tools, schema, **more):
    fields = {
        "tools": [{"name": t["name"], "input_schema": t["parameters"], "strict": t["strict"]} for t in tools]
    }
    if schema:
        fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    blocks = server.call("/v1/messages", messages=[{"role": "user", "content": cue}], **fields, **more)[
        "content"
    ]
    text = "".join(block.get("text", "") for block in blocks)
    return text, [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]


def through_responses(server, cue, tools, schema, max_tokens, **more):
    fields = {"tools": [{"type": "function", **tool} for tool in tools], "max_output_tokens": max_tokens}
    if schema:
        fields["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
    items = server.call("/v1/responses", input=cue, **fields, **more)["output"]
    text = "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"])
    return text, [
        (item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"
    ]


@pytest.fixture(params=[through_chat, through_messages, through_responses])
def ask(request, actor):
    def ask(cue, strict=(), schema=None):
        tools = [
            {"name": name, "parameters": s, "strict": name in strict}
            for name, s in [("scan", SCAN), ("edit", EDIT)]
        ]
        return request.param(actor, cue, tools, schema, temperature=0, max_tokens=200)

    return ask


def test_a_json_format_leaves_room_for_calls(ask):
    assert ask("[doc]", schema=ANSWER) == ("", [("scan", {"dir": "doc"})])
    assert ask("[lib]", schema=ANSWER) == ("", [("scan", {"dir": "lib"})])
    assert ask("[json]", schema=ANSWER) == ('{"say": "noon"}', [])


def test_line_breaks_do_not_commit_the_model_to_a_call(ask):
    text, calls = ask("[late]", schema=ANSWER)
    assert (json.loads(text), calls) == ({"say": "late"}, [])


def test_a_call_that_the_answer_quotes_stays_in_it(ask):
    assert ask("[quote]", schema=ANSWER) == ('{"say": "<tool_call>scan</tool_call>"}', [])


def test_a_strict_tool_leaves_words_and_other_tools_free(ask):
    assert ask("[words]", strict=["scan"]) == ("It is {noon}.", [])
    assert ask("[doc]", strict=["scan"]) == ("", [("scan", {"dir": "doc"})])
    assert ask("[lib]", strict=["edit"]) == ask("[lib]") == ("", [("scan", {"dir": "lib"})])


def test_a_pattern_of_a_tool_is_a_search(ask):
    assert ask("[edit]", strict=["edit"]) == ("", [("edit", {"text": "hello there"})])


@pytest.mark.parametrize("schema", [None, ANSWER], ids=["alone", "beside a format"])
def test_a_strict_tool_gets_only_valid_arguments(actor, schema):
    tools = [{"name": "scan", "parameters": SCAN, "strict": True}]
    fields = {"temperature": 0, "max_tokens": 200, "parallel_tool_calls": False}
    _, [(name, arguments)] = through_chat(actor, "[lib]", tools, schema, **fields)
    assert name == "scan"
    jsonschema.validate(arguments, SCAN)


def test_what_a_tool_cannot_enforce_is_logged_once_and_narrows_nothing(actor):
    text = {"type": "string", "pattern": "(?<=x)y", "minLength": 3}
    tools = [{"name": "edit", "parameters": {"type": "dict", "properties": {"text": text}}, "strict": True}]
    for others in [[], [{"name": "scan", "parameters": SCAN, "strict": True}]]:
        reply = through_chat(actor, "[edit]", tools + others, None, temperature=0, max_tokens=200)
        assert reply == ("", [("edit", {"text": "hello there"})])
    assert actor.log.count("Tool 'edit': `pattern` is passed over") == 1
    assert actor.log.count("Tool 'edit': `type` is passed over") == 1


def test_a_tool_that_is_not_called_is_not_compiled(actor):
    unused = {"name": "unused", "parameters": {"properties": {"a": {"uniqueItems": True}}}, "strict": True}
    tools = [{"name": "scan", "parameters": SCAN, "strict": True}, unused]
    assert through_chat(actor, "[doc]", tools, None, temperature=0, max_tokens=200)[1]
    assert "Tool 'unused'" not in actor.log


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["opened by the prompt", "opened by the model"])
@pytest.mark.parametrize("parser", ["glm47", "qwen3_coder", "hermes"])
def test_thinking_may_mention_a_call_but_hides_none_from_the_schema(tmp_path, parser, opening):
    start = "" if opening else "<think>"
    thought = "A <tool_call> tag opens it, as `<tool_call>` does"
    before, _, after = call(parser, "scan", "dir", "lib").partition("lib")
    scripts = {
        "[doc]": [f"{start}{thought}</think>", call(parser, "scan", "dir", "doc")],
        "[json]": [f'{start}{thought}</think>{{"say": "no"}}'],
        "[lib]": [f"{start}{thought}{before}", "lib", after],
    }
    # The cue must be the prompt's last token, so it carries the prompt's mark.
    folder = write_actor(tmp_path, {cue + opening: pieces for cue, pieces in scripts.items()}, TEMPLATE)
    tools = [{"type": "function", "function": {"name": "scan", "parameters": SCAN, "strict": True}}]
    answer = {"type": "json_schema", "json_schema": {"name": "x", "schema": ANSWER}}
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", parser, "--reasoning-parser", "glm45"]
    with Server(folder, *flags) as server:

        def ask(cue, **fields):
            fields |= {"tools": tools, "temperature": 0, "max_tokens": 200, "parallel_tool_calls": False}
            reply = server.chat([{"role": "user", "content": cue + opening}], **fields)
            message = reply["choices"][0]["message"]
            assert message["reasoning"] == thought
            calls = message.get("tool_calls") or []
            return message["content"] or "", [json.loads(call["function"]["arguments"]) for call in calls]

        for fields in [{}, {"response_format": answer}]:
            assert ask("[json]", **fields) == ('{"say": "no"}', [])
            assert ask("[doc]", **fields) == ("", [{"dir": "doc"}])
            _, [arguments] = ask("[lib]", **fields)
            jsonschema.validate(arguments, SCAN)


def test_a_trained_model_is_undisturbed(shared, device):
    """It thinks, and then answers, calls or does both."""
    folder = shared / "models" / "glm4-moe-lite"
    chats = [
        chat
        for chat in json.loads((folder / "expected.json").read_text())["chats"]
        if "tools" in chat["request"]
    ]
    with Server(folder, *GLM_PARSERS, device=device) as server:
        for chat in chats:
            names = [
                {"type": "function", "function": {"name": tool["function"]["name"]}}
                for tool in chat["request"]["tools"]
            ]
            limits = [
                {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": names}}}
            ]
            if chat["tool_calls"] and not chat["content"]:
                limits.append({"response_format": {"type": "json_object"}})
            for limit in limits:
                reply = server.chat(**chat["request"], **limit, temperature=0, return_token_ids=True)
                assert reply["choices"][0]["token_ids"] == chat["tokens"], chat["name"]
    assert chats
