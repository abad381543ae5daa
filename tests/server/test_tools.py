"""Reasoning and tool calls in Chat Completions. A one-choice constraint dictates the output."""

import json

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.drafting import speculate
from support.server import GLM_PARSERS, Server, refused_start
from support.tokenizer import TOKEN_COUNT, add_words

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
DICTATION = ["--structured-outputs-config.enable_in_reasoning", "true"]
SPECIALS = ["<|START_THINKING|>", "<|END_THINKING|>", "<|START_ACTION|>", "<|END_ACTION|>", "<|python_tag|>"]
TEMPLATE = (
    "{{ 'tools ' if tools }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


TOOLS = [
    tool("clock"),
    tool("edit", path="string", text="string"),
    tool("scan", dir="string", depth="integer"),
]


def call(name, **arguments):
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


EDIT = "ok</think>" + call("edit", path="a.c", text="\té€\n")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = Checkpoint(families.llama(vocab_size=300)).write(
        tmp_path_factory.mktemp("tools"), chat_template=TEMPLATE
    )
    return add_words(folder, {text: i for i, text in enumerate(SPECIALS, TOKEN_COUNT)}, special=SPECIALS)


@pytest.fixture(scope="module")
def glm(model):
    with Server(model, *GLM_PARSERS, *DICTATION) as server:
        yield server
    assert server.process.returncode == 0, server.log


def summary(message, reason):
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", [])]
    assert len({c["id"] for c in message.get("tool_calls", [])}) == len(calls)
    assert message["reasoning"] == message.get("reasoning_content")
    return message["reasoning"], message["content"], calls, reason


def joined(chunks):
    """The message of a stream, put together as strict clients do."""
    message = {"reasoning": None, "content": None}
    *earlier, last = [chunk["choices"][0] for chunk in chunks]
    assert not any(choice["finish_reason"] for choice in earlier)
    for delta in [choice["delta"] for choice in [*earlier[1:], last]]:
        assert len(delta.keys() - {"reasoning_content"}) <= 1
        for key in delta.keys() - {"tool_calls"}:
            message[key] = (message.get(key) or "") + delta[key]
        for piece in delta.get("tool_calls", []):
            calls = message.setdefault("tool_calls", [])
            if piece["index"] == len(calls):
                assert piece["type"] == "function"
                calls.append(piece)
            else:
                assert (piece.keys(), piece["function"].keys()) == ({"index", "function"}, {"arguments"})
                calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
    return summary(message, last["finish_reason"])


@pytest.fixture(scope="module")
def parse(stream):
    """Reasoning, content, calls and finish reason, which must not depend on streaming."""

    def both_ways(server, output=None, **fields):
        body = {"messages": HELLO, "temperature": 0, **fields}
        if output is not None:
            body = {"tools": TOOLS, "guided_choice": [output], **body}
        (choice,) = server.call(CHAT, **body)["choices"]
        whole = summary(choice["message"], choice["finish_reason"])
        streamed = joined(stream(server, CHAT, **body))
        assert streamed == whole or (whole[1] == "" and streamed == (None, None, *whole[2:]))
        return whole

    return both_ways


@pytest.mark.parametrize(
    "output, wanted",
    [
        ("2 and 2</think>4", ("2 and 2", "4", [], "stop")),
        ("hm</think>" + call("clock\n"), ("hm", None, [("clock", "{}")], "tool_calls")),
        ("need the time" + call("clock"), ("need the time", None, [("clock", "{}")], "tool_calls")),
        ("a <tool_call> tag</think>see <tool_", ("a <tool_call> tag", "see <tool_", [], "stop")),
        (
            "</think>if a < b " + call("scan", dir=2024, depth=3) + call("clock"),
            (None, "if a < b ", [("scan", '{"dir":"2024","depth":3}'), ("clock", "{}")], "tool_calls"),
        ),
        (
            "</think><tool_call>edit<arg_key>text</arg_key><arg_value>ha",
            (None, None, [("edit", '{"text":"ha')], "stop"),
        ),
    ],
)
def test_outputs(glm, parse, output, wanted):
    assert parse(glm, output) == wanted


@pytest.mark.parametrize("interval", [1, 2, 3, 4, 1000])
def test_several_tokens_to_a_chunk(model, parse, interval):
    with Server(model, *GLM_PARSERS, *DICTATION, "--stream-interval", interval) as server:
        wanted = [("edit", '{"path":"a.c","text":"\\té€\\n"}'), ("clock", "{}")]
        assert parse(server, EDIT + call("clock")) == ("ok", None, wanted, "tool_calls")


def test_a_limit_is_reported_wherever_it_falls(glm, parse):
    length = glm.chat(HELLO, tools=TOOLS, guided_choice=[EDIT], temperature=0)["usage"]["completion_tokens"]
    for limit in range(1, length):
        _, _, calls, reason = parse(glm, EDIT, max_tokens=limit)
        assert reason == "length"
        assert [text.endswith("}") for _, text in calls] in ([], [limit == length - 1])
    assert parse(glm, EDIT, max_tokens=length)[3] == "tool_calls"


def test_a_stop_string_cuts_a_call_unless_it_is_its_end(glm, parse):
    assert parse(glm, EDIT, stop="<arg_key>text")[2:] == ([("edit", '{"path":"a.c"')], "stop")
    assert parse(glm, EDIT, stop="</tool_call>") == parse(glm, EDIT)


@pytest.mark.parametrize(
    "output, stop, wanted",
    [
        ("one\ntwo</think>three\nfour", "\n", ("one\ntwo", "three")),
        ("is it red</think>dark red sky", "red", ("is it red", "dark ")),
        ("a\n</think>\n\nb\n\nc", "\n\n", ("a", "b")),
        ("re</think>d", ["red", "</think>", ">d"], ("re", "d")),
        ("a <tool_call> red", "red", ("a <tool_call> red", None)),
    ],
)
def test_stop_strings_apply_once_thinking_has_ended(glm, parse, output, stop, wanted):
    assert parse(glm, output, stop=stop)[:2] == wanted


def test_stop_strings_where_thinking_is_off_undecided_or_ended_by_a_call(glm, parse):
    assert parse(glm, "a red", stop="red", reasoning_effort="none")[:2] == (None, "a ")
    undecided = {"add_generation_prompt": False, "stop": ["\n", "<thin"]}
    assert parse(glm, "\n<think>a\nb</think>c\nd", **undecided)[:2] == ("a\nb", "c")
    assert parse(glm, " <thing", **undecided)[:2] == (None, " ")
    assert parse(glm, "a" + call("clock") * 2, stop="</tool_call>")[::2] == ("a", [("clock", "{}")])


def test_thinking_follows_the_prompt(glm, parse):
    assert parse(glm, "4", chat_template_kwargs={"enable_thinking": False})[:2] == (None, "4")
    assert parse(glm, "4", reasoning_effort="none")[:2] == (None, "4")
    for start, wanted in [("One,", (None, "\ntwo</think>3")), ("<think>One,", ("\ntwo", "3"))]:
        messages = [*HELLO, {"role": "assistant", "content": start}]
        assert parse(glm, "\ntwo</think>3", messages=messages, continue_final_message=True)[:2] == wanted


def test_fields_that_leave_parts_out(glm, parse):
    output = "hm</think>" + call("clock") * 2
    assert parse(glm, output, tool_choice="none") == ("hm", call("clock") * 2, [], "stop")
    assert parse(glm, output, parallel_tool_calls=False, include_reasoning=False) == (
        None,
        None,
        [("clock", "{}")],
        "tool_calls",
    )


def test_ids_differ_between_equal_requests_and_samples(glm):
    fields = {"tools": TOOLS, "guided_choice": [call("clock")], "seed": 1, "n": 2}
    choices = glm.chat(HELLO, **fields)["choices"] + glm.chat(HELLO, **fields)["choices"]
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in choices}) == 4


