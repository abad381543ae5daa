"""/v1/chat/completions, and the routes that tokenize."""

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.server import Server
from support.tokenizer import TURN_END, TURN_START

TEXT = "Why ñ€ok!"
HELLO = [{"role": "user", "content": "Hi"}]
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


def test_shape_of_a_reply(reciter):
    reply = reciter.chat(HELLO, return_prompt_text=True, return_token_ids=True, unknown_field=[1])
    assert reply["id"].startswith("chatcmpl-")
    assert (reply["object"], reply["model"], reply["prompt_text"]) == ("chat.completion", "reciter", PROMPT)
    assert reply["choices"] == [
        {
            "index": 0,
            "message": {"role": "assistant", "content": TEXT, "reasoning": None},
            "logprobs": None,
            "finish_reason": "stop",
            "stop_reason": None,
            "token_ids": [*TEXT.encode(), TURN_END],
        }
    ]
    assert reply["prompt_token_ids"] == reciter.call("/tokenize", prompt=PROMPT)["tokens"]
    assert reply["prompt_token_ids"] == reciter.call("/tokenize", messages=HELLO)["tokens"]
    assert reply["usage"]["prompt_tokens"] == len(reply["prompt_token_ids"])


def test_stream(reciter, stream):
    fields = {"messages": HELLO, "n": 2, "stop": "ok", "stream_options": {"include_usage": True}}
    *chunks, last = stream(reciter, "/v1/chat/completions", **fields)
    assert {chunk["object"] for chunk in [*chunks, last]} == {"chat.completion.chunk"}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 22)
    for index in range(2):
        first, *rest = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert "".join(choice["delta"]["content"] for choice in rest) == "Why ñ€"
        assert [choice["finish_reason"] for choice in rest] == [None] * 10 + ["stop"]
        assert rest[-1]["stop_reason"] == "ok"


def test_logprobs_carry_the_bytes_of_split_characters(reciter, stream):
    fields = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "max_tokens": 12, "cache_salt": "1"}
    content = reciter.chat(**fields)["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == TEXT
    for entry in content:
        assert len(entry["top_logprobs"]) == 3
        assert entry["top_logprobs"][0] == {key: entry[key] for key in ("token", "logprob", "bytes")}
    _, *chunks = stream(reciter, "/v1/chat/completions", **fields)
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == content


def test_prompt_logprobs_are_at_the_top(reciter):
    reply = reciter.chat(HELLO, prompt_logprobs=0, return_token_ids=True)
    assert [list(row) for row in reply["prompt_logprobs"][1:]] == [
        [str(t)] for t in reply["prompt_token_ids"][1:]
    ]


def test_a_chat_may_fill_the_context(reciter):
    assert reciter.chat(HELLO, ignore_eos=True)["usage"]["total_tokens"] == 512


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}])
def test_continuing_the_last_message(reciter, fields):
    messages = [*HELLO, {"role": "assistant", "content": [{"type": "text", "text": "Why"}]}]
    reply = reciter.chat(messages, continue_final_message=True, **fields)
    assert reply["choices"][0]["message"]["content"] == " ñ€ok!"


@pytest.mark.parametrize("flags, tool", [([], "clock"), (["--exclude-tools-when-tool-choice-none"], "")])
def test_what_reaches_the_template(tiny_model, flags, tool):
    template = (
        "{{ a }} {{ b }} {{ enable_thinking }} {{ documents[0].text }} {{ tools[0].function.name if tools }}"
    )
    with Server(
        tiny_model, "--chat-template", template, "--default-chat-template-kwargs", '{"a": 1, "b": 2}', *flags
    ) as server:
        fields = {
            "chat_template_kwargs": {"b": 3},
            "reasoning_effort": "none",
            "documents": [{"text": "doc"}],
        }
        reply = server.chat(
            HELLO, tools=TOOLS, tool_choice="none", max_tokens=1, return_prompt_text=True, **fields
        )
    assert reply["prompt_text"] == f"1 3 False doc {tool}"


def test_a_model_without_a_template_says_what_to_do(tmp_path):
    with Server(Checkpoint(families.llama()).write(tmp_path, chat_template=None)) as server:
        response = server.post("/v1/chat/completions", {"messages": HELLO})
    assert response.status_code == 400 and "--chat-template" in response.json()["error"]["message"]


def test_tokenize_and_back(reciter):
    text, tokens = "<|im_start|>é the\0", [TURN_START, 0xC3, 0xA9, 258, 0]
    assert reciter.call("/tokenize", prompt=text, return_token_strs=True) == {
        "count": 5,
        "max_model_len": 512,
        "tokens": tokens,
        "token_strs": ["<|im_start|>", "Ã", "©", "Ġthe", "Ā"],
    }
    assert reciter.call("/detokenize", tokens=tokens) == {"prompt": text}
    assert reciter.call("/tokenize", prompt="")["tokens"] == []
    assert reciter.call("/detokenize", tokens=[]) == {"prompt": ""}
    assert reciter.call("/tokenize", prompt="x" * 9000)["count"] == 9000


def test_a_request_brings_its_own_template_only_if_trusted(tiny_model, tiny_server):
    body = {"messages": HELLO, "chat_template": "{{ messages[0].role }}{{ eos_token }}", "max_tokens": 1}
    assert "--trust-request-chat-template" in tiny_server.post("/v1/chat/completions", body).text
    with Server(tiny_model, "--trust-request-chat-template") as server:
        assert server.chat(**body, return_prompt_text=True)["prompt_text"] == "user<|im_end|>"
        path = str(tiny_model / "config.json")
        assert server.chat(**body | {"chat_template": path}, return_prompt_text=True)["prompt_text"] == path
        error = server.post("/v1/chat/completions", body | {"chat_template": "{% if %}"}).json()["error"]
        assert (error["code"], error["param"]) == (400, "chat_template")
