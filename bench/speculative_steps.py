"""Times whole speculative steps of full-size models with synthetic weights and a BF16 MTP layer.

    PYTHONPATH=tests python bench/speculative_steps.py [FLAGS OF nibble bench]

Needs a GPU of 80 GB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from support.full_size import MODELS
from support.server import BINARY

SHORT, LONG = 1024, 100 * 1024
CASES = {  # contexts by number of drafts
    ("flash", "mtp"): {0: [SHORT, LONG], 1: [SHORT], 3: [SHORT, LONG]},
    ("glm-quarter", "mtp"): {0: [SHORT, LONG], 1: [SHORT], 3: [SHORT, LONG]},
    ("command-a", "ngram"): {0: [SHORT], 3: [SHORT]},
}


def write_config(folder: Path, config: dict[str, object]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def time_steps(folder: Path, model: str, method: str, drafts: int, contexts: list[int]) -> list[float]:
    """Milliseconds, for each context."""
    config = MODELS[model]()
    flags: dict[str, object] = {
        "input-len": ",".join(map(str, contexts)),
        "output-len": 300 if method == "mtp" else 48,
    }
    if drafts:
        flags |= {"spec-method": method, "spec-tokens": drafts}
    if drafts and method == "mtp":
        config["num_nextn_predict_layers"] = 1
        original = {key: value for key, value in config.items() if key != "quantization_config"}
        flags["spec-model"] = write_config(folder / "original", original)
    flags |= {
        "load-format": "dummy",
        "device": "cuda",
        "max-model-len": contexts[-1] + 1024,
    }
    line = [f"--{name}={value}" for name, value in flags.items()]
    command = [BINARY, "bench", write_config(folder, config), *line, *sys.argv[1:]]
    # Not --json, which would run each case again for its breakdown.
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [row.split() for row in table.splitlines()[-len(contexts) :]]
    return [float(row[5]) if drafts else 1000 / float(row[4]) for row in rows]


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    ).parse_known_args()
    print("| Model | Drafts | Context | Step, ms |\n|---|---|---|---|")
    for (model, method), cases in CASES.items():
        for drafts, contexts in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                times = time_steps(Path(folder), model, method, drafts, contexts)
            for context, time in zip(contexts, times, strict=True):
                print(f"| {model} | {drafts} | {context // 1024}K | {time:.2f} |", flush=True)


if __name__ == "__main__":
    main()