def test_a_stream_has_each_logprob_once(glm, stream):
    fields = {"tools": TOOLS, "guided_choice": [EDIT], "temperature": 0, "logprobs": True}
    chunks = [chunk["choices"][0]["logprobs"] for chunk in stream(glm, CHAT, messages=HELLO, **fields)]
    whole = glm.chat(HELLO, **fields)["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for chunk in chunks if chunk for entry in chunk["content"]] == [
        entry["bytes"] for entry in whole
    ]


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_thinking_budget(glm, budget):
    mark = glm.call("/tokenize", prompt="</think>")["count"]
    reply = glm.chat(
        HELLO,
        thinking_token_budget=budget,
        logit_bias={ord("a"): 100},
        max_tokens=budget + mark + 2,
        temperature=0,
    )
    message = reply["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("a" * budget or None, "aa")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget + mark


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 2}},
        {"reasoning": {"max_tokens": 2}},
        {"thinking_budget": 2},
    ],
)
def test_other_spellings_of_the_budget(glm, parse, fields):
    assert parse(glm, logit_bias={ord("a"): 100}, max_tokens=20, **fields)[0] == "aa"


def test_thinking_budget_beside_a_grammar_and_without_thinking(model, parse):
    fields = {"thinking_token_budget": 2, "logit_bias": {ord("a"): 100}, "max_tokens": 30}
    with Server(model, *GLM_PARSERS) as server:
        assert parse(server, guided_choice=["yes"], **fields) == ("aa", "yes", [], "stop")
        assert parse(server, reasoning_effort="none", **fields)[:2] == (None, "a" * 30)


