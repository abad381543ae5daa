"""How the server's work grows with a request: at a usual size, at ten times that, and past the limits.

    PYTHONPATH=tests python bench/growth.py [FLAGS FOR THE SERVER]

docs/performance.md sums up its tables. Each figure comes from a new server with a tiny generated model and a
cap on its memory. Time is the processor time of all its threads; memory is the rise of its resident peak.
"""

import contextlib
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from support.actor import chain_checkpoint
from support.server import ROOT, Server
from support.wire import connect, post_bytes, read_until

MIB = 1 << 20
MEMORY_CAP = 3 << 30
FLAGS = ["--max-model-len", 4096, "--threads", 1, "--kv-cache-memory-bytes", "16M", "--max-num-seqs", 16]
FLAGS += ["--enable-auto-tool-choice", "--tool-call-parser", "glm47", "--trust-request-chat-template"]
HELLO = [{"role": "user", "content": "Hello"}]

Load = Callable[[Any], object]


def prose(size: int) -> str:
    return "".join(random.Random(0).choices("the inner gong ", k=size))


def post(path: str, status: int = 200, data: bytes = b"", **body: Any) -> Load:
    data = data or json.dumps(body).encode()

    def send(server: Any) -> None:
        reply = server.post(path, data=data)
        assert reply.status_code == status, reply.text[:300]

    return send


def schema(count: int) -> dict[str, Any]:
    properties = {f"field_{i}": {"type": "string" if i % 2 else "integer"} for i in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(count: int) -> list[Any]:
    functions = [{"name": f"f{i}", "description": prose(500), "parameters": schema(5)} for i in range(count)]
    return [{"type": "function", "function": function} for function in functions]


def agent_turns(count: int) -> Iterator[Any]:
    yield from HELLO
    for i in range(count):
        yield {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": f"c{i}", "name": "f", "input": {}}],
        }
        yield {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": f"c{i}", "content": "ok " * 99}],
        }


def nested(depth: int) -> Any:
    return json.loads('{"a": ' * depth + "1" + "}" * depth)


def connections(count: int) -> Load:
    def send(server: Any) -> None:
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                client = stack.enter_context(connect(server))
                client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
                read_until(client, b"\r\n\r\n")

    return send


def endless_line(server: Any) -> None:
    with connect(server) as client:
        client.sendall(b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + bytes(60 * MIB))
        read_until(client, b" 400 ")


def complete(status: int = 200, **fields: Any) -> Load:
    return post("/v1/completions", status, **{"prompt": "a", "max_tokens": 1, **fields})


def chat(status: int = 200, **fields: Any) -> Load:
    fields = {"messages": HELLO, "max_tokens": 1, "truncate_prompt_tokens": 1, **fields}
    return post("/v1/chat/completions", status, **fields)


GROWING: list[tuple[str, int, Callable[[int], Load]]] = [
    ("bytes of prompt", 400_000, lambda n: complete(prompt=prose(n), truncate_prompt_tokens=1)),
    ("bytes in one word", 400_000, lambda n: complete(prompt="the" * (n // 3), truncate_prompt_tokens=1)),
    ("calls with results", 500, lambda n: post("/v1/messages/count_tokens", messages=list(agent_turns(n)))),
    ("tools", 100, lambda n: chat(tools=tools(n))),
    ("tools, with a call required", 20, lambda n: chat(tools=tools(n), tool_choice="required")),
    ("properties in a schema", 50, lambda n: complete(guided_json=schema(n))),
    ("choices", 200, lambda n: complete(guided_choice=[f"choice {i * 7919}" for i in range(n)])),
    ("levels of nesting", 50, lambda n: chat(chat_template_kwargs={"a": [nested(n)] * 200})),
    ("bytes of stop strings", 1600, lambda n: complete(stop=[prose(n // 16)] * 16, n=128, max_tokens=8)),
    ("queued sequences", 200, lambda n: complete(prompt=["ab"] * n)),
    ("connections", 1000, connections),
]
ENDLESS_LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
TWO_CASES = {"anyOf": [{"title": "a"}, {"title": "b"}]}
REFUSED: list[tuple[str, Load]] = [
    ("A body of 60 MiB", post("/tokenize", 413, bytes(60 * MIB))),
    ("A body of 200 MiB", post("/tokenize", 413, bytes(200 * MIB))),
    ("10 million JSON values", post("/tokenize", 413, b"[" + b"{}," * 10_000_000)),
    ("A million levels of nesting", post("/tokenize", 400, b"[" * 1_000_000)),
    ("A line of 60 MiB before a chunk", endless_line),
    ("A prompt of 30 MiB", complete(400, prompt="a" * 30 * MIB)),
    ("A million stop strings", complete(400, stop=["stop"] * 1_000_000)),
    ("A schema of 100,000 properties", complete(400, guided_json=schema(100_000))),
    ("A schema that needs too much memory", complete(400, guided_json={"allOf": [TWO_CASES] * 40})),
    ("A template that loops without end", chat(400, chat_template=ENDLESS_LOOP.replace("BODY", ""))),
    ("A template that writes without end", chat(400, chat_template=ENDLESS_LOOP.replace("BODY", "a" * 999))),
]


def measure(model: Path, load: Load) -> tuple[float, float]:
    """Milliseconds and MiB."""
    with Server(model, *FLAGS, *sys.argv[1:]) as server:
        pid = server.process.pid
        resource.prlimit(pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        complete(guided_choice=["warm"])(server)
        clock = (~pid << 3) | 2  # Linux's id for the processor time of a process
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        start, before = time.clock_gettime(clock), server.memory_bytes("VmHWM")
        load(server)
        return 1000 * (time.clock_gettime(clock) - start), (server.memory_bytes("VmHWM") - before) / MIB


def long_stream(reads: bool) -> Load:
    def send(server: Any) -> None:
        body = {
            "prompt": "a",
            "n": 128,
            "max_tokens": 1000,
            "ignore_eos": True,
            "logprobs": 5,
            "stream": True,
        }
        with connect(server) as client:
            client.sendall(post_bytes(body, "1.0"))
            read_until(client, b"data: ")
            while client.recv(MIB) if reads else server.get("/load").json()["server_load"]:
                time.sleep(0 if reads else 0.2)

    return send


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        template = (ROOT / "tests" / "agents" / "template.jinja").read_text()
        model = chain_checkpoint({}).write(Path(folder), chat_template=template)
        print("| Usual size | ms | At ten times | MiB | At ten times |\n|---|---|---|---|---|")
        for name, size, make in GROWING:
            (ms, mib), (more_ms, more_mib) = (measure(model, make(n)) for n in (size, 10 * size))
            print(f"| {size:,} {name} | {ms:.0f} | {more_ms:,.0f} | {mib:.1f} | {more_mib:.1f} |", flush=True)
        streams = [
            ("128,000 tokens streamed", long_stream(True)),
            ("The same, never read", long_stream(False)),
        ]
        for title, loads in ("Refused", REFUSED), ("Stream", streams):
            print(f"\n| {title} | ms | MiB |\n|---|---|---|")
            for name, load in loads:
                print("| {} | {:,.0f} | {:.0f} |".format(name, *measure(model, load)), flush=True)


if __name__ == "__main__":
    main()
