import json

import pytest
from support.actor import chain_checkpoint
from support.server import Server
from support.tokenizer import TURN_END, TURN_START
from support.wire import ONE_SLOT, SITE


@pytest.fixture(scope="session")
def reciter_model(tmp_path_factory):
    """A model that follows a newline with "Why ñ€ok!", a byte at a time, and its end token.

    After the end token it starts again with a newline, and it follows "<" with a special token and then "!".
    """
    cycle = [*"\nWhy ñ€ok!".encode(), TURN_END, ord("\n")]
    successors = dict(zip(cycle, cycle[1:], strict=False)) | {ord("<"): TURN_START, TURN_START: ord("!")}
    return chain_checkpoint(successors, strength=0.25).write(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="session")
def reciter(reciter_model):
    with Server(reciter_model, "--served-model-name", "reciter", "alias", "--max-model-len", 512) as server:
        yield server
    assert server.process.returncode == 0, server.log


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """Random weights, for what needs real distributions."""
    with Server(tiny_model) as server:
        yield server
    assert server.process.returncode == 0, server.log


@pytest.fixture(scope="module")
def guarded(tiny_model):
    """With keys, a path prefix and one allowed site."""
    flags = ["--api-key", "sesame", "second", "--root-path", "/llm/", "--enable-tokenizer-info-endpoint"]
    flags += ["--allowed-origins", f'["{SITE}"]', "--allowed-methods", "GET", "POST"]
    flags += ["--allowed-headers", '["Authorization"]', "--allow-credentials"]
    with Server(tiny_model, *flags, env={"VLLM_API_KEY": "overruled"}) as server:
        yield server
    assert server.process.returncode == 0 and "sesame" not in server.log


@pytest.fixture(scope="session")
def stream():
    """Gives the chunks of a streamed reply, having checked its framing."""

    def chunks(server, path, **body):
        response = server.post(path, {**body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["Content-Type"].startswith("text/event-stream")
        *events, done, rest = response.content.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        events = [event for event in events if not event.startswith(":")]
        assert all(event.startswith("data: ") and "\n" not in event for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    return chunks


@pytest.fixture
def one_slot(reciter_model):
    with Server(reciter_model, *ONE_SLOT) as server:
        yield server
    assert server.process.returncode == 0, server.log
