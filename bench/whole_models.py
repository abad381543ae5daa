"""Serves full-size models with synthetic weights, times them with `nibble bench suite`, and prints a table.

    PYTHONPATH=tests python bench/whole_models.py [--models NAME...] [--work FLAGS] [SERVE'S FLAGS]

Needs a GPU of 80 GB, and 21 GB in the temporary folder for flash-files. docs/benchmarks.md defines the rows.
"""

import argparse
import csv
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chart import chart
from support import families, full_size
from support.formats import CompressedTensors, Gptq
from support.server import BINARY, ROOT, Server

Rows = Iterator[tuple[str, float]]
Figures = dict[tuple[str, str], float]  # By model and work.

GLM_AIR = full_size.air() | {
    "quantization_config": CompressedTensors().config() | {"ignore": full_size.UNPACKED_IN_FLASH}
}
LLAMA_8B = families.llama(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=131072,
    rope_theta=500000,
    quantization_config=Gptq(group=128).config(),
)


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    length: int
    sequences: int
    cache: str
    work: str  # Flags of `nibble bench suite`. Without any, it runs its default list.
    flags: str = "--spec-method none"


MODELS = {
    "flash": Model(
        full_size.flash(),
        202752,
        256,
        "18G",
        "--decode 1x1K,32K,128K 4,8,32,128,256x1K 8x32K --prefill 128,512,2K,8K,32K,128K "
        "--turn 2000x32K 200x100K --agents 8x6x24K",
    ),
    "flash-mtp3": Model(
        full_size.flash(),
        110000,
        8,
        "7G",
        "--step 1,8x1K 1x100K --output-len 256",
        "--spec-method mtp --spec-tokens 3",
    ),
    "flash-cache8": Model(
        full_size.flash(),
        202752,
        8,
        "10G",
        "--decode 1x128K 8x32K --turn 200x100K",
        "--spec-method none --kv-cache-dtype fp8",
    ),
    "quarter": Model(
        full_size.glm_quarter(),
        110000,
        32,
        "14G",
        "--decode 1x1K,100K 8,32x1K --prefill 512,8K,32K --turn 200x100K",
    ),
    "command-a": Model(
        full_size.command_a(), 9000, 32, "10G", "--decode 1,8,32x1K --prefill 512,8K --output-len 48"
    ),
    "qwen3-30b-fp8": Model(
        full_size.qwen_30b(),
        40000,
        128,
        "15G",
        "--decode 1x1K,32K 8,32,128x1K --prefill 512,8K,32K --turn 2000x32K",
    ),
    "qwen3.8-27b-gptq": Model(
        full_size.qwen_27b(),
        110000,
        32,
        "24G",
        "--decode 1x1K,100K 8x1K,32K 32x1K --prefill 512,8K,32K --turn 2000x32K --agents 8x6x24K",
    ),
    "qwen3.8-27b-nvfp4": Model(full_size.qwen_27b_nvfp4(), 40000, 8, "4G", "--prefill 2K,8K"),
    "qwen3.6-35b-nvfp4": Model(full_size.qwen_35b(), 40000, 8, "4G", "--decode 1,8x1K --prefill 8K"),
    "glm5-quarter": Model(full_size.glm5_quarter(), 110000, 8, "4G", "--decode 1x1K,100K --prefill 32K"),
    "glm-air": Model(
        GLM_AIR,
        40000,
        32,
        "8G",
        "--decode 1x1K,32K 8,32x1K --prefill 512,8K,32K --turn 200,2000x32K",
    ),
    "llama-8b": Model(LLAMA_8B, 131072, 128, "40G", ""),
}


def bench(command: str, server: Server, flags: str) -> list[dict[str, Any]]:
    with tempfile.NamedTemporaryFile() as file:
        line = ["bench", command, f"--base-url={server.url}", f"--json={file.name}", *shlex.split(flags)]
        subprocess.run([BINARY, *line], check=True, stdout=sys.stderr)
        return json.load(file)["cases"]


