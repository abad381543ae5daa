"""Times the KV cache's host and disk tiers on a full-size GLM-4.7-Flash with synthetic weights.

    PYTHONPATH=tests python bench/cache_tiers.py [--parts PART...] [--folder DIR] [SERVE'S FLAGS]

Needs a GPU of 48 GB, 128 GB of memory, and 16 GB on the disk of the folder.
docs/operating.md describes the tiers.
"""

import argparse
import contextlib
import json
import mmap
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from support import families, full_size
from support.server import Server
from support.tiers import by_tier, hits, metric, tokens, wait_for_copies

NEW_TOKENS, REPLY_TOKENS = 200, 64
AGENTS, AGENTS_ON_GPU = 16, 6
STREAMS = 32


@dataclass
class Setup:
    model: Path
    folder: Path
    flags: list[str]
    token_bytes: int
    long: int  # tokens; an agent has half as many

    @contextlib.contextmanager
    def serve(self, cache_tokens: float, *flags: object) -> Iterator[Server]:
        """It is killed afterwards, which spares the wait for its last pages."""
        sizes = ["--kv-cache-memory-bytes", int(cache_tokens * self.token_bytes), "--max-num-seqs", STREAMS]
        sizes += ["--max-model-len", self.long + 8 * NEW_TOKENS]
        with Server(self.model, "--load-format", "dummy", *sizes, *self.flags, *flags, device=None) as server:
            for count in (self.long // 10, NEW_TOKENS):  # A kernel's first launch also loads it.
                server.complete(tokens(time.time(), count), max_tokens=2)
            try:
                yield server
            finally:
                server.process.kill()
                for line in server.log.splitlines():
                    if "cache" in line and not line.startswith("INFO"):
                        print(line)


def show(name: str, value: float, unit: str, note: object = "") -> None:
    print(f"{name:58} {value:9.3f} {unit:9} {note}", flush=True)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_token(server: Server, prompt: list[int]) -> float:
    body = json.dumps({"prompt": prompt, "max_tokens": 1}, separators=(",", ":"))
    headers = {"Content-Type": "application/json"}
    return timed(lambda: server.post("/v1/completions", data=body, headers=headers).raise_for_status())


def turn(server: Server, history: list[int], name: str) -> None:
    before, queued = hits(server), metric(server, "request_queue_time_seconds_sum")
    seconds = first_token(server, history + tokens(time.time(), NEW_TOKENS))
    queued = metric(server, "request_queue_time_seconds_sum") - queued
    show(name, seconds, "s", f"{queued:.3f} s before its first step; {dict(hits(server) - before)}")


def token_gaps(server: Server, prompt: list[int], count: int) -> list[float]:
    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "stream": True}
    lines = server.post("/v1/completions", body, stream=True).iter_lines(chunk_size=None)
    times = [time.perf_counter() for line in lines if line.startswith(b"data: {")]
    return [later - earlier for earlier, later in pairwise(times)]


def saved(server: Server, before: Counter[str]) -> str:
    sizes = by_tier(server, "kv_cache_saved_bytes_total") - before
    return "; ".join(f"{size / 1e9:.2f} GB saved to {tier}" for tier, size in sizes.items())


