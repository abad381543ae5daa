"""Serves full-size models with synthetic weights, times them through HTTP, and prints a table.

    PYTHONPATH=tests python bench/whole_models.py [--only MODEL] [--short] [--plot FILE.svg] [SERVE'S FLAGS]

Needs a GPU of 80 GB, and 21 GB in the temporary folder. docs/performance.md defines the rows.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chart import chart
from support.full_size import MODELS
from support.server import BINARY, ROOT, Server

K = 1024
Rows = Iterator[tuple[str, str]]
BY_CONTEXT: dict[str, list[tuple[int, float]]] = {}


def load(
    url: str, prompt: int, output: int, streams: int = 1, prefix: int = 0, rounds: int = 1
) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as file:
        flags = {"input-len": prompt, "output-len": output, "streams": streams, "prefix-len": prefix}
        line = [f"--{name}={value}" for name, value in flags.items()]
        line += [f"--base-url={url}", f"--rounds={rounds}", "--prefix-seed=1", f"--json={file.name}"]
        subprocess.run([BINARY, "bench", "serve", *line], check=True, stdout=subprocess.DEVNULL)
        return json.load(file)["cases"][0]


def one_stream(url: str, model: str, contexts: list[int], output: int = 512) -> Rows:
    """Contexts count 1,024 tokens. Each is the start of the next, so nothing is prefilled twice."""
    for context in contexts:
        speed = load(url, 64, output, prefix=context * K - 64)["stream_tokens_per_second"]
        BY_CONTEXT.setdefault(model, []).append((context, speed))
        yield f"one stream, {context}K context", f"{speed:,.1f} tokens/s"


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


def flash(url: str, short: bool) -> Rows:
    yield from one_stream(url, "GLM-4.7-Flash", [1, 4, 16, 32] + ([] if short else [64, 128]))
    yield many_streams(url, 256)
    yield prefill(url, 5)
    if short:
        return
    cached = load(url, 200, 1, prefix=100 * K, rounds=3)["first_token_ms_p50"]
    yield "first token after 100K cached and 200 new", f"{cached:.0f} ms"
    yield gap_beside_prompt(url)
    yield (
        "first token of a 200,000-token prompt",
        f"{load(url, 200_000, 1)['first_token_ms_p50'] / 1000:.1f} s",
    )


def command_a(url: str, short: bool) -> Rows:
    yield from one_stream(url, "Command A", [1], 64)
    yield many_streams(url, 96)
    yield prefill(url, 1)


def glm_quarter(url: str, short: bool) -> Rows:
    yield from one_stream(url, "A quarter of GLM-4.7", [1, 4, 16, 32] + ([] if short else [64, 100]))
    yield prefill(url, 1)


WORK: dict[str, tuple[Callable[[str, bool], Rows], int]] = {
    "flash": (flash, 202752),
    "command-a": (command_a, 16 * K),
    "glm-quarter": (glm_quarter, 128 * K),
}


def host_memory(server: Server) -> tuple[str, str]:
    resident = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    return "host memory after that", f"{int(resident[0]) * K / 1e9:.2f} GB"


def with_dummy_weights(name: str, folder: str, flags: list[str], short: bool) -> Rows:
    rows, length = WORK[name]
    (Path(folder) / "config.json").write_text(json.dumps(MODELS[name]()))
    with Server(
        folder, "--load-format", "dummy", "--max-model-len", length, *flags, device=None, timeout=600
    ) as server:
        yield from rows(server.url, short)
        yield host_memory(server)


def from_files(folder: str, flags: list[str]) -> Rows:
    subprocess.run(
        [sys.executable, ROOT / "tools" / "synthetic_checkpoint.py", "flash", folder],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    start = time.perf_counter()
    with Server(folder, "--skip-tokenizer-init", *flags, device=None) as server:
        server.complete([1, 2, 3], max_tokens=1)
        yield "start to first reply", f"{time.perf_counter() - start:.1f} s"
        yield host_memory(server)


def main() -> None:
    names = [*WORK, "flash-files"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=names, action="append")
    parser.add_argument("--short", action="store_true", help="leave out contexts above 32K")
    parser.add_argument("--plot", type=Path, help="where to draw one stream's speed against its context")
    arguments, flags = parser.parse_known_args()
    flags = ["--device", "cuda", *flags]
    print("| Model | Work | Measured |\n|---|---|---|")
    for name in arguments.only or names:
        with tempfile.TemporaryDirectory() as folder:
            for work, figure in (
                with_dummy_weights(name, folder, flags, arguments.short)
                if name in WORK
                else from_files(folder, flags)
            ):
                print(f"| {name} | {work} | {figure} |", flush=True)
    if arguments.plot:
        lines = {model: line for model, line in BY_CONTEXT.items() if len(line) > 1}
        titles = "Tokens a second for one stream", "Synthetic weights", "Context (K tokens)"
        arguments.plot.write_text(chart(lines, *titles, {speed: str(speed) for speed in range(50, 1000, 50)}))


if __name__ == "__main__":
    main()
