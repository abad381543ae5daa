"""Writes safetensors files. numpy lacks two of their types: uint16 stands for BF16, and raw bytes for FP8."""

import json
import math

import numpy as np

E4M3 = np.dtype("V1")
DTYPE_NAMES = {
    E4M3: "F8_E4M3",
    np.dtype("uint16"): "BF16",
    np.dtype("float16"): "F16",
    np.dtype("float32"): "F32",
    np.dtype("float64"): "F64",
    np.dtype("int8"): "I8",
    np.dtype("uint8"): "U8",
    np.dtype("int32"): "I32",
    np.dtype("int64"): "I64",
}
DTYPE_BYTES = {name: dtype.itemsize for dtype, name in DTYPE_NAMES.items()}


def narrow(values, dtype):
    """Floats as they are stored in BF16, F16 or F32, rounded to nearest even."""
    values = np.ascontiguousarray(values, np.float32)
    if dtype == "BF16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    return values.astype({"F16": np.float16, "F32": np.float32}[dtype])


def widen(stored):
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def file_header(entries):
    """The bytes before the data of tensors given as (name, dtype name, shape), stored in that order."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, dtype, shape in entries:
        end = offset + math.prod(shape) * DTYPE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_safetensors(path, tensors):
    # Widest types first, as the safetensors library does, which keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    with open(path, "wb") as file:
        file.write(file_header((n, DTYPE_NAMES[tensors[n].dtype], tensors[n].shape) for n in names))
        for name in names:
            file.write(tensors[name].tobytes())