def show_one_stream(server: Server, setup: Setup, name: str) -> None:
    before = by_tier(server, "kv_cache_saved_bytes_total")
    gaps = token_gaps(server, tokens("one stream", setup.long // 100), 500)
    note = f"gaps of {1000 * statistics.median(gaps):.3f} ms, up to {1000 * max(gaps):.1f}"
    show(f"One stream, {name}", 499 / sum(gaps), "tokens/s", f"{note}; {saved(server, before)}")


def short_prompts(setup: Setup) -> list[list[int]]:
    return [tokens(f"short {i}", setup.long // 100) for i in range(STREAMS)]


def show_decoding(server: Server, setup: Setup, name: str) -> None:
    show_one_stream(server, setup, name)
    server.complete(short_prompts(setup), max_tokens=1)
    before = by_tier(server, "kv_cache_saved_bytes_total")
    seconds = timed(lambda: server.complete(short_prompts(setup), max_tokens=256, ignore_eos=True))
    show(f"{STREAMS} streams, {name}", STREAMS * 256 / seconds, "tokens/s", saved(server, before))


def show_prefill(server: Server, prompts: list[list[int]], name: str) -> None:
    times = [1000 * first_token(server, prompt) for prompt in prompts]
    note = f"median of {len(times)}, from {min(times):.2f} to {max(times):.2f}"
    show(f"Prefill of {len(prompts[0])}, {name}", statistics.median(times), "ms", note)


def read_seconds(path: Path, size: int) -> float:
    """What the disk needs for the first bytes of a file, read by eight threads and past the page cache."""
    block, readers = 4 << 20, 8
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(reader: int) -> None:
        with mmap.mmap(-1, block) as buffer:
            for offset in range(reader * block, size, readers * block):
                os.preadv(file, [buffer], offset)

    with ThreadPoolExecutor(readers) as pool:
        seconds = timed(lambda: list(pool.map(read, range(readers))))
    os.close(file)
    return seconds


def time_turns(setup: Setup) -> None:
    room, history = 1.1 * setup.long + 16 * NEW_TOKENS, tokens("history", setup.long)
    with setup.serve(room, "--kv-cache-dir", setup.folder) as server:
        show_prefill(server, [history], "both tiers")
        turn(server, history, "Turn after a hit on the device")
        show("Wait for the disk", timed(lambda: wait_for_copies(server)), "s", saved(server, Counter()))
        others = [tokens(f"other {i}", int(1.1 * room / STREAMS)) for i in range(STREAMS)]
        server.complete(others, max_tokens=1)
        turn(server, history, "Turn after the history left the device")

    with setup.serve(room + setup.long / 10, "--kv-cache-dir", setup.folder) as server:
        wait_for_copies(server)
        turn(server, history, "Turn after a restart")
        size = by_tier(server, "kv_cache_loaded_bytes_total")["disk"]
    seconds = read_seconds(next(setup.folder.glob("*.pages")), size)
    show("Plain read of as many bytes", seconds, "s", f"{size / seconds / 1e9:.2f} GB/s")


def time_round(server: Server, histories: list[list[int]]) -> float:
    """Each agent in turn adds to its history, and gets a reply."""
    start = time.perf_counter()
    for history in histories:
        history += tokens(time.time(), NEW_TOKENS)
        reply = server.complete(history, max_tokens=REPLY_TOKENS, ignore_eos=True, return_token_ids=True)
        history += reply["choices"][0]["token_ids"]
    return time.perf_counter() - start


@contextlib.contextmanager
def serve_agents(setup: Setup, name: str, *flags: object) -> Iterator[Server]:
    """Shows first what saving costs."""
    room = AGENTS_ON_GPU * (setup.long // 2 + 3 * (NEW_TOKENS + REPLY_TOKENS))
    with setup.serve(room, *flags) as server:
        show(f"Host memory, {name}", by_tier(server, "kv_cache_capacity_bytes")["host"] / 2**30, "GiB")
        for length, count in ((128, 20), (512, 20), (setup.long // 12, 3)):
            show_prefill(server, [tokens(f"{length} {i}", length) for i in range(count)], name)
        show_decoding(server, setup, name)
        yield server


def time_agents(setup: Setup, name: str, *flags: object) -> None:
    histories = [tokens(f"agent {i}", setup.long // 2) for i in range(AGENTS)]
    with serve_agents(setup, name, *flags) as server:
        show_prefill(server, histories, name)
        before = hits(server)
        seconds = time_round(server, histories)
        found = hits(server) - before
        share = found.total() / sum(len(history) - REPLY_TOKENS for history in histories)
        show(f"Round of {AGENTS} agents, {name}", seconds, "s", f"{share:.1%} cached: {dict(found)}")


PARTS: dict[str, Callable[[Setup], None]] = {
    "baseline": lambda setup: time_agents(setup, "no tiers", "--kv-offloading-size", 0),
    "agents": lambda setup: time_agents(setup, "host tier"),
    "turns": time_turns,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", help="on the disk to be timed")
    parser.add_argument(
        "--tiny", action="store_true", help="try the script on a tiny model and short prompts"
    )
    options, flags = parser.parse_known_args()
    config = families.glm4_moe_lite(max_position_embeddings=8192) if options.tiny else full_size.flash()
    token_bytes = 2 * config["num_hidden_layers"] * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model = Path(name)
        (model / "config.json").write_text(json.dumps(config))
        setup = Setup(model, model / "cache", flags, token_bytes, 2000 if options.tiny else 100_000)
        for part in options.parts:
            start = time.perf_counter()
            PARTS[part](setup)
            print(f"Timing the {part} took {time.perf_counter() - start:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()
