"""The makers' own clients run a whole tool loop in each format, replaying what they were given."""

import json

import anthropic
import openai
import pytest

CALLS = [("scan", {"dir": "2024", "depth": 3}), ("clock", {})]
RESULTS = {"scan": "a.c", "clock": "09:30"}
ANSWER = "It is 09:30 in Köln."

pytestmark = pytest.mark.parametrize("streamed", [False, True])


def connect(sdk, client, url, key):
    """Strict, the client checks every reply and event against its own types."""
    http = sdk.DefaultHttpxClient(trust_env=False)
    return client(
        base_url=url, api_key=key, max_retries=0, http_client=http, _strict_response_validation=True
    )


def openai_client(server, key="sesame"):
    return connect(openai, openai.OpenAI, f"{server.url}/v1", key)


def anthropic_client(server, key="sesame"):
    return connect(anthropic, anthropic.Anthropic, server.url, key)


def test_chat_completions(actor, functions, streamed):
    completions = openai_client(actor).chat.completions
    history = [{"role": "user", "content": "What is here?"}]

    def turn():
        fields = {"model": "actor", "messages": history}
        fields["tools"] = [{"type": "function", "function": function} for function in functions]
        if not streamed:
            return completions.create(**fields)
        with completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    first = turn().choices[0]
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Let me look.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
    history.append(first.message)
    history += [{"role": "tool", "tool_call_id": c.id, "content": RESULTS[c.function.name]} for c in calls]
    second = turn()
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", ANSWER)
    assert second.usage.prompt_tokens_details.cached_tokens > 0


def test_responses(actor, functions, streamed):
    responses = openai_client(actor).responses
    history = [{"role": "user", "content": "What is here?"}]

    def turn():
        fields = {"model": "actor", "input": history}
        fields["tools"] = [{"type": "function", "strict": False, **function} for function in functions]
        if not streamed:
            return responses.create(**fields)
        with responses.stream(**fields) as stream:
            return stream.get_final_response()

    first = turn()
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Two things to do.", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    history += first.output
    history += [
        {"type": "function_call_output", "call_id": c.call_id, "output": RESULTS[c.name]} for c in calls
    ]
    second = turn()
    assert (second.status, second.output_text) == ("completed", ANSWER)
    assert second.usage.input_tokens_details.cached_tokens > 0
    assert second.usage.output_tokens_details.reasoning_tokens == 2


def test_messages(actor, functions, streamed):
    messages = anthropic_client(actor).messages
    history = [{"role": "user", "content": "What is here?"}]
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
    fields = {"model": "actor", "messages": history, "tools": tools}

    def turn():
        if not streamed:
            return messages.create(**fields, max_tokens=100)
        with messages.stream(**fields, max_tokens=100) as stream:
            return stream.get_final_message()

    first = turn()
    thought, text, *calls = first.content
    assert (first.stop_reason, thought.thinking, text.text) == (
        "tool_use",
        "Two things to do.",
        "Let me look.",
    )
    assert thought.signature and [(call.name, call.input) for call in calls] == CALLS
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": RESULTS[call.name]} for call in calls
    ]
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = turn()
    usage = second.usage
    assert (second.stop_reason, second.content[-1].text, usage.output_tokens) == ("end_turn", ANSWER, 5)
    assert usage.cache_read_input_tokens > 0
    counted = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert messages.count_tokens(**fields).input_tokens == counted


def test_errors_become_the_clients_exceptions(actor, streamed):
    fields = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9, "stream": streamed}
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic_client(actor, "wrong").messages.create(model="actor", **fields)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        anthropic_client(actor).messages.create(model="other", **fields)
    with pytest.raises(openai.AuthenticationError):
        openai_client(actor, "wrong").chat.completions.create(model="actor", **fields)
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        openai_client(actor).responses.create(
            model="actor", input="hi", previous_response_id="r", stream=streamed
        )
