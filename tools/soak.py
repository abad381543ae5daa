"""Loads a server with mixed requests, and fails on a wrong reply, a lost page or growing memory.

    PYTHONPATH=tests python tools/soak.py build/nibble build/soak --device cpu --requests 20000

A model folder that does not exist gets a generated GLM with an MTP layer. Any other needs a tokenizer and a
chat template. Flags that this script does not know go to both servers. Needs numpy.

The right replies come from a first server, which takes one request at a time, with no drafts and no prefix
cache. The second has both, short steps, and few pages on the device, in host memory and on disk.
Under --batch-invariant they must agree in every bit. With --defaults, the second has default flags instead.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support import families
from support.drafting import AUTO, NO_DRAFTS, predictable, speculate
from support.formats import CompressedTensors

ROUNDS, DISTINCT_REQUESTS = 10, 300
MAX_LEN, CACHE_TOKENS = 448, 1024
HOST_TOKENS, DISK_TOKENS = 768, 3072
PATIENCE_SECONDS = 600

# These differ between runs, or with the state of the cache.
UNSTEADY_KEYS = re.compile("(item_)?id|.*created.*|.*_at|sequence_number|.*_tokens_details|.*input_tokens")
SIGNS_OF_LIFE = ("ping", "response.in_progress")

BAD_BODIES = [
    ("/v1/completions", b'{"prompt": "a", "top_p": 2}', 400),
    ("/v1/completions", b'{"prompt": [-1]}', 400),
    ("/v1/completions", b'{"prompt": "a", "max_tokens": 100000}', 400),
    ("/v1/completions", b'{"prompt": "a", "guided_regex": "("}', 400),
    ("/v1/completions", b'{"prompt": "a", "model": "absent"}', 404),
    ("/v1/chat/completions", b'{"messages": [{"role": "user", "content": "\xff', 400),
    ("/v1/messages", b'{"messages": 7, "max_tokens": 1}', 400),
    ("/v1/responses", b"[" * 5000, 400),
    ("/v1/embeddings", b"{}", 404),
]


@dataclass(frozen=True)
class Case:
    path: str
    body: bytes
    status: int
    reply: Any


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log: Path, port: int) -> None:
        self.process, self.log, self.port = process, log, port

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)

    def get(self, path: str) -> str:
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def metric(self, name: str, label: str = "") -> float:
        values = re.findall(rf"^vllm:{name}\{{.*{label}.*\}} (\S+)$", self.get("/metrics"), re.M)
        return sum(map(float, values))

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / (1 << 20)

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


@contextlib.contextmanager
def serving(command: list[Any]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        log = Path(file.name)
        process = subprocess.Popen([*map(str, command), "--port", "0"], stdout=file, stderr=file)
        try:
            while not (found := re.search(r"Listening on http://127.0.0.1:(\d+)", log.read_text())):
                require(process.poll() is None, "the server did not start")
                time.sleep(0.05)
            yield Server(process, log, int(found[1]))
            process.terminate()
            require(process.wait(PATIENCE_SECONDS) == 0, "the server ended with an error")
        except BaseException:
            print(log.read_text()[-4000:], file=sys.stderr)
            raise
        finally:
            process.kill()
            process.wait()


def draw_request(pick: random.Random, only_greedy: bool) -> tuple[str, dict[str, Any]]:
    """Prompts share beginnings, so that they share pages."""
    start = "".join(random.Random(pick.randrange(8)).choices("abcdefgh ", k=pick.choice([0, 40, 100, 200])))
    text = start + "".join(pick.choices("abcdefgh", k=pick.randint(1, 30)))
    length = pick.choice([1, 2, 5, 12, 40, 160])
    body: dict[str, Any] = {"temperature": 0, "stream": pick.random() < 0.5}
    messages = [{"role": "user", "content": text}]
    path = pick.choices(["completions", "chat/completions", "messages", "responses"], [4, 4, 1, 1])[0]
    if path == "messages":
        return path, body | {"messages": messages, "max_tokens": length}
    if path == "responses":
        return path, body | {"input": text, "max_output_tokens": length}

    options: list[dict[str, Any]] = [{"stop": ["e", "7"]}, {"ignore_eos": True}, {"cache_salt": "s"}]
    options += [{"guided_choice": ["abcd abcd"]}]
    if not only_greedy:
        options += [{"temperature": 0.8, "top_p": 0.9, "n": 2}, {"temperature": 1.2, "top_k": 20}]
        options += [{"repetition_penalty": 1.5, "presence_penalty": 0.5}, {"bad_words": ["ab"]}]
        options += [{"guided_regex": "([a-f]{2,9},){1,6}"}]
    for option in pick.sample(options, pick.randint(0, 2)):
        body |= option
    if "guided_regex" in body:
        body.pop("guided_choice", None)
    body |= {"max_tokens": length, "seed": pick.randrange(1000), "return_token_ids": True}
    if path == "completions":
        return path, body | {"prompt": text, "logprobs": 0, "echo": pick.random() < 0.1}
    return path, body | {"messages": messages, "logprobs": True}


def read_reply(text: str, exact: bool) -> Any:
    """What must be the same whenever the request is made. The chunks of several choices may interleave."""

    def parse(data: str) -> Any:
        return json.loads(
            data,
            object_pairs_hook=lambda pairs: {k: v for k, v in pairs if not UNSTEADY_KEYS.fullmatch(k)},
            parse_float=float if exact else lambda _: 0,
        )

    if text.startswith("{"):
        return parse(text)
    events = [parse(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    events = [event for event in events if event.get("type") not in SIGNS_OF_LIFE]
    return sorted(events, key=lambda event: event.get("choices", [{}])[0].get("index", 0))


def post(connection: http.client.HTTPConnection, path: str, body: bytes, exact: bool) -> Case:
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return Case(path, body, response.status, read_reply(response.read().decode(), exact))


def record_cases(server: Server, count: int, exact: bool) -> list[Case]:
    pick = random.Random(0)
    drawn = [draw_request(pick, not exact) for _ in range(count)]
    requests = [(f"/v1/{path}", json.dumps(body).encode(), 200) for path, body in drawn] + BAD_BODIES * (
        1 + count // 150
    )
    with contextlib.closing(server.connect()) as connection:
        cases = [post(connection, path, body, exact) for path, body, _ in requests]
    for case, (_, _, status) in zip(cases, requests, strict=True):
        require(case.status == status, f"expected status {status}: {case}")
    return cases


def abandon(server: Server, case: Case, pick: random.Random) -> None:
    """Leaves while sending, while waiting, or at the first bytes of the reply."""
    request = f"POST {case.path} HTTP/1.1\r\nContent-Length: {len(case.body)}\r\n\r\n".encode() + case.body
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as client:
        if pick.random() < 0.2:
            client.sendall(request[: pick.randrange(len(request))])
            return
        client.sendall(request)
        client.settimeout(pick.choice([0.001, 0.02, 0.5, 5]))
        with contextlib.suppress(TimeoutError):
            if client.recv(4096).endswith(b"\r\n\r\n"):
                client.recv(1)


def run_client(server: Server, cases: list[Case], seeds: Iterator[int], exact: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    with contextlib.closing(server.connect()) as connection:
        for seed in seeds:
            pick = random.Random(seed)
            case = pick.choice(cases)
            if pick.random() < 0.1:
                abandon(server, case, pick)
                counts["abandoned"] += 1
            elif (found := post(connection, case.path, case.body, exact)) == case:
                counts["right" if case.status == 200 else "rightly refused"] += 1
            else:
                print(
                    f"Wrong reply to request {seed}.\nExpected {case}\nFound {found}"[:3000], file=sys.stderr
                )
                counts["wrong"] += 1
    return counts


def wait_until_idle(server: Server, descriptors: int) -> None:
    """The engine also audits its pages whenever it falls idle, and aborts if one is lost."""
    deadline = time.monotonic() + 60
    while (
        server.descriptors() > descriptors
        or json.loads(server.get("/load"))["server_load"]
        or server.metric("kv_cache_pending_copies")
    ):
        require(time.monotonic() < deadline, "a request, a connection or a copy was never freed")
        time.sleep(0.05)
    require(server.metric("kv_cache_usage_perc") == 0, "the idle server still holds pages")


def soak(server: Server, cases: list[Case], requests: int, clients: int, exact: bool, cramped: bool) -> float:
    """Returns the MiB by which memory grew after the third round. Until then the allocator's lists fill."""
    counts: Counter[str] = Counter()
    memory, descriptors, start = [], server.descriptors(), time.monotonic()
    for number in range(ROUNDS):
        seeds = iter(range(number, requests, ROUNDS))
        with ThreadPoolExecutor(clients) as pool:
            for client in [pool.submit(run_client, server, cases, seeds, exact) for _ in range(clients)]:
                counts += client.result()
        wait_until_idle(server, descriptors)
        memory.append(server.resident_mib())
        seconds = time.monotonic() - start
        print(f"{seconds:5.0f} s: {dict(sorted(counts.items()))}, {memory[-1]:.1f} MiB resident", flush=True)

    seen = {
        "preemptions": server.metric("num_preemptions_total"),
        "cancelled sequences": server.metric("request_success_total", "abort"),
        "accepted drafts": server.metric("spec_decode_num_accepted_tokens_total"),
        **{
            f"tokens found ({tier})": server.metric("prompt_tokens_cached_by_source_total", f'"{tier}"')
            for tier in ("device", "host", "disk")
        },
        "generated tokens": server.metric("generation_tokens_total"),
    }
    print(", ".join(f"{count:.0f} {name}" for name, count in seen.items()))
    require(not counts["wrong"], f"{counts['wrong']} replies were wrong")
    require(not server.metric("kv_cache_failed_loads_total"), "a page did not come back")
    needed = seen if cramped else ["cancelled sequences", "accepted drafts", "tokens found (device)"]
    require(all(seen[name] for name in needed), "the load was too light to try everything")
    return memory[-1] - memory[2]


