import json
from pathlib import Path

import pytest
from support.actor import write_actor
from support.server import GLM_PARSERS, Server

SCRIPTS = {
    "[cue:calls]<think>": [
        "Two things ",
        "to do.</think>",
        "Let me look.",
        "<tool_call>scan<arg_key>dir",
        "</arg_key><arg_value>20",
        "24</arg_value><arg_key>depth</arg_key>",
        "<arg_value>3</arg_value>",
        "</tool_call><tool_call>clo",
        "ck</tool_call>",
    ],
    "[cue:answer]<think>": ["Now I ", "know.</think>", "It is 09:30 ", "in Köln."],
    "[cue:terse]</think>": ["No thoughts."],
    "[cue:slips]<think>": [
        "one\ntw",
        "o red</think>\n",
        "\ndark re",
        "d sky<tool_call>scandir</arg_key><arg_value>True</arg_",
        "value><arg_key>hidden</arg_key><arg_value>Fal",
        "se</tool_call>",
    ],
    "[cue:half]<think>": [
        '<tool_call>clock<arg_key>a</arg_key><arg_value>["\\ud83d"]</arg_value></tool_call>'
    ],
    "[cue:patch]<think>": [
        "Edit it.</think><tool_call>apply_patch<arg_key>input</arg_key>",
        '<arg_value>*** Begin\n+\t"é"\n',
        "*** End</arg_value></tool_call>",
        "<tool_call>files__list</tool_call>",
    ],
}


@pytest.fixture(scope="session")
def actor_model(tmp_path_factory):
    """With tools it thinks, speaks and calls `scan` and `clock`. Given results, or no tools, it answers."""
    template = (Path(__file__).parent / "template.jinja").read_text()
    return write_actor(tmp_path_factory.mktemp("actor"), SCRIPTS, template)


@pytest.fixture(scope="session")
def actor(actor_model):
    flags = ["--served-model-name", "actor", "--max-model-len", 4096, "--api-key", "sesame"]
    with Server(actor_model, *GLM_PARSERS, *flags) as server:
        server.session.headers["X-Api-Key"] = "sesame"
        yield server
    assert server.process.returncode == 0, server.log


@pytest.fixture(scope="session")
def trained(shared):
    """A small GLM with the published template, and the chats that it has learned."""
    folder = shared / "models" / "glm4-moe-lite-w4g32"
    with Server(folder, *GLM_PARSERS) as server:
        yield server, json.loads((folder / "expected.json").read_text())["chats"]


@pytest.fixture(scope="session")
def functions():
    scan = {"type": "object", "properties": {"dir": {"type": "string"}, "depth": {"type": "integer"}}}
    scan["properties"]["hidden"] = {"type": "boolean"}
    return [
        {"name": "scan", "description": "List files.", "parameters": scan},
        {
            "name": "clock",
            "description": "Tell the time.",
            "parameters": {"type": "object", "properties": {}},
        },
    ]


@pytest.fixture(scope="session")
def events():
    """Gives the events of a stream that names each one's type, having checked its framing."""

    def read(server, path, **body):
        response = server.post(path, {**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["Content-Type"].startswith("text/event-stream")
        *frames, rest = response.content.decode().split("\n\n")
        assert rest == ""
        parsed = [json.loads(frame.split("\ndata: ")[1]) for frame in frames]
        assert [frame.split("\n")[0] for frame in frames] == [f"event: {e['type']}" for e in parsed]
        return parsed

    return read
