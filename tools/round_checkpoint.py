"""Rounds the projections of a BF16 checkpoint in one file to the nearest values of a format.

    PYTHONPATH=tests python tools/round_checkpoint.py SOURCE FOLDER [--format int4|int8|nvfp4]

int4 is Command A's format, groups of 128 with zero points. The real quantizers cannot give it to SmolLM2,
since 128 does not divide its width; here a row's last group is shorter. int8 has a scale for each row, as
W8A8 checkpoints do. Needs numpy.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from support.checkpoint import is_projection
from support.formats import Codes, Gptq
from support.minifloats import E2M1_VALUES, E4M3_LARGEST, E4M3_VALUES, Minifloats, Nvfp4, nearest_codes
from support.safetensors_file import E4M3, narrow, widen, write_safetensors

INT4 = Gptq(group=128, symmetric=False, version=2)
INT8 = Gptq(bits=8, group=-1, version=2)
NVFP4 = Nvfp4("modelopt")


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


def round_to_int4(weights: np.ndarray) -> Codes:
    columns = np.arange(weights.shape[1])
    groups, starts = columns // INT4.group, columns[:: INT4.group]
    low = np.minimum(np.minimum.reduceat(weights, starts, axis=1), 0)
    high = np.maximum(np.maximum.reduceat(weights, starts, axis=1), 1e-5)
    scales = widen(narrow((high - low) / 15, "BF16"))
    zeros = np.rint(-low / scales).clip(0, 15).astype(np.int32)
    codes = (np.rint(weights / scales[:, groups]) + zeros[:, groups]).clip(0, 15)
    return Codes(INT4, codes.astype(np.int32), zeros, scales, groups)


def round_to_int8(weights: np.ndarray) -> Codes:
    scales = widen(narrow(np.abs(weights).max(axis=1, keepdims=True) / 127, "BF16"))
    codes = (np.rint(weights / scales) + 128).clip(0, 255).astype(np.int32)
    return Codes(INT8, codes, np.full(scales.shape, 128, np.int32), scales, np.zeros(weights.shape[1], int))


def round_to_nvfp4(weights: np.ndarray) -> Minifloats:
    peaks = np.abs(weights).reshape(len(weights), -1, 16).max(axis=2)
    whole = peaks.max() / (6 * 448)
    scales = nearest_codes(E4M3_VALUES[: E4M3_LARGEST + 1], peaks / (6 * whole)).clip(1)
    steps = (E4M3_VALUES[scales] * whole).repeat(16, 1)
    codes = nearest_codes(E2M1_VALUES[:8], np.abs(weights) / steps) + np.uint8(8) * (weights < 0)
    stored = {
        "weight": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": scales.view(E4M3),
        "weight_scale_2": np.array(whole, np.float32),
    }
    return Minifloats(NVFP4, stored)


FORMATS: dict[str, tuple[Gptq | Nvfp4, Callable[[np.ndarray], Codes | Minifloats]]] = {
    "int4": (INT4, round_to_int4),
    "int8": (INT8, round_to_int8),
    "nvfp4": (NVFP4, round_to_nvfp4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", choices=FORMATS, default="int4")
    options = parser.parse_args()
    target, round_to_nearest = FORMATS[options.format]
    shutil.copytree(options.source, options.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((options.source / "config.json").read_text())
    (options.folder / "config.json").write_text(json.dumps(config | {"quantization_config": target.config()}))
    tensors: dict[str, np.ndarray] = {}
    for name, stored in read_bf16_tensors(options.source / "model.safetensors"):
        tensors |= round_to_nearest(widen(stored)).tensors(name) if is_projection(name) else {name: stored}
    write_safetensors(options.folder / "model.safetensors", tensors)


if __name__ == "__main__":
    main()