def cramping_flags(drafts: str, token_bytes: int, folder: str) -> list[object]:
    flags: list[object] = ["--max-num-seqs", 32, "--max-num-batched-tokens", 160]
    flags += AUTO if drafts == "auto" else speculate(drafts, 3)
    flags += ["--kv-cache-memory-bytes", CACHE_TOKENS * token_bytes]
    flags += ["--kv-offloading-size", HOST_TOKENS * token_bytes / 2**30]
    return [*flags, "--kv-cache-dir", folder, "--kv-cache-dir-size", DISK_TOKENS * token_bytes]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary")
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--requests", type=int, default=20000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--most-growth", type=float, default=8, help="MiB of resident memory")
    parser.add_argument("--drafts", choices=["mtp", "ngram", "auto"], default="mtp")
    parser.add_argument("--defaults", action="store_true", help="default sizes, tiers, drafts and log")
    parser.add_argument(
        "--rounding",
        action="store_true",
        help="without --batch-invariant: greedy requests, whose logprobs are not compared.\n"
        "Only for a model without near ties, such as the generated one",
    )
    options, flags = parser.parse_known_args()
    if not options.model.exists():
        predictable(families.glm4_moe, CompressedTensors()).write(options.model)

    exact = not options.rounding
    command = [options.binary, "serve", options.model, "--device", options.device, "--max-model-len", MAX_LEN]
    if exact and options.device != "cpu":  # The CPU always is.
        command.append("--batch-invariant")
    command += flags
    with serving(
        [*command, "--no-enable-prefix-caching", "--kv-cache-memory-bytes", "1G", *NO_DRAFTS]
    ) as server:
        cases = record_cases(server, min(DISTINCT_REQUESTS, options.requests // 4), exact)
        token_bytes = int(re.findall(r"Cache: (\d+) bytes per token", server.log.read_text())[0])
    with tempfile.TemporaryDirectory() as folder:
        if not options.defaults:
            command += ["--disable-uvicorn-access-log", *cramping_flags(options.drafts, token_bytes, folder)]
        with serving(command) as server:
            growth = soak(server, cases, options.requests, options.clients, exact, not options.defaults)
    require(growth < options.most_growth, f"memory grew by {growth:.1f} MiB")
    print("Passed")


if __name__ == "__main__":
    main()
