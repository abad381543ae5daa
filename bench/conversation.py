"""Times parsing, rendering and tokenizing a coding agent's conversation of 100K tokens and 40 tools.

    PYTHONPATH=tests python bench/conversation.py MODEL [flags of nibble serve]

It starts a server on one core and sends the conversation to /tokenize, so each figure also covers HTTP and
writing the ids. The tool results are Python's standard library. NIBBLE_BINARY names another binary.
"""

import itertools
import json
import os
import statistics
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

from support.server import Server

Json = dict[str, Any]

TOKENS, TOOLS, RESULT_CHARACTERS, RUNS = 100_000, 40, 1500, 21


def make_tool(index: int) -> Json:
    properties = {
        name: {"type": kind, "description": f"The {name} that tool {index} works with; it may be left out."}
        for name, kind in [
            ("path", "string"),
            ("offset", "integer"),
            ("limit", "integer"),
            ("all", "boolean"),
        ]
    }
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    description = f"Reads part of a file, as variant {index} does. Prefer it to the shell for this. " * 4
    return {
        "type": "function",
        "function": {"name": f"read_{index}", "description": description, "parameters": parameters},
    }


def make_step(index: int, result: str) -> list[Json]:
    arguments = json.dumps({"path": f"lib/module_{index}.py", "offset": index * 40, "limit": 40})
    call = {
        "id": f"call_{index}",
        "type": "function",
        "function": {"name": f"read_{index % TOOLS}", "arguments": arguments},
    }
    thought = f"Part {index} did not show the cause, so I should read the next one before editing."
    return [
        {"role": "assistant", "content": "Reading on.", "reasoning": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def post(server: Server, body: bytes) -> bytes:
    response = server.post("/tokenize", data=body)
    if not response.ok:
        sys.exit(response.text)
    return response.content


def processor_seconds(pid: int) -> float:
    """Of all threads. Other load on the machine disturbs it less than the clock."""
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def measure(server: Server) -> None:
    pid = server.process.pid
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = "".join(path.read_text(errors="replace") for path in sources)
    messages: list[Json] = [{"role": "user", "content": "Find out why the tests fail."}]
    for index in itertools.count():
        messages += make_step(index, code[index * RESULT_CHARACTERS : (index + 1) * RESULT_CHARACTERS])
        body = json.dumps({"messages": messages, "tools": [make_tool(i) for i in range(TOOLS)]}).encode()
        if index % 5 == 0 and (count := json.loads(post(server, body))["count"]) >= TOKENS:
            break
    processor, clock = [], []
    for _ in range(RUNS):
        used, start = processor_seconds(pid), time.perf_counter()
        post(server, body)
        clock.append(time.perf_counter() - start)
        processor.append(processor_seconds(pid) - used)
    print(f"{count} tokens, {len(messages)} messages, {TOOLS} tools, {len(body) / 1e3:.0f} kB")
    print(f"median of {RUNS}: {statistics.median(processor) * 1e3:.1f} ms of processor time, ", end="")
    print(f"{statistics.median(clock) * 1e3:.1f} ms on the clock")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    cores, online = os.sched_getaffinity(0), {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "")}
    os.sched_setaffinity(0, {min(cores)})  # the server inherits it
    with Server(
        *sys.argv[1:], "--disable-uvicorn-access-log", device=None, env=online, timeout=600
    ) as server:
        os.sched_setaffinity(0, cores)
        measure(server)


if __name__ == "__main__":
    main()
