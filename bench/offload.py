"""Times full-size models whose routed experts are in host memory, beside the same models resident.

    PYTHONPATH=tests python bench/offload.py [--models flash air] [--plot FILE.svg]

The weights are synthetic. Their routers have no locality, so the miss rate is forced, while every miss is
really fetched. Needs a GPU of 80 GB, whose memory it caps, and 64 GB of host memory.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from chart import chart
from support import full_size
from support.server import BINARY

PROMPT = 8192
LEVELS = {float(level): str(level) for level in (10, 20, 50, 100, 200, 500)}

Figures = dict[str, float]


class Model(NamedTuple):
    title: str
    config: dict[str, Any]
    gigabytes: int


MODELS = {
    "flash": Model("GLM-4.7-Flash", full_size.flash(), 12),
    "air": Model("GLM-4.5-Air", full_size.air(), 24),
}


def card_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0]) << 20


def bench(model: Model, output: int, *flags: str) -> list[Figures]:
    """The figures at a context of 1K, and after the long prompt."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(model.config))
        report = Path(folder) / "report.json"
        line = [f"--input-len=1K,{PROMPT}", f"--output-len={output}", f"--json={report}"]
        command = [str(BINARY), "bench", folder, "--load-format=dummy", *line, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        cases: list[Figures] = json.loads(report.read_text())["cases"]
        return cases


def measure(model: Model, percents: list[int], output: int) -> list[tuple[int, float]]:
    """Prints the model's rows, and gives its speed at each miss rate."""
    resident, resident_long = bench(model, output)
    cap = f"--gpu-memory-utilization={model.gigabytes * 1e9 / card_bytes()}"
    sweep = f"--expert-misses={','.join(map(str, [0, *percents]))}"
    short, long = bench(model, output, cap, "--cpu-offload-gb=1000", sweep)

    def row(work: str, result: str) -> None:
        print(f"| {model.title} in {model.gigabytes} GB | {work} | {result} |", flush=True)

    rate, host_bytes = short["pinned_copy_rate"], short["host_expert_bytes"]
    hitting, whole = short["missing_0_tokens_per_second"], resident["decode_tokens_per_second"]
    row("Pinned copy", f"{rate / 1e9:.1f} GB/s")
    row("Every expert hits", f"{hitting:.1f} tokens/s, {1 - hitting / whole:.1%} below {whole:.1f} resident")
    token_bytes = host_bytes * model.config["num_experts_per_tok"] / model.config["n_routed_experts"]
    speeds = [(percent, short[f"missing_{percent}_tokens_per_second"]) for percent in percents]
    for percent, speed in speeds:
        missed = short[f"missing_{percent}_counted"]
        fetched = missed * token_bytes / (1 / speed - 1 / hitting)
        row(f"{missed:.1%} miss", f"{speed:.1f} tokens/s, fetched at {fetched / rate:.0%} of the copy")
    seconds, computing = (PROMPT / case["prefill_tokens_per_second"] for case in (long, resident_long))
    copying = (host_bytes - short["expert_pool_bytes"]) / rate
    parts = f"copying ({1e3 * copying:.0f}) and computing ({1e3 * computing:.0f})"
    row(
        "Prefill of 8K",
        f"{1e3 * seconds:.0f} ms, {seconds / max(copying, computing):.2f} times the larger of {parts}",
    )
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--percents", nargs="+", type=int, default=[5, 10, 25, 50], help="that miss")
    parser.add_argument("--output-len", type=int, default=48)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    print("| Model | Work | Result |\n|---|---|---|")
    models = [MODELS[name] for name in options.models]
    lines = {model.title: measure(model, options.percents, options.output_len) for model in models}
    if options.plot:
        options.plot.write_text(plot(lines))


def plot(lines: dict[str, list[tuple[int, float]]]) -> str:
    subtitle = "One stream at 1K, in tokens/s. Synthetic weights, with forced miss rates"
    return chart(lines, "Experts in host memory", subtitle, "Percent of experts that miss", LEVELS)


if __name__ == "__main__":
    main()
