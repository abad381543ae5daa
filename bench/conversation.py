"""Times the host's part of an agent's turn: all that a long, cached conversation costs beside the model.

    PYTHONPATH=tests python bench/conversation.py TOKENIZER [--tokens N...] [--routes NAME...] [SERVE'S FLAGS]

TOKENIZER is a folder with a tokenizer and a chat template. docs/performance.md gives the method.
NIBBLE_BINARY names another binary.
"""

import argparse
import itertools
import json
import statistics
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import families
from support.server import Server

Json = dict[str, Any]

TOOLS, RESULT_CHARACTERS = 40, 1500
TASK = {"role": "user", "content": "Find out why the tests fail."}
THOUGHT = "That part did not show the cause, so I should read the next one before editing."
CODE = "".join(
    path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
)
# Its one layer sees 16 tokens, so the model's time does not grow with the context.
MODEL = families.cohere2(
    vocab_size=262144,
    hidden_size=32,
    intermediate_size=32,
    head_dim=32,
    num_attention_heads=1,
    num_hidden_layers=1,
    max_position_embeddings=1 << 19,
)


def make_tool(index: int, schema_key: str = "parameters") -> Json:
    kinds = {"path": "string", "offset": "integer", "limit": "integer", "all": "boolean"}
    properties = {
        name: {"type": kind, "description": f"The {name} that tool {index} works with; it may be left out."}
        for name, kind in kinds.items()
    }
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    description = f"Reads part of a file, as variant {index} does. Prefer it to the shell for this. " * 4
    return {"name": f"read_{index}", "description": description, schema_key: schema}


def make_call(step: int) -> tuple[str, str, Json]:
    """Its id, the tool's name and the arguments."""
    return f"call_{step}", f"read_{step % TOOLS}", {"path": f"lib/module_{step}.py", "offset": step * 40}


def chat_body(results: list[str], tools: int) -> Json:
    messages: list[Json] = [TASK]
    for step, result in enumerate(results):
        call_id, name, arguments = make_call(step)
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": call_id, "type": "function", "function": function}]
        messages.append(
            {"role": "assistant", "content": "Reading on.", "reasoning": THOUGHT, "tool_calls": calls}
        )
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    listed = [{"type": "function", "function": make_tool(index)} for index in range(tools)]
    return {"messages": messages, "tools": listed, "max_tokens": 1}


def messages_body(results: list[str], tools: int) -> Json:
    messages: list[Json] = [TASK]
    for step, result in enumerate(results):
        call_id, name, arguments = make_call(step)
        blocks = [
            {"type": "thinking", "thinking": THOUGHT},
            {"type": "text", "text": "Reading on."},
            {"type": "tool_use", "id": call_id, "name": name, "input": arguments},
        ]
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [answer]}]
    listed = [make_tool(index, "input_schema") for index in range(tools)]
    return {"messages": messages, "tools": listed, "max_tokens": 1}


def responses_body(results: list[str], tools: int) -> Json:
    items: list[Json] = [TASK]
    for step, result in enumerate(results):
        call_id, name, arguments = make_call(step)
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
            {"role": "assistant", "content": "Reading on."},
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    listed = [{"type": "function", **make_tool(index)} for index in range(tools)]
    return {"input": items, "tools": listed, "max_output_tokens": 1}


ROUTES: dict[str, Callable[[list[str], int], Json]] = {
    "chat/completions": chat_body,
    "messages": messages_body,
    "responses": responses_body,
    "completions": chat_body,  # Sent as its token ids.
}


def make_results(count: int) -> list[str]:
    return [CODE[step * RESULT_CHARACTERS : (step + 1) * RESULT_CHARACTERS] for step in range(count)]


def count_steps(server: Server, tokens: int) -> int:
    return next(
        steps
        for steps in itertools.count(2, 2)
        if server.call("/tokenize", **chat_body(make_results(steps), TOOLS))["count"] >= tokens
    )


def time_turn(server: Server, route: str, steps: int, tools: int, runs: int) -> float:
    """The median over conversations that differ in their last result. The first one fills the caches."""
    times = []
    for run in range(runs + 1):
        body = ROUTES[route]([*make_results(steps), f"Run {run}: {CODE[-700:]}"], tools)
        if route == "completions":
            body = {"prompt": server.call("/tokenize", **body)["tokens"], "max_tokens": 1}
        before = server.processor_seconds()
        response = server.post(f"/v1/{route}", body | {"temperature": 0})
        times.append(server.processor_seconds() - before)
        if not response.ok:
            sys.exit(response.text)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("tokenizer")
    parser.add_argument("--tokens", nargs="+", type=int, default=[30_000, 100_000, 200_000])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--runs", type=int, default=21)
    arguments, flags = parser.parse_known_args()
    flags = [
        "--load-format=dummy",
        "--threads=1",
        "--spec-method=none",
        "--tokenizer",
        arguments.tokenizer,
        *flags,
    ]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(MODEL))
        with Server(folder, "--disable-uvicorn-access-log", *flags) as server:
            print(f"| Milliseconds | {' | '.join(f'{tokens:,} tokens' for tokens in arguments.tokens)} |")
            print("|---" * (len(arguments.tokens) + 1) + "|")
            lengths = [count_steps(server, tokens) for tokens in arguments.tokens]
            for route in arguments.routes:
                short = time_turn(server, route, 0, 1, arguments.runs)
                times = [time_turn(server, route, steps, TOOLS, arguments.runs) for steps in lengths]
                print(f"| `/v1/{route}` | {' | '.join(f'{1e3 * (time - short):.1f}' for time in times)} |")


if __name__ == "__main__":
    main()
