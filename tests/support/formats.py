"""Weight formats. Each draws a random matrix, and gives its tensors and its entry in config.json.

Codes, zero points and scales are drawn directly instead of quantizing floats, so every code and every zero
point occurs. Only RandomState's uniform draws are used: they are the same in every numpy, on every machine.
"""

from dataclasses import dataclass

import numpy as np

from support.safetensors_file import narrow, widen


def centred(random, shape, deviation):
    """Bell-shaped values around zero."""
    return (random.random_sample(shape) - random.random_sample(shape)) * (deviation * 6**0.5)


def pack(fields, bits):
    """Unsigned fields along the last axis as 32-bit words, the first in the lowest bits."""
    per_word = 32 // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % per_word)]).astype(np.uint32)
    shifts = np.arange(per_word, dtype=np.uint32) * np.uint32(bits)
    return np.bitwise_or.reduce(fields.reshape(len(fields), -1, per_word) << shifts, axis=2).view(np.int32)


@dataclass
class Floats:
    """A tensor of any shape that is stored as it is."""

    values: np.ndarray
    dtype: str

    def dequantize(self):
        return widen(narrow(self.values, self.dtype))

    def tensors(self, name):
        return {name: narrow(self.values, self.dtype)}


@dataclass
class Codes:
    """W[n, k] = (codes[n, k] - zeros[n, groups[k]]) * scales[n, groups[k]]"""

    format: "IntegerFormat"
    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray
    groups: np.ndarray

    def dequantize(self):
        scales = widen(narrow(self.scales, self.format.scale_dtype))
        return (self.codes - self.zeros[:, self.groups]).astype(np.float32) * scales[:, self.groups]

    def tensors(self, name):
        module = name.removesuffix(".weight")
        return {f"{module}.{suffix}": tensor for suffix, tensor in self.format.encode(self).items()}


@dataclass(frozen=True)
class Plain:
    dtype: str = "BF16"

    def draw(self, random, shape, deviation):
        return Floats(centred(random, shape, deviation), self.dtype)

    def config(self):
        return None


@dataclass(frozen=True)
class IntegerFormat:
    bits: int = 4
    group: int = 32  # -1: the whole row
    symmetric: bool = True
    reordered: bool = False  # the columns of a group are scattered over the row
    signed_scales: bool = False
    scale_dtype: str = "F16"

    def draw(self, random, shape, deviation):
        rows, columns = shape
        levels = 1 << self.bits
        groups = np.arange(columns) // (columns if self.group < 0 else self.group)
        by_group = (rows, groups[-1] + 1)
        codes = (random.random_sample(shape) * levels).astype(np.int32)
        zeros = (random.random_sample(by_group) * levels).astype(np.int32)
        scales = (0.5 + random.random_sample(by_group)) * (deviation * 12**0.5 / levels)
        if self.symmetric:
            zeros[:] = levels // 2
        else:
            scales /= 2**0.5  # the zero points vary as much as the codes
        if self.signed_scales:
            scales[random.random_sample(by_group) < 0.5] *= -1
        if self.reordered:
            groups = groups[np.argsort(random.random_sample(columns))]
        return Codes(self, codes, zeros, scales, groups)


@dataclass(frozen=True)
class Gptq(IntegerFormat):
    version: int = 1
    has_g_idx: bool = True

    def encode(self, matrix):
        zeros = pack(matrix.zeros.T, self.bits)
        if self.version == 1:
            # One is taken from every field in a single subtraction, so a zero point of 0 borrows.
            zeros = zeros - np.int32({4: 0x11111111, 8: 0x01010101}[self.bits])
        tensors = {
            "qweight": pack(matrix.codes, self.bits).T,
            "qzeros": zeros,
            "scales": narrow(matrix.scales.T, self.scale_dtype),
        }
        if self.has_g_idx:
            tensors["g_idx"] = matrix.groups.astype(np.int32)
        return tensors

    def config(self):
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if self.version == 1 else "gptq_v2",
            "bits": self.bits,
            "group_size": self.group,
            "sym": self.symmetric,
            "desc_act": self.reordered,
        }


@dataclass(frozen=True)
class Awq(IntegerFormat):
    symmetric: bool = False

    def encode(self, matrix):
        def shuffled(fields):
            eights = fields.T.reshape(fields.shape[1], -1, 8)
            return pack(eights[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(len(eights), -1), 4)

        return {
            "qweight": shuffled(matrix.codes),
            "qzeros": shuffled(matrix.zeros),
            "scales": narrow(matrix.scales.T, self.scale_dtype),
        }

    def config(self):
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": self.group,
            "zero_point": True,
        }


@dataclass(frozen=True)
class CompressedTensors(IntegerFormat):
    scale_dtype: str = "BF16"
    old_zeros: bool = False  # signed bytes, as the library wrote them before 0.9.4

    def encode(self, matrix):
        tensors = {
            "weight_packed": pack(matrix.codes, self.bits),
            "weight_scale": narrow(matrix.scales, self.scale_dtype),
            "weight_shape": np.array(matrix.codes.shape, np.int64),
        }
        if self.old_zeros:
            tensors["weight_zero_point"] = (matrix.zeros - (1 << self.bits - 1)).astype(np.int8)
        elif not self.symmetric:
            tensors["weight_zero_point"] = pack(matrix.zeros.T, self.bits).T
        if self.reordered:
            tensors["weight_g_idx"] = matrix.groups.astype(np.int32)
        return tensors

    def config(self):
        weights = {
            "type": "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "strategy": "channel" if self.group < 0 else "group",
            "group_size": None if self.group < 0 else self.group,
            "actorder": "group" if self.reordered else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                "group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}
            },
            "ignore": ["lm_head"],
        }


BF16 = Plain("BF16")
F16 = Plain("F16")