def host_memory(server: Server) -> tuple[str, float]:
    return "host memory, GB", server.memory_bytes() / 1e9


def gap_beside_prompt(server: Server) -> Rows:
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(bench, "serve", server, "--input-len 1K --output-len 1500 --rounds 1")
        time.sleep(0.5)
        (prompt,) = bench("serve", server, "--input-len 64K --output-len 1 --rounds 1")
    yield "longest gap of a stream beside a 64K prompt, ms", stream.result()[0]["gap_ms_p100"]
    yield "64K prompt beside a stream, ms", prompt["first_token_ms_p50"]


def with_dummy_weights(name: str, folder: str, flags: list[str], work: str | None) -> Rows:
    model = MODELS[name]
    (Path(folder) / "config.json").write_text(json.dumps(model.config))
    own = f"--load-format dummy --max-model-len {model.length} --max-num-seqs {model.sequences} "
    own += f"--kv-cache-memory-bytes {model.cache} {model.flags}"
    with Server(folder, *own.split(), *flags, device=None, timeout=600) as server:
        for case in bench("suite", server, model.work if work is None else work):
            yield case["work"], case["value"]
        if name == "flash" and work is None:
            yield from gap_beside_prompt(server)
        yield host_memory(server)


def from_files(folder: str, flags: list[str]) -> Rows:
    writer = ROOT / "tools" / "synthetic_checkpoint.py"
    subprocess.run([sys.executable, writer, "flash", folder], check=True, stdout=subprocess.DEVNULL)
    start = time.perf_counter()
    with Server(folder, "--skip-tokenizer-init", *flags, device=None) as server:
        server.complete([1, 2, 3], max_tokens=1)
        yield "start to first reply, s", time.perf_counter() - start
        yield host_memory(server)


def update_csv(path: Path, figures: Figures) -> None:
    """Rows that were not measured stay, and so does the peer's column."""
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    rows = {(row["model"], row["work"]): row for row in csv.DictReader(lines)}
    for (model, work), value in figures.items():
        rows.setdefault((model, work), {"model": model, "work": work})["nibble"] = f"{value:.5g}"
    with path.open("w", newline="", encoding="utf-8") as file:
        columns = lines[0].split(",") if lines else ["model", "work", "vllm", "nibble"]
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())


def plot_contexts(figures: Figures) -> str:
    lines: dict[str, list[tuple[int, float]]] = {}
    for (model, work), speed in figures.items():
        if context := re.match(r"decode 1 x (\d+)K", work):
            lines.setdefault(model, []).append((int(context[1]), speed))
    lines = {model: sorted(line) for model, line in lines.items() if len(line) > 1}
    if not lines:
        sys.exit("--plot needs one stream at several contexts, as from --work '--decode 1x1K,32K'")
    titles = "Tokens a second for one stream", "Synthetic weights", "Context (K tokens)"
    return chart(lines, *titles, {speed: str(speed) for speed in range(50, 1000, 50)})


def main() -> None:
    names = [*MODELS, "flash-files"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--work", help="flags of `nibble bench suite`, in place of each model's own")
    parser.add_argument("--csv", type=Path, help="a file whose column nibble gets the figures")
    parser.add_argument("--plot", type=Path, help="where to draw one stream's speed against its context")
    arguments, flags = parser.parse_known_args()
    flags = ["--device", "cuda", *flags]
    figures: Figures = {}
    print("| Model | Work | Measured |\n|---|---|---|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            for work, value in (
                with_dummy_weights(name, folder, flags, arguments.work)
                if name in MODELS
                else from_files(folder, flags)
            ):
                figures[name, work] = value
                print(f"| {name} | {work} | {value:,.{0 if value >= 100 else 2}f} |", flush=True)
        if arguments.csv:
            update_csv(arguments.csv, figures)
    if arguments.plot:
        arguments.plot.write_text(plot_contexts(figures))


if __name__ == "__main__":
    main()
