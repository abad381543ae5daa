"""Writes a checkpoint of real size with seeded random weights.

    PYTHONPATH=tests python tools/synthetic_checkpoint.py flash FOLDER
    PYTHONPATH=tests python tools/synthetic_checkpoint.py command-a FOLDER --config-only

`flash` has the 28,221 tensors and 20.2 GB of cyankiwi/GLM-4.7-Flash-AWQ-4bit. A folder with only a config is
for --load-format dummy. Neither has a tokenizer. Needs numpy.
"""

import argparse
import functools
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from support.checkpoint import LOGIT_DEVIATION, QUERY_GAIN, is_projection
from support.families import model_shapes
from support.formats import centred, pack
from support.full_size import MODELS
from support.safetensors_file import DTYPE_BYTES, file_header, narrow

# Drawing 20 GB would take minutes, so tensors are cut from rings of random values. A ring's length is a
# prime, so every lap starts at another column: no two rows of a matrix, and no two experts, are equal.
RING_VALUES = 1_000_003
GROUP = 32
CODE_DEVIATION = 7 / 6**0.5  # of bell-shaped codes from 1 to 15
SHARD_BYTES = 2_500_000_000


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    mean: float = 0
    deviation: float = 0
    exact: bytes = b""  # its contents, if they are not random

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


def gain(name: str) -> float:
    """How a matrix scales its input. As in a trained model, a layer adds little to the residual stream,
    so that rounding, and the routing choices that it tips, are not amplified from layer to layer."""
    if "head" in name:
        return LOGIT_DEVIATION
    if "q_b_proj" in name:
        return QUERY_GAIN
    if "o_proj" in name:
        return 0.3
    if "down_proj" in name:
        return 0.1 if ".experts." in name else 0.2
    return 1


def flash_tensors(config: dict[str, Any]) -> Iterator[Tensor]:
    for name, shape in model_shapes(config):
        deviation = 1 if "embed_tokens" in name else gain(name) / shape[-1] ** 0.5
        if name.endswith("correction_bias"):
            yield Tensor(name, "F32", shape, deviation=0.02)
        elif len(shape) == 1:
            yield Tensor(name, "BF16", shape, mean=1, deviation=0.1)
        elif not is_projection(name) or ".layers.0." in name or "shared_experts" in name:
            yield Tensor(name, "BF16", shape, deviation=deviation)
        else:
            rows, columns = shape
            scale = deviation / CODE_DEVIATION
            yield Tensor(f"{name}_packed", "I32", (rows, columns // 8))
            yield Tensor(f"{name}_scale", "BF16", (rows, columns // GROUP), mean=scale, deviation=scale / 5)
            yield Tensor(f"{name}_shape", "I64", (2,), exact=np.array(shape, np.int64).tobytes())


@functools.cache
def ring(dtype: str, mean: float, deviation: float) -> memoryview:
    random = np.random.RandomState(0)
    if dtype == "I32":
        return memoryview(pack(np.rint(8 + centred(random, (RING_VALUES, 8), CODE_DEVIATION)), 4).tobytes())
    return memoryview(narrow(mean + centred(random, RING_VALUES, deviation), dtype).tobytes())


def write_tensor(file: BinaryIO, tensor: Tensor, first_value: int) -> None:
    if tensor.exact:
        file.write(tensor.exact)
        return
    values = ring(tensor.dtype, tensor.mean, tensor.deviation)
    start, left = first_value * DTYPE_BYTES[tensor.dtype], tensor.size
    while left:
        left -= file.write(values[start : start + left])
        start = 0


def write_shard(path: Path, tensors: list[Tensor], starts: dict[str, int]) -> None:
    # Widest types first, as the safetensors library does, which keeps every tensor aligned.
    tensors = sorted(tensors, key=lambda tensor: (-DTYPE_BYTES[tensor.dtype], tensor.name))
    with open(path, "wb") as file:
        file.write(file_header((tensor.name, tensor.dtype, tensor.shape) for tensor in tensors))
        for tensor in tensors:
            write_tensor(file, tensor, starts[tensor.name])


def write_weights(folder: Path, tensors: list[Tensor]) -> None:
    shards: list[list[Tensor]] = [[]]
    filled = 0
    for tensor in tensors:
        if filled + tensor.size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.size
    files = {f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)}
    order = np.random.RandomState(1).permutation(RING_VALUES)
    starts = {tensor.name: int(order[i]) for i, tensor in enumerate(tensors)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: write_shard(folder / file, files[file], starts), files))
    # Last, so that a folder with an index is complete.
    index = {
        "metadata": {"total_size": sum(tensor.size for tensor in tensors)},
        "weight_map": {tensor.name: file for file, shard in files.items() for tensor in shard},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("folder", type=Path, help="new or empty")
    parser.add_argument("--layers", type=int, help="instead of the real number; at least 2")
    parser.add_argument("--config-only", action="store_true", help="write no weights")
    arguments = parser.parse_args()
    if arguments.model != "flash" and not arguments.config_only:
        parser.error(f"only flash has weights; pass --config-only for {arguments.model}")
    if arguments.layers is not None and arguments.layers < 2:
        parser.error("--layers must be at least 2")
    if any(arguments.folder.glob("*")):
        parser.error(f"{arguments.folder} is not empty")

    describe = MODELS[arguments.model]
    config = describe(arguments.layers) if arguments.layers else describe()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (arguments.folder / "config.json").write_text(json.dumps(config, indent=1))
    if not arguments.config_only:
        write_weights(arguments.folder, list(flash_tensors(config)))


if __name__ == "__main__":
    main()
