"""--quantize-activations, against a model of one MLP that numpy computes."""

import numpy as np
import pytest
from support import families
from support.checkpoint import Checkpoint
from support.formats import Codes, Floats, Gptq
from support.logprobs import distance
from support.minifloats import E4M3_LARGEST, E4M3_VALUES, Fp8, Minifloats, Nvfp4, nearest_codes
from support.safetensors_file import narrow, widen
from support.server import Server

TOKENS = [(37 * i * i + 11 * i) % 251 for i in range(1024)]


def to_e4m3(x):
    sizes = E4M3_VALUES[: E4M3_LARGEST + 1].astype(float)
    return np.sign(x) * sizes[nearest_codes(sizes, np.abs(x))]


def rounded(x):
    """Each row to the nearest E4M3 values, under a scale that takes its largest to the largest of those."""
    scales = np.abs(x).max(axis=1, keepdims=True) / E4M3_VALUES[E4M3_LARGEST]
    return scales * to_e4m3(x / scales)


def rounded_weights(matrix):
    """Integer codes go to E4M3 before their scales, and FP4 ones after theirs, which are BF16 by then."""
    if isinstance(matrix, Codes):
        codes = to_e4m3(matrix.codes - matrix.zeros[:, matrix.groups])
        return codes * widen(narrow(matrix.scales, "BF16"))[:, matrix.groups]
    if not isinstance(matrix, Minifloats) or not isinstance(matrix.format, Nvfp4):
        return matrix.dequantize()
    scales = E4M3_VALUES[matrix.stored["weight_scale"].view(np.uint8)] * matrix.stored["weight_scale_2"]
    codes = np.rint(2 * matrix.dequantize() / scales.repeat(16, 1)) / 2
    significands, exponents = np.frexp(codes * widen(narrow(scales, "BF16")).repeat(16, 1))
    return np.ldexp(to_e4m3(significands), exponents)


def logprobs(checkpoint, tokens, prepare, dequantize):
    weights = {name.split(".")[-2]: dequantize(w).astype(float) for name, w in checkpoint.weights.items()}

    def normed(x, name):
        squares = np.mean(x * x, axis=1, keepdims=True)
        return x / np.sqrt(squares + checkpoint.config["rms_norm_eps"]) * weights[name]

    x = weights["embed_tokens"][tokens[:-1]]
    inputs = prepare(normed(x, "post_attention_layernorm"))
    gates = inputs @ weights["gate_proj"].T
    x += prepare(gates / (1 + np.exp(-gates)) * (inputs @ weights["up_proj"].T)) @ weights["down_proj"].T
    logits = normed(x, "norm") @ weights["lm_head"].T
    return logits[np.arange(len(x)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1))


@pytest.mark.parametrize(
    "format",
    [
        Gptq(group=128, symmetric=False, scale_dtype="BF16"),
        Fp8("block", scale_dtype="BF16"),
        Gptq(bits=8, group=-1, symmetric=False, scale_dtype="BF16"),
        Nvfp4("modelopt"),
    ],
)
def test_long_prompts_are_rounded_row_by_row_and_short_ones_are_not(tmp_path, device, format):
    if device == "cpu":
        pytest.skip("the vector instruction sets round again")
    config = families.llama(num_hidden_layers=1, tie_word_embeddings=False, max_position_embeddings=2048)
    checkpoint = Checkpoint(config, format)
    silent = np.zeros(config["hidden_size"], np.float32)
    checkpoint.weights["model.layers.0.input_layernorm.weight"] = Floats(silent, "BF16")  # attention adds 0
    exact = logprobs(checkpoint, TOKENS, np.array, lambda matrix: matrix.dequantize())
    in_fp8 = logprobs(checkpoint, TOKENS, rounded, rounded_weights)
    tolerance = distance(exact, in_fp8) * (0.02 if device == "plain" else 0.5)
    with Server(checkpoint.write(tmp_path), "--quantize-activations", 8, device=device) as server:
        assert distance(server.score(TOKENS)[-1023:], in_fp8) < tolerance
        assert distance(server.score(TOKENS[:401])[-400:], exact[:400]) < tolerance
