"""What each route costs the server at a usual size and at ten times that, and what the log adds to a request.

    PYTHONPATH=tests python bench/routes.py [FLAGS FOR THE SERVER]

docs/performance.md sums up its tables. A figure is the processor time of all the server's threads but the
engine's, with a tiny generated model: the least of three runs, each on a new server.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from growth import HELLO, Load, post, prose
from support.actor import chain_checkpoint
from support.server import ROOT, Server
from support.wire import connect, post_bytes, read_until

FLAGS = ["--max-model-len", 32768, "--threads", 1, "--kv-cache-memory-bytes", "64M", "--max-num-seqs", 16]
FLAGS += ["--enable-tokenizer-info-endpoint", "--reasoning-parser", "glm45"]
RUNS, SHORT_REQUESTS = 3, 3000
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def turns(count: int) -> list[Any]:
    return [{"role": ("user", "assistant")[i % 2], "content": str(i)} for i in range(count)] + HELLO


def converse(path: str, messages: list[Any], tokens: int = 1, **fields: Any) -> Load:
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    fields |= dict(zip(names, (messages, tokens), strict=True))
    return post(path, ignore_eos=True, temperature=0, **fields)


def complete(**fields: Any) -> Load:
    return post("/v1/completions", **{"prompt": "a", "max_tokens": 1, "ignore_eos": True, **fields})


def repeat(method: str, path: str, count: int) -> Load:
    def send(server: Any) -> None:
        for _ in range(count):
            assert server.session.request(method, server.url + path).ok

    return send


def for_each_chat(name: str, size: int, make: Callable[[str, int], Load]) -> list[Any]:
    return [(path, name, size, lambda n, path=path: make(path, n)) for path in (CHAT, MESSAGES, RESPONSES)]


GROWING: list[tuple[str, str, int, Callable[[int], Load]]] = [
    (
        "/v1/completions",
        "prompt tokens, echoed",
        2000,
        lambda n: complete(prompt=prose(n), echo=True, logprobs=5),
    ),
    ("/v1/completions", "prompts", 200, lambda n: complete(prompt=["ab"] * n)),
    ("/v1/completions", "tokens with logprobs", 1000, lambda n: complete(max_tokens=n, logprobs=5)),
    ("/v1/completions", "streamed tokens", 1000, lambda n: complete(max_tokens=n, stream=True)),
    *for_each_chat("messages", 200, lambda path, n: converse(path, turns(n))),
    *for_each_chat("tokens", 1000, lambda path, n: converse(path, HELLO, n)),
    *for_each_chat("streamed tokens", 1000, lambda path, n: converse(path, HELLO, n, stream=True)),
    (f"{MESSAGES}/count_tokens", "messages", 2000, lambda n: converse(f"{MESSAGES}/count_tokens", turns(n))),
    ("/tokenize", "bytes", 100_000, lambda n: post("/tokenize", prompt=prose(n), return_token_strs=True)),
    ("/detokenize", "tokens", 50_000, lambda n: post("/detokenize", tokens=[97] * n)),
]
WITHOUT_INPUT = ["/", "/stats", "/metrics", "/v1/models", "/v1/models/m", "/tokenizer_info", "/health"]
WITHOUT_INPUT += ["/version", "/load", "/reset_prefix_cache"]
LOGS = [
    ["--disable-uvicorn-access-log"],
    [],
    ["--enable-log-requests", "--enable-log-outputs"],
    ["--enable-log-requests", "--enable-log-outputs", "--log-level", "DEBUG"],
]


def short_requests(count: int) -> Load:
    def send(server: Any) -> None:
        request = post_bytes({"prompt": "Hello", "max_tokens": 4, "ignore_eos": True})
        with connect(server) as client:
            for _ in range(count):
                client.sendall(request)
                read_until(client, b'"usage"')

    return send


def thread_nanoseconds(server: Any) -> dict[str, int]:
    time.sleep(0.02)  # a thread's time is booked when it sleeps
    threads = Path(f"/proc/{server.process.pid}/task").iterdir()
    return {thread.name: int((thread / "schedstat").read_text().split()[0]) for thread in threads}


def spent_on(server: Any, load: Load) -> dict[str, int]:
    before = thread_nanoseconds(server)
    load(server)
    return {thread: total - before.get(thread, 0) for thread, total in thread_nanoseconds(server).items()}


def milliseconds(model: Path, load: Load, *flags: str, history: int = 0) -> float:
    def run() -> int:
        with Server(model, *FLAGS, "--served-model-name", "m", *flags, *sys.argv[1:]) as server:
            prefill = spent_on(server, complete(prompt="w" * 4000))
            engine = max(prefill, key=lambda thread: prefill[thread])
            short_requests(history)(server)
            return sum(spent for thread, spent in spent_on(server, load).items() if thread != engine)

    return min(run() for _ in range(RUNS)) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        template = (ROOT / "tests" / "agents" / "template.jinja").read_text()
        model = chain_checkpoint({}).write(Path(folder), chat_template=template)
        print("| Route | Usual size | ms | At ten times |\n|---|---|---|---|")
        for path, name, size, make in GROWING:
            usual, large = (milliseconds(model, make(n)) for n in (size, 10 * size))
            print(f"| `{path}` | {size:,} {name} | {usual:.1f} | {large:.1f} |", flush=True)

        print("\n| Route | µs after 100 requests | After 1,000 |\n|---|---|---|")
        for path in WITHOUT_INPUT:
            load = repeat("POST" if "reset" in path else "GET", path, 100)
            early, late = (10 * milliseconds(model, load, history=n) for n in (100, 1000))
            print(f"| `{path}` | {early:.0f} | {late:.0f} |", flush=True)

        print("\n| Flags | µs for a short completion |\n|---|---|")
        for flags in LOGS:
            each = 1000 * milliseconds(model, short_requests(SHORT_REQUESTS), *flags) / SHORT_REQUESTS
            print(f"| {' '.join(flags) or 'None'} | {each:.0f} |", flush=True)


if __name__ == "__main__":
    main()
