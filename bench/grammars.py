"""What grammars cost their own request, other streams, and the server's memory.

    PYTHONPATH=tests python bench/grammars.py TOKENIZER_FOLDER [tools] [neighbours] [memory]

The model is tiny and generated, and as wide as the tokenizer's vocabulary. Every round has a grammar that the
server has not seen. Times are medians of the rounds.
"""

import json
import random
import socket
import statistics
import string
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from support import families
from support.checkpoint import Checkpoint
from support.server import Server

Json = dict[str, Any]
RANDOM = random.Random(0)
ROUNDS = 7
HELLO = [{"role": "user", "content": "Hello"}]


def word() -> str:
    return "".join(RANDOM.choices(string.ascii_lowercase, k=RANDOM.randint(4, 16)))


def value() -> Json:
    kinds: list[Json] = [{"type": kind} for kind in ["string"] * 4 + ["integer", "boolean", "number"]]
    kinds += [
        {"enum": [word() for _ in range(5)]},
        {"type": "array", "items": {"type": "string"}},
        {"type": "string", "maxLength": RANDOM.choice([20, 50, 100, 255, 1000])},
        {"type": "string", "format": RANDOM.choice(["date-time", "email", "uri", "uuid"])},
        {"type": "integer", "minimum": 0, "maximum": RANDOM.randint(5, 9999)},
    ]
    return RANDOM.choice(kinds)


