"""Compares the CPU back end with llama.cpp on one model at 4 bits in groups of 32, taking turns.

    python bench/cpu_against_llama.py LLAMA_BIN MODEL GGUF [--threads 8] [--rounds 3] [--cases short long]

LLAMA_BIN holds llama-bench, llama-quantize and llama-server, built for this processor. MODEL is a 16-bit
checkpoint, and GGUF the same model from llama.cpp's convert_hf_to_gguf.py. Each program rounds it itself.
llama.cpp runs with and without flash attention, and the better counts. Needs only the standard library.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROMPT, OUTPUT, LONG_CONTEXT = 512, 128, 8000
STREAMS, STREAM_PROMPT = 8, 32
FLASH_ATTENTION = ("on", "off")
# For llama.cpp. Binding would also confine the other threads of its server, so only llama-bench gets that.
HUGE_PAGES, BOUND_THREADS = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", "OMP_PROC_BIND=true"
TEXT = Path(__file__).with_name("sample.txt")  # fixed prose to score, which does not describe today's code

Speeds = dict[str, float]  # tokens a second, by kind of work


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.args} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as response:
        return json.loads(response.read() or "null")


@contextlib.contextmanager
def serving(*command: object) -> Iterator[str]:
    """Gives the address of a server's completions."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    call(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise SystemExit(f"{words} failed:\n{log.read()[-2000:]}")
            yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            process.terminate()


def streams_speed(url: str) -> Speeds:
    """Greedy output tokens over the time from the first request to the last reply."""

    def complete(seed: int, tokens: int) -> int:
        prompt = random.Random(seed).choices(range(100, 1000), k=STREAM_PROMPT)
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return call(url, body)["usage"]["completion_tokens"]

    complete(STREAMS, 8)
    with ThreadPoolExecutor(STREAMS) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(complete, range(STREAMS), [OUTPUT] * STREAMS))
        return {f"{STREAMS} streams, served": tokens / (time.perf_counter() - start)}


def next_logprobs(url: str) -> list[dict[Any, float]]:
    """The likeliest tokens after each word of TEXT."""
    found, words = [], TEXT.read_text().split()
    for count in range(1, len(words) + 1):
        body = {"prompt": " ".join(words[:count]), "max_tokens": 1, "temperature": 0, "logprobs": 20}
        logprobs = call(url, body)["choices"][0]["logprobs"]
        if "content" in logprobs:
            found.append({top["id"]: top["logprob"] for top in logprobs["content"][0]["top_logprobs"]})
        else:
            found.append(logprobs["top_logprobs"][0])
    return found


def distance(reference: tuple[object, ...], *servers: tuple[object, ...]) -> str:
    """Mean difference of logprobs, capped at 1, over the reference's five likeliest tokens at each word,
    with its standard error. The nearest server counts."""
    with serving(*reference) as url:
        expected = [sorted(top.items(), key=lambda item: -item[1])[:5] for top in next_logprobs(url)]

    def by_word(server: tuple[object, ...]) -> list[float]:
        with serving(*server) as url:
            return [
                statistics.mean(min(abs(found.get(token, -100) - logprob), 1) for token, logprob in top)
                for found, top in zip(next_logprobs(url), expected, strict=True)
            ]

    nearest = min(map(by_word, servers), key=sum)
    return f"{statistics.mean(nearest):.4f} ± {statistics.stdev(nearest) / len(nearest) ** 0.5:.4f}"


