"""The processor time of the first request with a new grammar, for schemas and tools of real sizes.

    PYTHONPATH=tests python bench/grammars.py TOKENIZER_FOLDER

Each figure comes from a new server, with a tiny generated model as wide as the tokenizer's vocabulary.
"""

import json
import random
import string
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support import families
from support.checkpoint import Checkpoint
from support.server import Server

Json = dict[str, Any]
RANDOM = random.Random(0)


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


def forced_call(count: int) -> Json:
    tools = [
        {"type": "function", "function": {"name": word(), "parameters": record(8)}} for _ in range(count)
    ]
    return {"tools": tools, "tool_choice": "required"}


def main() -> None:
    tokenizer = Path(sys.argv[1])
    parts = json.loads((tokenizer / "tokenizer.json").read_text())
    ids = [*parts["model"]["vocab"].values(), *(token["id"] for token in parts["added_tokens"])]
    flags = ["--tokenizer", tokenizer, "--chat-template", "{{ messages[0].content }}", "--threads", 1]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "glm47"]
    cases = {f"{count:,} properties": schema(count) for count in (100, 1000, 5000)}
    cases |= {f"{count} tools": forced_call(count) for count in (20, 128)}
    with tempfile.TemporaryDirectory() as folder:
        model = Checkpoint(families.llama(vocab_size=max(ids) + 1)).write(Path(folder))
        for name, fields in cases.items():
            with Server(model, *flags) as server:
                server.complete("a", guided_choice=["warm"], max_tokens=1)
                clock = (~server.process.pid << 3) | 2  # Linux's id for the processor time of a process
                start = time.clock_gettime(clock)
                server.chat([{"role": "user", "content": "Hello"}], max_tokens=1, **fields)
                print(f"{name}: {time.clock_gettime(clock) - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