def record(count: int, member: Callable[[], Json] = value) -> Json:
    properties = {word(): member() for _ in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)[: count // 2]}


def schema(count: int) -> Json:
    return {"guided_json": record(count // 20, lambda: record(20))}


def described() -> Json:
    return value() | {"description": " ".join(word() for _ in range(10))}


def tool_fields(count: int, strict: bool, choice: str) -> Json:
    """Each tool is about 1.5 kB of JSON, with eight arguments."""
    functions = [
        {"name": f"{word()}_{word()}", "parameters": record(8, described), "strict": strict}
        for _ in range(count)
    ]
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": choice,
    }


def token_times(server: Server, fields: Json, stop: threading.Event | None = None) -> list[float]:
    """When each chunk came, from when the request was sent."""
    body = json.dumps({"messages": HELLO, "stream": True, "return_token_ids": True, "seed": 1, **fields})
    start = time.perf_counter()
    times = []
    with server.post("/v1/chat/completions", data=body, stream=True) as response:
        response.raise_for_status()
        for line in response.iter_lines(chunk_size=None):
            if b'"token_ids":[' in line:
                times.append(time.perf_counter() - start)
            if stop and stop.is_set():
                break
    return times


def longest_gap(times: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times))


def milliseconds(measure: Callable[[], float]) -> float:
    return 1000 * statistics.median(measure() for _ in range(ROUNDS))


def measure_tools(server: Server) -> None:
    def first_token(make: Callable[[], Json]) -> float:
        return milliseconds(lambda: token_times(server, {"max_tokens": 1, **make()})[0])

    def first_call(count: int, strict: bool) -> float:
        """A tool compiles between two tokens of its call."""
        fields = tool_fields(count, strict, "auto" if strict else "required")
        return longest_gap(token_times(server, {"max_tokens": 30, "logit_bias": {opening: 100}, **fields}))

    (opening,) = server.call("/tokenize", prompt="<tool_call>", add_special_tokens=False)["tokens"]
    free_gap = milliseconds(lambda: longest_gap(token_times(server, {"max_tokens": 30, "ignore_eos": True})))
    print(f"without a grammar: first token {first_token(dict):.0f} ms, longest gap {free_gap:.0f} ms")
    for count in (120, 400):
        free = first_token(partial(tool_fields, count, False, "auto"))
        print(f"{count} tools without a grammar: first token {free:.0f} ms")
        for strict in (True, False):
            choice = "auto" if strict else "required"
            first = first_token(partial(tool_fields, count, strict, choice))
            gap = milliseconds(partial(first_call, count, strict))
            added = f"first token {first - free:+.0f} ms, first call {gap - free_gap:+.0f} ms"
            print(f"{count} tools, {'strict' if strict else choice}: {added}")
    for count in (100, 1000, 5000):
        print(f"{count:,} properties: first token {first_token(partial(schema, count)):.0f} ms")


def fresh(pattern: str) -> Json:
    return {"guided_regex": f"{pattern}(?:{word()}){{0}}"}


def endless_schema() -> Json:
    return {"guided_json": {"title": word(), "oneOf": [{"const": number} for number in range(50_000)]}}


NEIGHBOURS: dict[str, Callable[[], Json]] = {
    "no grammar": lambda: {"ignore_eos": True},
    "100 properties": lambda: schema(100),
    "1,000 properties": lambda: schema(1000),
    "5,000 properties": lambda: schema(5000),
    **{f"{n} required tools": partial(tool_fields, n, False, "required") for n in (20, 128, 400)},
    **{
        pattern: partial(fresh, pattern)
        for pattern in [r"Answer: (\S+ ?){1,50}\.", ".{1,300}", r"(\w+\s?)*", r"Answer: (\S+ ?){50}\."]
    },
    "8 replies with slow masks": lambda: fresh(r"Answer: (\S+ ?){50}\.") | {"n": 8},
    "8 replies without a grammar": lambda: {"ignore_eos": True, "n": 8},
    "an ambiguous grammar": lambda: {
        "guided_grammar": f'root ::= root root | "(" root ")" | [^()] # {word()}'
    },
}


def abandon_four(server: Server, data: bytes) -> None:
    """Four equal grammars that would compile for long, and then another request."""
    for _ in range(4):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
            connection.sendall(head % len(data) + data)
            time.sleep(0.1)


def measure_neighbours(server: Server) -> None:
    def gap_beside(work: Callable[[], object]) -> float:
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(token_times, server, {"ignore_eos": True, "max_tokens": 2000}, stop)
            time.sleep(0.05)
            work()
            stop.set()
            return longest_gap(stream.result())

    def abandon() -> float:
        data = json.dumps({"prompt": "a", **endless_schema()}).encode()
        return gap_beside(lambda: abandon_four(server, data))

    def run(make: Callable[[], Json]) -> float:
        body = json.dumps({"messages": HELLO, "max_tokens": 30, **make()})
        return gap_beside(lambda: server.post("/v1/chat/completions", data=body).raise_for_status())

    for name, make in NEIGHBOURS.items():
        print(f"beside {name}: longest gap {milliseconds(partial(run, make)):.0f} ms")
    print(f"beside four abandoned grammars: longest gap {milliseconds(abandon):.0f} ms")
    known = {"max_tokens": 1, "response_format": {"type": "json_object"}}
    print(f"right after them: first token {1000 * token_times(server, known)[0]:.0f} ms")


def measure_memory(server: Server) -> None:
    def ask(_: int) -> None:
        names = [f"src/{word()}/{word()}.c" for _ in range(40)]
        server.complete(
            "a", max_tokens=1, guided_json={"properties": {"file": {"enum": names}}, "type": "object"}
        )

    with ThreadPoolExecutor(4) as pool:
        for done in range(0, 36_001, 12_000):
            list(pool.map(ask, range(12_000 if done else 1)))
            print(f"after {done:,} schemas: {server.memory_bytes() >> 20} MiB")


def main() -> None:
    tokenizer = Path(sys.argv[1])
    parts = json.loads((tokenizer / "tokenizer.json").read_text())
    ids = [*parts["model"]["vocab"].values(), *(token["id"] for token in parts["added_tokens"])]
    del parts
    flags = ["--tokenizer", tokenizer, "--chat-template", "{{ 'tools ' if tools }}{{ messages[0].content }}"]
    flags += ["--threads", 1, "--enable-auto-tool-choice", "--tool-call-parser", "glm47"]
    measures = {"tools": measure_tools, "neighbours": measure_neighbours, "memory": measure_memory}
    with tempfile.TemporaryDirectory() as folder:
        model = Checkpoint(families.llama(vocab_size=max(ids) + 1)).write(Path(folder))
        for name in sys.argv[2:] or measures:
            with Server(model, *flags, "--spec-method", "none") as server:
                measures[name](server)


if __name__ == "__main__":
    main()
