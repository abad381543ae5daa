"""What may happen in the middle of a step's tokens. The model recites, and its drafts are always right."""

import json
from itertools import pairwise

import pytest
from support import families
from support.drafting import NO_DRAFTS, Counts, predictable, speculate
from support.server import GLM_PARSERS, Server
from support.tokenizer import TOKEN_COUNT, TURN_END, add_words

TEMPLATE = "{{ messages[-1].content }}"
LEAD = [" one", " two", " three", " four", " five"]  # starting later moves what follows within its step
CUES = [f"{start}<think>" for start in range(len(LEAD))]  # each leads to its place in LEAD


def reciter(folder, words, *flags):
    ids = {word: i for i, word in enumerate(words, TOKEN_COUNT)}
    successors = dict(pairwise([*ids.values(), TURN_END]))
    ids |= {cue: i for i, cue in enumerate(CUES, TOKEN_COUNT + len(words))}
    successors |= {ids[cue]: ids[word] for cue, word in zip(CUES, LEAD, strict=True)}
    checkpoint = predictable(families.glm4_moe, successors=successors, doubt=0)
    return Server(add_words(checkpoint.write(folder, chat_template=TEMPLATE), ids), *flags)


def chunks_of(response):
    return [
        json.loads(line[6:])["choices"][0]
        for line in response.text.splitlines()
        if line.startswith("data: {")
    ]


def test_nothing_follows_a_stop_string(tmp_path):
    words = [*LEAD, " blue", " red", " green", " grey"]
    fields = {"stop": [" red"], "logprobs": 1, "return_token_ids": True, "temperature": 0}
    with reciter(tmp_path, words, *NO_DRAFTS) as off, reciter(tmp_path, words, *speculate("mtp", 3)) as on:
        for start, cue in enumerate(CUES):
            (found,), (wanted,) = (server.complete(cue, **fields)["choices"] for server in (on, off))
            assert found["text"] == "".join(words[start:-3]) and " green" not in json.dumps(found)
            scores = [choice.pop("logprobs") for choice in (found, wanted)]
            assert found == wanted and scores[0]["tokens"] == scores[1]["tokens"]
            chunks = chunks_of(on.post("/v1/completions", {"prompt": cue, "stream": True, **fields}))
            assert "".join(chunk["text"] for chunk in chunks) == wanted["text"]
            assert [token for chunk in chunks for token in chunk["token_ids"]] == wanted["token_ids"]
        assert Counts.of(on).rates[0] == 1


@pytest.mark.parametrize(
    ("answer", "numbers"), [(['{"n', '":', "7}"], [7]), (["Sure", "!!"], [7, 8])], ids=["brace", "prose"]
)
def test_a_schema_holds_from_the_token_after_thinking(tmp_path, answer, numbers):
    words = [*LEAD, "</think>", *answer]
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [7, 8]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    fields = {"temperature": 0, "structured_outputs": {"json": schema, "disable_any_whitespace": True}}
    with reciter(tmp_path, words, *GLM_PARSERS, *speculate("mtp", 3)) as server:
        for start, cue in enumerate(CUES):
            message = server.chat([{"role": "user", "content": cue}], max_tokens=40, **fields)["choices"][0][
                "message"
            ]
            assert (message["reasoning"] or "") == "".join(LEAD[start:])
            assert json.loads(message["content"]) in [{"n": number} for number in numbers]
        assert Counts.of(server).by_position[2] > 0


@pytest.mark.parametrize(
    "limit", [{}, {"bad_words": ["x"]}, {"guided_regex": "[a-z ]*"}], ids=["free", "words", "grammar"]
)
def test_min_tokens_ends_within_a_step(tmp_path, limit):
    with reciter(tmp_path, LEAD, *speculate("mtp", 3)) as server:
        for start, cue in enumerate(CUES):
            count = len(LEAD) - start
            exact, more = (
                server.complete(cue, temperature=0, min_tokens=least, max_tokens=9, **limit)["usage"][
                    "completion_tokens"
                ]
                for least in (count, count + 1)
            )
            assert exact == count + 1 < more


def test_a_call_streams_whole_however_the_steps_cut_it(tmp_path):
    call = [
        "<tool_call>",
        "edit",
        "<arg_key>path",
        "</arg_key>",
        "<arg_value>",
        "a.c",
        "</arg_value>",
        "</tool_call>",
    ]
    tools = [
        {
            "type": "function",
            "function": {"name": "edit", "parameters": {"properties": {"path": {"type": "string"}}}},
        }
    ]
    with reciter(tmp_path, [*LEAD, "</think>", *call], *GLM_PARSERS, *speculate("mtp", 3)) as server:
        for cue in CUES:
            body = {
                "messages": [{"role": "user", "content": cue}],
                "tools": tools,
                "temperature": 0,
                "stream": True,
            }
            chunks = chunks_of(server.post("/v1/chat/completions", body))
            pieces = [piece["function"] for chunk in chunks for piece in chunk["delta"].get("tool_calls", [])]
            assert "".join(piece["arguments"] for piece in pieces) == '{"path":"a.c"}'
            assert (pieces[0]["name"], chunks[-1]["finish_reason"]) == ("edit", "tool_calls")
        assert Counts.of(server).rates[0] == 1
