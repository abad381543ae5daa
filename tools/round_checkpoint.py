"""Rounds the projections of a BF16 checkpoint in one file to 4 bits, in groups of 128 with zero points.

    PYTHONPATH=tests python tools/round_checkpoint.py SOURCE FOLDER

That is Command A's format, which the real quantizers cannot give SmolLM2: 128 does not divide its width.
Here a row's last group is shorter. Needs numpy.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from support.checkpoint import is_projection
from support.formats import Codes, Gptq
from support.safetensors_file import narrow, widen, write_safetensors

FORMAT = Gptq(group=128, symmetric=False, version=2)
LARGEST_CODE = 15


def read_bf16_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = np.fromfile(file, np.uint16)
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"{name} is {entry['dtype']}; expected BF16")
        start, end = entry["data_offsets"]
        yield name, data[start // 2 : end // 2].reshape(entry["shape"])


def round_to_nearest(weights: np.ndarray) -> Codes:
    columns = np.arange(weights.shape[1])
    groups, starts = columns // FORMAT.group, columns[:: FORMAT.group]
    low = np.minimum(np.minimum.reduceat(weights, starts, axis=1), 0)
    high = np.maximum(np.maximum.reduceat(weights, starts, axis=1), 1e-5)
    scales = widen(narrow((high - low) / LARGEST_CODE, "BF16"))
    zeros = np.rint(-low / scales).clip(0, LARGEST_CODE).astype(np.int32)
    codes = (np.rint(weights / scales[:, groups]) + zeros[:, groups]).clip(0, LARGEST_CODE)
    return Codes(FORMAT, codes.astype(np.int32), zeros, scales, groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    shutil.copytree(options.source, options.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((options.source / "config.json").read_text())
    (options.folder / "config.json").write_text(json.dumps(config | {"quantization_config": FORMAT.config()}))
    tensors: dict[str, np.ndarray] = {}
    for name, stored in read_bf16_tensors(options.source / "model.safetensors"):
        tensors |= round_to_nearest(widen(stored)).tensors(name) if is_projection(name) else {name: stored}
    write_safetensors(options.folder / "model.safetensors", tensors)


if __name__ == "__main__":
    main()
