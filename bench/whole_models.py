"""Serves full-size models with synthetic weights, times them through HTTP, and prints a table.

    PYTHONPATH=tests python bench/whole_models.py [--only MODEL] [FLAGS OF nibble serve]

Needs a GPU of 80 GB. docs/performance.md defines the rows.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.full_size import MODELS
from support.server import BINARY, Server

K = 1024
Rows = Iterator[tuple[str, str]]


def load(
    url: str, prompt: int, output: int, streams: int = 1, prefix: int = 0, rounds: int = 1
) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as file:
        flags = {"input-len": prompt, "output-len": output, "streams": streams, "prefix-len": prefix}
        line = [f"--{name}={value}" for name, value in flags.items()]
        line += [f"--base-url={url}", f"--rounds={rounds}", f"--json={file.name}"]
        subprocess.run([BINARY, "bench", "serve", *line], check=True, stdout=subprocess.DEVNULL)
        return json.load(file)["cases"][0]


def one_stream(url: str, context: int, output: int = 256) -> tuple[str, str]:
    speed = load(url, context, output)["stream_tokens_per_second"]
    return f"one stream, {context // K}K context", f"{speed:,.1f} tokens/s"


def many_streams(url: str, output: int) -> tuple[str, str]:
    speed = 32 * 1000 / load(url, K, output, streams=32)["gap_ms_p50"]
    return "32 streams, 1K prompts", f"{speed:,.0f} tokens/s"


def prefill(url: str, rounds: int) -> tuple[str, str]:
    speed = 8 * K * 1000 / load(url, 8 * K, 1, rounds=rounds)["first_token_ms_p50"]
    return "prefill of 8K", f"{speed:,.0f} tokens/s"


def gap_beside_prompt(url: str) -> tuple[str, str]:
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(load, url, K, 1500)
        time.sleep(0.5)
        seconds = load(url, 64 * K, 1)["first_token_ms_p50"] / 1000
    gap = stream.result()["gap_ms_p100"]
    return "longest gap of a stream beside a 64K prompt", f"{gap:.0f} ms; the prompt takes {seconds:.1f} s"


def flash(url: str) -> Rows:
    for context in (K, 8 * K, 32 * K, 128 * K):
        yield one_stream(url, context)
    yield many_streams(url, 256)
    yield prefill(url, 5)
    yield (
        "first token of a 200,000-token prompt",
        f"{load(url, 200_000, 1)['first_token_ms_p50'] / 1000:.1f} s",
    )
    cached = load(url, 200, 1, prefix=100 * K, rounds=3)["first_token_ms_p50"]
    yield "first token after 100K cached and 200 new", f"{cached:.0f} ms"
    yield gap_beside_prompt(url)


def command_a(url: str) -> Rows:
    yield one_stream(url, K, 64)
    yield many_streams(url, 96)
    yield prefill(url, 1)


def glm_quarter(url: str) -> Rows:
    yield one_stream(url, K)
    yield one_stream(url, 100 * K)


WORK: dict[str, tuple[Callable[[str], Rows], int]] = {
    "flash": (flash, 202752),
    "command-a": (command_a, 16 * K),
    "glm-quarter": (glm_quarter, 128 * K),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=WORK)
    arguments, flags = parser.parse_known_args()
    print("| Model | Work | Measured |\n|---|---|---|")
    for name in [arguments.only] if arguments.only else WORK:
        rows, length = WORK[name]
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(MODELS[name]()))
            line = ["--load-format", "dummy", "--max-model-len", length, "--device", "cuda", *flags]
            with Server(folder, *line, device=None) as server:
                for work, figure in rows(server.url):
                    print(f"| {name} | {work} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
