"""Records transformers' logprobs for the generated checkpoints that tests/models serves.

    PYTHONPATH=tests python tools/record_models.py [CASE...]

Needs torch, transformers and compressed-tensors. Each case runs in FP32 on its dequantized weights, which for
FP8 and NVFP4 come from compressed-tensors. How far transformers' own BF16 run lies from that is recorded too,
as the yardstick for the tests' tolerances.
"""

import argparse
import json

import torch
import transformers
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, dequantize
from support.cases import CASES, RECORDED, fingerprint
from support.logprobs import distance
from support.minifloats import Fp8, Minifloats, Mxfp8
from support.oracle import load_model


def decode(matrix: Minifloats) -> torch.Tensor:
    """The weights that torch and compressed-tensors read from a matrix's stored bytes."""

    def load(*suffixes: str) -> torch.Tensor:
        (array,) = (matrix.stored[suffix] for suffix in suffixes if suffix in matrix.stored)
        types = {"void8": torch.float8_e4m3fn, "uint16": torch.bfloat16}
        dtype = types.get(array.dtype.name) or getattr(torch, array.dtype.name)
        return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).reshape(array.shape)

    codes, scales = load("weight", "weight_packed"), load("weight_scale", "weight_scale_inv").float()
    if isinstance(matrix.format, Mxfp8):
        args = QuantizationArgs(num_bits=8, type="float", strategy="group", group_size=32)
        scales = decompress_mx_scale(load("weight_scale")).float()
        return dequantize(codes.float(), scales, args=args, dtype=torch.float32)
    if isinstance(matrix.format, Fp8):
        block = [128, 128] if matrix.format.strategy == "block" else None
        args = QuantizationArgs(
            num_bits=8, type="float", strategy=matrix.format.strategy, block_structure=block
        )
        return dequantize(codes.float(), scales, args=args, dtype=torch.float32)
    whole = load("weight_global_scale") if "weight_packed" in matrix.stored else 1 / load("weight_scale_2")
    values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], dtype=torch.float32)
    args = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)
    return dequantize(values, scales, args=args, dtype=torch.float32, global_scale=whole)


def score(model: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logits = model(ids[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def record(name: str) -> None:
    tokens, checkpoint = CASES[name].tokens, CASES[name].build()
    checkpoint.config.pop("quantization_config", None)
    tensors = checkpoint.dequantized()
    for key, matrix in checkpoint.weights.items():
        if isinstance(matrix, Minifloats):
            theirs = decode(matrix)
            torch.testing.assert_close(torch.from_numpy(tensors[key]), theirs, rtol=1e-6, atol=0)
            tensors[key] = theirs.numpy()
    exact, rounded = (
        score(load_model(checkpoint, tensors, dtype), tokens) for dtype in (torch.float32, torch.bfloat16)
    )
    if CASES[name].repeats:
        exact, rounded = exact[-100:], rounded[-100:]
    recording = {
        "transformers": transformers.__version__,
        "fingerprint": fingerprint(checkpoint, tokens),
        "bf16_distance": round(distance(rounded.tolist(), exact.tolist()), 4),
        "logprobs": [round(value, 4) for value in exact.tolist()],
    }
    (RECORDED / f"{name}.json").write_text(json.dumps(recording, separators=(",", ":")) + "\n")
    print(f"{name:32} BF16 differs by {recording['bf16_distance']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="default: all")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in parser.parse_args().cases:
        record(name)


if __name__ == "__main__":
    main()
