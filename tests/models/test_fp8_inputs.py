"""--quantize-activations, against a model of one MLP that numpy computes."""

import numpy as np
import pytest
from support import families
from support.checkpoint import Checkpoint
from support.formats import Floats, Gptq
from support.logprobs import distance
from support.minifloats import E4M3_LARGEST, E4M3_VALUES, Fp8
from support.server import Server

TOKENS = [(37 * i * i + 11 * i) % 251 for i in range(1024)]


def rounded(x):
    """Each row to the nearest E4M3 values, under a scale that takes its largest to the largest of those."""
    sizes = E4M3_VALUES[: E4M3_LARGEST + 1].astype(float)
    scales = np.abs(x).max(axis=1, keepdims=True) / sizes[-1]
    return np.sign(x) * scales * sizes[np.searchsorted((sizes[1:] + sizes[:-1]) / 2, np.abs(x) / scales)]


def logprobs(checkpoint, tokens, prepare):
    weights = {name.split(".")[-2]: w.astype(float) for name, w in checkpoint.dequantized().items()}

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
    "format", [Gptq(group=128, symmetric=False, scale_dtype="BF16"), Fp8("block", scale_dtype="BF16")]
)
def test_long_prompts_are_rounded_row_by_row_and_short_ones_are_not(tmp_path, device, format):
    if device == "cpu":
        pytest.skip("the vector instruction sets round again")
    config = families.llama(num_hidden_layers=1, tie_word_embeddings=False, max_position_embeddings=2048)
    checkpoint = Checkpoint(config, format)
    silent = np.zeros(config["hidden_size"], np.float32)
    checkpoint.weights["model.layers.0.input_layernorm.weight"] = Floats(silent, "BF16")  # attention adds 0
    exact, narrow = (logprobs(checkpoint, TOKENS, prepare) for prepare in (np.array, rounded))
    tolerance = distance(exact, narrow) * (0.02 if device == "plain" else 0.5)
    with Server(checkpoint.write(tmp_path), "--quantize-activations", 8, device=device) as server:
        assert distance(server.score(TOKENS)[-1023:], narrow) < tolerance
        assert distance(server.score(TOKENS[:401])[-400:], exact[:400]) < tolerance
