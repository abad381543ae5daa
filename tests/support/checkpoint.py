"""Tiny seeded checkpoints.

    Checkpoint(families.llama(), Gptq(bits=8)).write(folder)

To make a special or a broken one, change `config` or `weights` before writing, or pass changed `tensors()`.
"""

import json
import zlib

import numpy as np

from support.families import as_stored, is_qwen3_5, is_tied, model_shapes, stem
from support.formats import BF16, Floats, Plain, centred
from support.safetensors_file import write_safetensors
from support.tokenizer import CHAT_TEMPLATE, write_tokenizer

# Logits with this deviation make a wrong weight move logprobs far more than 16-bit rounding does.
LOGIT_DEVIATION = 2.0
# Without it, attention over a long context is nearly a plain mean, and hides faults in keys and positions.
QUERY_GAIN = 1.5
# With it, a recurrent state remembers some tens of tokens.
DECAY_BIAS = -3.0


def is_projection(name):
    """Whether quantizers usually pack this tensor: all matrices but embeddings, heads and routers."""
    return "_proj" in name and name.endswith(".weight") and "eh_proj" not in name


def stack_experts(tensors, module):
    """The same tensors, but the experts of `module` are two stacks, as transformers 5 holds them."""
    count = sum(name.startswith(f"{module}.") for name in tensors) // 3
    gate, up, down = (
        np.stack([tensors[f"{module}.{expert}.{part}_proj.weight"] for expert in range(count)])
        for part in ("gate", "up", "down")
    )
    others = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{module}.")}
    return others | {f"{module}.gate_up_proj": np.concatenate([gate, up], 1), f"{module}.down_proj": down}


def write_config(folder, config):
    """Returns the folder. With nothing else in it, that serves `inspect` and --load-format dummy."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


class Checkpoint:
    """`format` is that of the projections, and is described in config.json. `choose(name)` may return another
    format for any matrix, or None. A tensor's values depend only on its name, shape and format.
    """

    def __init__(self, config, format=BF16, choose=lambda name: None):
        self.config = dict(config)
        if format.config():
            self.config["quantization_config"] = format.config()
        plain = Plain("F16" if config.get("dtype", config.get("torch_dtype")) == "float16" else "BF16")
        self.weights = {}
        for name, shape in model_shapes(config):
            random = np.random.RandomState(zlib.crc32(name.encode()))
            if len(shape) == 2:
                chosen = choose(name) or (format if is_projection(name) else plain)
                self.weights[name] = chosen.draw(random, shape, self._deviation(name, shape[1]))
            elif name.endswith("correction_bias"):
                self.weights[name] = Floats(centred(random, shape, 0.15), "F32")
            else:
                spread = 1.0 if name.endswith("A_log") else 0.25
                self.weights[name] = Floats(centred(random, shape, spread) + self._mean(name), plain.dtype)

    def _mean(self, name):
        if name.endswith("dt_bias"):
            return DECAY_BIAS
        if ".hc_" in name and name.endswith("scale"):
            return 1.0
        if "norm" not in name or name.endswith("k_norm.bias"):
            return 0.0
        adds_one = is_qwen3_5(self.config) and "linear_attn.norm" not in name
        return (QUERY_GAIN if "q_norm" in name else 1.0) - adds_one

    def _deviation(self, name, columns):
        """Matrices keep the size of their input, so that every branch counts in the result."""
        if name == (f"{stem(self.config)}embed_tokens.weight" if is_tied(self.config) else "lm_head.weight"):
            return LOGIT_DEVIATION / self.config.get("logit_scale", 1) / columns**0.5
        if "embed_tokens" in name or name.endswith("_ape"):
            return 1.0
        if "q_proj" in name or "q_b_proj" in name:
            return QUERY_GAIN / columns**0.5
        # Rounding can tip a router's choice. Smaller routed experts keep the cost of that within bounds.
        return (0.5 if ".experts." in name and "down_proj" in name else 1.0) / columns**0.5

    def dequantized(self):
        """The exact weights in FP32, under the names of an unquantized checkpoint."""
        return {name: weight.dequantize() for name, weight in self.weights.items()}

    def tensors(self):
        """The tensors as they go to disk."""
        return {key: t for name, weight in self.weights.items() for key, t in weight.tensors(name).items()}

    def write(self, folder, shards=1, tensors=None, chat_template=CHAT_TEMPLATE):
        """Writes config, tokenizer and weights, and returns the folder."""
        write_config(folder, as_stored(self.config))
        write_tokenizer(folder, chat_template)
        tensors = self.tensors() if tensors is None else tensors
        if shards == 1:
            write_safetensors(folder / "model.safetensors", tensors)
            return folder
        # Tensors are dealt out in turn, so even the parts of one matrix lie in different files.
        files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        homes = {name: files[i % shards] for i, name in enumerate(tensors)}
        for file in files:
            write_safetensors(folder / file, {name: t for name, t in tensors.items() if homes[name] == file})
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": homes})
        )
        return folder
