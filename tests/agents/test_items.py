"""Every kind of input item in OpenAI's and Anthropic's packages is shown to the model, or refused by name."""

import typing

import pytest
from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam
from support.prompts import prompt_or_refusal

PATH = "/v1/responses"
ASK = {"role": "user", "content": "go"}
WORDS = "sample-words"
TEXT = [{"type": "input_text", "text": WORDS}]
# A value for each field that can bring the model something.
SAMPLES = {
    "role": "user",
    "name": "f",
    "call_id": "c",
    "content": TEXT,
    "tools": [{"type": "function", "name": WORDS}],
    **dict.fromkeys(
        ["output", "result", "code", "input", "current_time", "reason", "encrypted_content"], WORDS
    ),
    **{key: [{"text": WORDS}] for key in ("results", "outputs")},
    **{key: {"command": WORDS} for key in ("action", "operation", "arguments")},
}
# These hold an image, which the model is told of or has itself asked for.
IMAGES = {"computer_call_output", "image_generation_call"}


def item_samples():
    for kind in typing.get_args(BetaResponseInputItemParam):
        hints = typing.get_type_hints(kind)
        name = hints["type"]
        while not isinstance(name, str):
            name = typing.get_args(name)[0]
        item = {key: value for key, value in SAMPLES.items() if key in hints} | {"type": name}
        if WORDS in str(item) and name not in IMAGES:
            yield item


def test_no_item_is_skipped_in_silence(actor):
    outcomes = {item["type"]: prompt_or_refusal(actor, PATH, input=[ASK, item]) for item in item_samples()}
    refused = {kind for kind, text in outcomes.items() if text.startswith("input[1].")}
    assert refused == {
        "compaction",
        "configuration_update",
        "mcp_list_tools",
        "mcp_approval_request",
        "mcp_approval_response",
    }
    assert len(outcomes) > 30
    assert [kind for kind, text in outcomes.items() if WORDS not in text and kind not in refused] == []


def test_additional_tools_are_as_those_at_the_top(actor, functions):
    scan, clock = ({"type": "function", **function} for function in functions)
    space = {"type": "namespace", "name": "files", "tools": [clock]}
    wanted = prompt_or_refusal(actor, PATH, input=[ASK], tools=[scan, space])
    for top, added in ([], [scan, space]), ([scan], [space]):
        items = [{"type": "additional_tools", "role": "developer", "tools": added}, ASK]
        assert prompt_or_refusal(actor, PATH, input=items, tools=top) == wanted
        output = actor.call(PATH, input=items, tools=top)["output"]
        assert output[2]["arguments"] == '{"dir":"2024","depth":3}'


def test_a_namespace_is_described_once(actor, functions):
    scan, clock = ({"type": "function", **function} for function in functions)

    def with_tools(members, **more):
        return prompt_or_refusal(
            actor, PATH, input=[ASK], tools=[{"type": "namespace", "name": "n", "tools": members, **more}]
        )

    own = {"description": "Lists."}
    described = with_tools([scan | own, clock], description="Of the disk.")
    assert described == with_tools([scan | {"description": "Of the disk.\n\nLists."}, clock])
    assert described != with_tools([scan | own, clock])


def test_an_update_of_the_configuration_takes_effect(actor):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    (item,) = actor.call(PATH, input=[ASK, update], reasoning={"effort": "high"})["output"]
    assert item["content"][0]["text"] == "No thoughts."


def test_a_tool_that_the_client_would_run_is_not_left_out(actor):
    refusal = prompt_or_refusal(actor, PATH, input="go", tools=[{"type": "local_shell"}])
    assert refusal.startswith("tools[0].type")


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "title": "t", "source": "s", "content": [{"type": "text", "text": WORDS}]},
        {"type": "document", "source": {"type": "content", "content": WORDS}},
        {"type": "document", "context": WORDS, "source": {"type": "url", "url": "a.pdf"}},
        {"type": "compaction", "content": WORDS},
    ],
)
def test_blocks_that_hold_text(actor, block):
    assert WORDS in prompt_or_refusal(
        actor, "/v1/messages", messages=[{"role": "user", "content": [block]}], max_tokens=1
    )