@dataclass
class Nibble:
    binary: Path
    flags: tuple[object, ...]

    def bench(self, context: int, output: int) -> list[str]:
        table = output_of(self.binary, "bench", *self.flags, "--input-len", context, "--output-len", output)
        return table.splitlines()[-1].split()

    def short(self) -> Speeds:
        return {"prefill": float(self.bench(PROMPT, 1)[3]), "decode": float(self.bench(1, OUTPUT)[4])}

    def long(self) -> Speeds:
        return {"decode at 8K": float(self.bench(LONG_CONTEXT, OUTPUT // 2)[4])}

    def streams(self) -> Speeds:
        with serving(self.binary, "serve", *self.flags, "--spec-method=none") as url:
            return streams_speed(url)

    def distance(self) -> str:
        fast = (self.binary, "serve", *self.flags)
        return distance((*fast, "--cpu-isa", "plain"), fast)


@dataclass
class Llama:
    folder: Path
    gguf: Path
    threads: int

    def bench(self, *flags: object) -> list[dict[str, Any]]:
        command = ("env", HUGE_PAGES, BOUND_THREADS, self.folder / "llama-bench", "-m", self.gguf)
        settings = ("-t", self.threads, "-fa", ",".join(FLASH_ATTENTION), "-r", 1, "-o", "json")
        return json.loads(output_of(*command, *settings, *flags))

    def server(self, gguf: Path, *flags: object) -> tuple[object, ...]:
        settings = ("-t", self.threads, "-c", 2048, "--cache-ram", 0)
        return ("env", HUGE_PAGES, self.folder / "llama-server", "-m", gguf, *settings, *flags)

    def short(self) -> Speeds:
        runs = self.bench("-p", PROMPT, "-n", OUTPUT)
        return {
            "prefill": max(run["avg_ts"] for run in runs if run["n_prompt"]),
            "decode": max(run["avg_ts"] for run in runs if run["n_gen"]),
        }

    def long(self) -> Speeds:
        runs = self.bench("-p", 0, "-n", OUTPUT // 2, "-d", LONG_CONTEXT)
        return {"decode at 8K": max(run["avg_ts"] for run in runs)}

    def streams(self) -> Speeds:
        runs = []
        greedy = ("--samplers", "top_k", "--top-k", 1)  # spares it the rest of its chain
        for setting in FLASH_ATTENTION:
            with serving(*self.server(self.gguf, "-np", STREAMS, "-fa", setting, *greedy)) as url:
                runs.append(streams_speed(url))
        return {work: max(run[work] for run in runs) for work in runs[0]}

    def distance(self) -> str:
        """Its reference is the same rounded weights, widened to FP32, with an FP32 cache."""
        wide = self.gguf.with_name("wide.gguf")
        output_of(self.folder / "llama-quantize", "--allow-requantize", self.gguf, wide, "F32")
        return distance(
            self.server(wide, "-np", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32"),
            *(self.server(self.gguf, "-np", 1, "-fa", setting) for setting in FLASH_ATTENTION),
        )


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.0f} to {max(values):.0f})"


def compare(ours: Callable[[], Speeds], theirs: Callable[[], Speeds], rounds: int) -> None:
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    for work in pairs[0][0]:
        left, right = ([pair[side][work] for pair in pairs] for side in (0, 1))
        ratio = statistics.median(left) / statistics.median(right)
        print(f"| {work} | {spread(left)} | {spread(right)} | {ratio:.2f} |", flush=True)


def main() -> None:
    cases = ["short", "long", "streams", "accuracy"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_bin", type=Path)
    parser.add_argument("model")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--nibble", type=Path, default=Path("build/nibble"))
    parser.add_argument("--cpu-isa", default="auto")
    parser.add_argument(
        "--type", choices=["Q4_0", "Q4_1"], default="Q4_0", help="Q4_1 has offsets, but is slower"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()

    device = ("--device", "cpu", "--threads", args.threads, "--cpu-isa", args.cpu_isa)
    nibble = Nibble(args.nibble.resolve(), (args.model, "--quantize-on-load", 4, *device))
    with tempfile.TemporaryDirectory() as folder:
        llama = Llama(args.llama_bin.resolve(), Path(folder) / "rounded.gguf", args.threads)
        output_of(llama.folder / "llama-quantize", "--pure", args.gguf, llama.gguf, args.type)
        about = llama.bench("-p", 0, "-n", 1)[0]
        print(f"{about['cpu_info']}, {args.threads} threads, load average {os.getloadavg()[0]:.1f}")
        print(f"Weight bytes a token: nibble {nibble.bench(1, 1)[5]}, llama.cpp {about['model_size']}")
        print("\n| Tokens/s: median (range) | nibble | llama.cpp | Ratio |\n|---|---|---|---|")
        for case in args.cases:
            if case != "accuracy":
                compare(getattr(nibble, case), getattr(llama, case), args.rounds)
        if "accuracy" in args.cases:
            print(f"\nDistance from FP32: nibble {nibble.distance()}, llama.cpp {llama.distance()}")


if __name__ == "__main__":
    main()
