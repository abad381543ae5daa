"""FP8, MXFP8 and NVFP4, drawn like the integer formats of formats.py."""

from dataclasses import dataclass

import numpy as np

from support.safetensors_file import E4M3, narrow, widen


def minifloat_values(exponent_bits, mantissa_bits):
    """The value of each code of a format with a sign, subnormals and no infinities."""
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3_VALUES = minifloat_values(4, 3)  # but for 0x7F and 0xFF, which are NaN and are never drawn
E2M1_VALUES = minifloat_values(2, 1)
E4M3_LARGEST = 0x7E


def nearest_codes(sizes, values):
    """For each value, the index of the nearest of the ascending sizes; of two, the even one."""
    middles = (sizes[1:].astype(float) + sizes[:-1]) / 2
    below, above = np.searchsorted(middles, values), np.searchsorted(middles, values, side="right")
    return np.where(below % 2, above, below).astype(np.uint8)


def compressed_tensors_config(format, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


@dataclass
class Minifloats:
    """A matrix as its tensors, by suffix."""

    format: "Fp8 | Mxfp8 | Nvfp4"
    stored: dict[str, np.ndarray]

    def dequantize(self):
        return self.format.decode(self.stored)

    def tensors(self, name):
        return {f"{name.removesuffix('.weight')}.{suffix}": tensor for suffix, tensor in self.stored.items()}


@dataclass(frozen=True)
class Fp8:
    strategy: str  # tensor, channel or block
    method: str = "fp8"  # or compressed-tensors
    scale_dtype: str = "F32"

    @property
    def scale_name(self):
        return "weight_scale_inv" if (self.method, self.strategy) == ("fp8", "block") else "weight_scale"

    def extent(self, shape):
        """The rows and columns that share a scale."""
        return {"tensor": shape, "channel": (1, shape[1]), "block": (128, 128)}[self.strategy]

    def draw(self, random, shape, deviation):
        # Mostly the top binades, as a quantizer leaves them, with a tail that reaches every code.
        codes = E4M3_LARGEST - (random.random_sample(shape) ** 2 * (E4M3_LARGEST + 1)).astype(np.uint8)
        codes[random.random_sample(shape) < 0.5] |= 0x80
        grid = [-(-size // step) for size, step in zip(shape, self.extent(shape), strict=True)]
        scales = (0.5 + random.random_sample(grid)) * (deviation / 200)
        if self.strategy == "tensor":
            grid = [] if self.method == "fp8" else [1]
        stored = {
            "weight": codes.view(E4M3),
            self.scale_name: narrow(scales, self.scale_dtype).reshape(grid),
            "input_scale": np.array(0.03, np.float32),  # which a weight-only engine must pass over
        }
        return Minifloats(self, stored)

    def decode(self, stored):
        codes = stored["weight"].view(np.uint8)
        (rows, columns), (height, width) = np.indices(codes.shape), self.extent(codes.shape)
        scales = widen(np.atleast_2d(stored[self.scale_name]))
        return E4M3_VALUES[codes] * scales[rows // height, columns // width]

    def config(self):
        block = [128, 128] if self.strategy == "block" else None
        if self.method == "fp8":
            return {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
        return compressed_tensors_config(
            "float-quantized", num_bits=8, strategy=self.strategy, block_structure=block
        )


@dataclass(frozen=True)
class Mxfp8:
    def draw(self, random, shape, deviation):
        codes = Fp8("tensor").draw(random, shape, deviation).stored["weight"]
        powers = np.log2(deviation / 200) + 2 * random.random_sample((shape[0], shape[1] // 32)) - 0.5
        scales = (127 + powers).astype(np.uint8)
        # What a quantizer leaves of a group of zeros.
        codes.view(np.uint8)[0, :32], scales[0, 0] = 0, 0
        return Minifloats(self, {"weight": codes, "weight_scale": scales})

    def decode(self, stored):
        powers = stored["weight_scale"].astype(np.int32).repeat(32, 1) - 127
        return np.ldexp(E4M3_VALUES[stored["weight"].view(np.uint8)], powers)

    def config(self):
        return compressed_tensors_config("mxfp8-quantized", num_bits=8, strategy="group", group_size=32)


@dataclass(frozen=True)
class Nvfp4:
    method: str  # modelopt or compressed-tensors

    def draw(self, random, shape, deviation):
        rows, columns = shape
        pairs = (random.random_sample((rows, columns // 2)) * 256).astype(np.uint8)
        scales = E4M3_LARGEST - (random.random_sample((rows, columns // 16)) * 24).astype(np.uint8)
        # Every matrix has its own, so gate and up cannot share one.
        whole = (0.5 + random.random_sample()) * deviation / 700
        if self.method == "modelopt":
            stored = {"weight": pairs, "weight_scale_2": np.array(whole, np.float32)}
        else:
            stored = {"weight_packed": pairs, "weight_global_scale": np.array([1 / whole], np.float32)}
        return Minifloats(self, stored | {"weight_scale": scales.view(E4M3)})

    def decode(self, stored):
        if self.method == "modelopt":
            pairs, whole = stored["weight"], stored["weight_scale_2"]
        else:
            pairs, whole = stored["weight_packed"], 1 / stored["weight_global_scale"]
        codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(len(pairs), -1)
        return E2M1_VALUES[codes] * E4M3_VALUES[stored["weight_scale"].view(np.uint8)].repeat(16, 1) * whole

    def config(self):
        if self.method == "modelopt":
            return {
                "quant_method": "modelopt",
                "quant_algo": "NVFP4",
                "group_size": 16,
                "ignore": ["lm_head"],
            }
        return compressed_tensors_config(
            "nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16
        )
