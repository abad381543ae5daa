"""Three agent libraries each run an agent that calls a tool and gives a typed result."""

import asyncio
import os
import socket

import pytest
from pydantic import BaseModel
from support.actor import write_actor
from support.server import GLM_PARSERS, Server

QUESTION = "What time is it in Cologne?"
# The model calls `clock` until it is shown the result. Then it reports, by a tool if there is one.
TEMPLATE = (
    "{% set names = (tools or []) | map(attribute='function.name') | list %}{{ names }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"
    "{% if messages[-1].role != 'tool' or '09:30' not in messages[-1].content %}[cue:call]"
    "{% elif 'Report' in names %}[cue:report]{% else %}[cue:json]{% endif %}<think>"
)
SCRIPTS = {
    "[cue:call]<think>": [
        "Ask the clock.</think>",
        "<tool_call>clock",
        "<arg_key>city</arg_key>",
        "<arg_value>Cologne</arg_value></tool_call>",
    ],
    "[cue:report]<think>": [
        "Report it.</think>",
        "<tool_call>Report",
        "<arg_key>hour</arg_key><arg_value>9</arg_value>",
        "<arg_key>minute</arg_key><arg_value>30</arg_value></tool_call>",
    ],
    "[cue:json]<think>": ["Say it.</think>", '{"hour": 9, ', '"minute": 30}'],
}


class Report(BaseModel):
    hour: int
    minute: int


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = write_actor(tmp_path_factory.mktemp("reporter"), SCRIPTS, TEMPLATE)
    flags = ["--served-model-name", "reporter", "--max-model-len", 8192]
    with Server(folder, *GLM_PARSERS, *flags, "--override-generation-config.temperature", 0) as server:
        yield server.url
    assert server.process.returncode == 0, server.log


@pytest.fixture(autouse=True)
def only_the_server(monkeypatch, url):
    """Tracing is off, there is no proxy, and no other host can be looked up."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(
            ("OPENAI_", "ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    hosts, look_up = set(), socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        hosts.add(host.decode() if isinstance(host, bytes) else host)
        return look_up("127.0.0.1", *rest, **options) if hosts == {"127.0.0.1"} else []

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert hosts <= {"127.0.0.1"}


@pytest.fixture
def clock():
    asked = []

    def clock(city: str) -> str:
        """Tell the time in a city."""
        asked.append(city)
        return "09:30"

    yield clock
    assert asked == ["Cologne"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents(url, clock, model, streamed):
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            tools = [agents.function_tool(clock)]
            agent = agents.Agent(
                "timer", model=getattr(agents, model)("reporter", client), tools=tools, output_type=Report
            )
            config = agents.RunConfig(tracing_disabled=True)
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == Report(hour=9, minute=30)


@pytest.mark.parametrize("output", ["tool", "native"])
@pytest.mark.parametrize("format", ["chat", "responses", "messages"])
def test_pydantic_ai(url, clock, format, output):
    from pydantic_ai import Agent, NativeOutput, ToolOutput
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if format == "messages":
        provider = AnthropicProvider(base_url=url, api_key="none")
        model = AnthropicModel("reporter", provider=provider, profile={"supports_json_schema_output": True})
    else:
        kind = OpenAIChatModel if format == "chat" else OpenAIResponsesModel
        model = kind("reporter", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    typed = ToolOutput(Report, name="Report") if output == "tool" else NativeOutput(Report)
    agent = Agent(model, tools=[clock], output_type=typed, retries=0, model_settings={"max_tokens": 200})
    assert asyncio.run(agent.run(QUESTION)).output == Report(hour=9, minute=30)


@pytest.mark.parametrize("strategy", ["ToolStrategy", "ProviderStrategy"])
@pytest.mark.parametrize("responses", [False, True])
def test_langchain(url, clock, responses, strategy):
    from langchain.agents import create_agent, structured_output
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="reporter", base_url=f"{url}/v1", api_key="none", use_responses_api=responses, max_retries=0
    )
    agent = create_agent(model, [clock], response_format=getattr(structured_output, strategy)(Report))
    state = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]}, {"recursion_limit": 6})
    assert state["structured_response"] == Report(hour=9, minute=30)