def test_allowed_tokens_and_bad_words(glm):
    def text(**fields):
        biases = {ord("a"): 100, ord("b"): 70, ord("c"): 40}
        return glm.complete("x", logit_bias=biases, max_tokens=6, temperature=0, **fields)["choices"][0][
            "text"
        ]

    assert text(allowed_token_ids=[ord("c"), ord("z")]) == "cccccc"
    assert text(bad_words=["a"]) == "bbbbbb"
    assert text(bad_words=["aaa", " ab"]) == "aacaac"
    assert text(bad_words=["z"], allowed_token_ids=[ord("z")]) == "zzzzzz"


@pytest.mark.parametrize(
    "parser, output",
    [
        ("glm45", "\n<tool_call>scan\n<arg_key>depth</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"),
        (
            "qwen3_xml",
            "<tool_call>\n<function=scan>\n<parameter=depth>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        ("hermes", '<tool_call>\n{"name": "scan", "arguments": {"depth": 3}}\n</tool_call>'),
        ("llama3_json", '<|python_tag|>{"name": "scan", "parameters": {"depth": 3}}'),
        (
            "cohere_command3",
            "<|START_THINKING|>Plan<|END_THINKING|><|START_ACTION|>"
            '[{"tool_call_id": "0", "tool_name": "scan", "parameters": {"depth": 3}}]<|END_ACTION|>',
        ),
    ],
)
def test_each_family_with_its_special_tokens(model, parse, parser, output):
    biases = {TOKEN_COUNT + i: 100 for i in range(len(SPECIALS))}
    with Server(model, "--enable-auto-tool-choice", "--tool-call-parser", parser, *DICTATION) as server:
        plan = "Plan" if "Plan" in output else None
        assert parse(server, output, logit_bias=biases) == (
            plan,
            None,
            [("scan", '{"depth":3}')],
            "tool_calls",
        )


def test_a_cut_call_can_be_replayed(glm):
    reply = glm.chat(HELLO, tools=TOOLS, guided_choice=[EDIT], stop=".c")
    result = {"role": "tool", "tool_call_id": "unknown", "content": "Invalid JSON"}
    messages = [*HELLO, reply["choices"][0]["message"], result]
    assert (
        '{"path": "a"}'
        in glm.chat(messages, tools=TOOLS, max_tokens=1, return_prompt_text=True)["prompt_text"]
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "any"},
        {"tool_choice": {"type": "function"}},
        {"tool_choice": tool("other")},
        {"tool_choice": {"allowed_tools": {"mode": "auto", "tools": [tool("other")]}}},
        {"repetition_detection": {"max_pattern_size": 3, "min_count": 2}},
        {"logprob_token_ids": [1]},
        {"function_call": {"name": "clock"}},
        {"thinking": "off"},
        {"enable_thinking": "no"},
        {"parallel_tool_calls": 1},
        {"include_reasoning": "no"},
        {"thinking_token_budget": -2},
        {"allowed_token_ids": []},
        {"bad_words": "a"},
        {"bad_words": ["a"] * 1025},
    ],
)
def test_bad_fields(glm, fields):
    response = glm.post(CHAT, {"messages": HELLO, "tools": TOOLS, **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_missing_flags_are_named(model):
    template = "{{ messages[0].content }}[gMASK]</think><arg_key></arg_key><arg_value>"
    with Server(model, "--chat-template", template) as server:
        assert " ".join(GLM_PARSERS) in server.log
        assert " ".join(GLM_PARSERS[:3]) in server.post(CHAT, {"messages": HELLO, "tools": TOOLS}).text
        assert "--reasoning-parser" in server.post(CHAT, {"messages": HELLO, "thinking_token_budget": 1}).text
    with Server(model, "--chat-template", template, *GLM_PARSERS[:2], "hermes", *GLM_PARSERS[3:]) as server:
        assert "teaches the calls of glm47" in server.log
        assert "To parse" not in server.log
    assert "fits glm47" in refused_start(model, "--chat-template", template, GLM_PARSERS[0])
    assert "llama3_json" in refused_start(model, "--tool-call-parser", "mistral")
    assert "deepseek_r1" in refused_start(model, "--reasoning-parser", "granite")


@pytest.mark.parametrize(
    "template, flags",
    [
        ("GLM-4.7-Flash/chat_template.jinja", "glm47 --reasoning-parser glm45"),
        ("GLM-5.3-Flash/chat_template.jinja", "glm47 --reasoning-parser glm45"),
        ("GLM-4.5/chat_template.jinja", "glm45 --reasoning-parser glm45"),
        ("Qwen3-8B/chat_template.jinja", "hermes --reasoning-parser qwen3"),
        ("Qwen3.8-27B/chat_template.jinja", "qwen3_coder --reasoning-parser qwen3"),
        ("North-Mini-Code-1.0/chat_template.llamacpp.jinja", "cohere_command4"),
        ("Qwen2.5/chat_template.jinja", "hermes\n"),
        ("Llama-3.1-8B/chat_template.jinja", "llama3_json\n"),
        ("Llama-3.2/chat_template.jinja", "llama3_json\n"),
        ("command-a-reasoning-08-2025/chat_template.jinja", "cohere_command3"),
    ],
)
def test_published_templates_get_their_parsers(model, shared, template, flags):
    with Server(model, "--chat-template", shared / "reference" / "real" / template) as server:
        assert f"--tool-call-parser {flags}" in server.log


@pytest.mark.parametrize("drafts", [[], speculate("mtp", 3)], ids=["undrafted", "mtp"])
@pytest.mark.parametrize("name", ["glm4-moe-lite", "glm4-moe-lite-w4g32"])
def test_trained_chats(shared, device, parse, name, drafts):
    folder = shared / "models" / name
    with Server(folder, *GLM_PARSERS, *drafts, device=device) as server:
        for chat in json.loads((folder / "expected.json").read_text())["chats"]:
            reply = server.call(CHAT, **chat["request"], temperature=0, return_token_ids=True)
            assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (
                chat["prompt"],
                chat["tokens"],
            )
            reasoning, content, calls, reason = parse(server, **chat["request"])
            calls = [{"name": name, "arguments": json.loads(text)} for name, text in calls]
            wanted = [chat[key] for key in ("reasoning", "content", "tool_calls", "finish_reason")]
            assert json.dumps([reasoning, content, calls, reason]) == json.dumps(wanted), chat["name"]
