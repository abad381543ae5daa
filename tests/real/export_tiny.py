"""Exports a tiny generated model with a real tool, and records the logprobs that the tool's own model gives.

    python tests/real/export_tiny.py RECIPE SOURCE FOLDER

As in quantize.py, each recipe gets a process of its own.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = [(37 * i * i + 11 * i) % 256 for i in range(96)]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")


def logprobs(model):
    tokens = torch.tensor(TOKENS)
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()


def with_auto_round(source, folder, packing, **settings):
    from auto_round import AutoRound

    tool = AutoRound(str(source), iters=0, disable_opt_rtn=True, group_size=32, device_map="cpu", **settings)
    _, saved = tool.quantize_and_save(str(folder / "export"), format=packing)
    for file in Path(saved[0] if isinstance(saved, list) else saved).iterdir():
        file.rename(folder / file.name)
    return logprobs(load(folder))


def with_model_optimizer(source, folder):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = quantization.quantize(load(source), quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, logprobs)
    expected = logprobs(model)
    export_hf_checkpoint(model, export_dir=folder)
    return expected


def with_llm_compressor(source, folder, recipe, **calibration):
    from llmcompressor import oneshot

    model = load(source)
    oneshot(model, recipe=recipe, processor=AutoTokenizer.from_pretrained(source), **calibration)
    model.save_pretrained(folder, save_compressed=True)


def with_rotations(source, folder):
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SpinQuantModifier

    rotate = SpinQuantModifier(rotations=["R1", "R2"], transform_type="hadamard")
    quantize = QuantizationModifier(targets="Linear", scheme="W8A16", ignore=["lm_head"])
    with_llm_compressor(source, folder, [rotate, quantize], pipeline="datafree")
    return logprobs(load(folder))


def with_mxfp8(source, folder):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    quantize = QuantizationModifier(targets="Linear", scheme="MXFP8A16", ignore=["lm_head"])
    with_llm_compressor(source, folder, quantize, pipeline="datafree")
    # The first run decompresses the weights to BF16, which holds them exactly.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cpu")
    logprobs(model)
    return logprobs(torch.nn.Module.float(model))


def with_cache_scales(source, folder):
    from datasets import Dataset
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    data = Dataset.from_dict({"input_ids": [TOKENS], "attention_mask": [[1] * len(TOKENS)]})
    recipe = QuantizationModifier(kv_cache_scheme=scheme)
    with_llm_compressor(source, folder, recipe, dataset=data, num_calibration_samples=1, pipeline="basic")
    return logprobs(load(source))


MIXED = {"model.layers.0.self_attn.q_proj": {"bits": 8}, "o_proj": {"bits": 16}}
RECIPES = {
    "auto-round": lambda *paths: with_auto_round(*paths, "auto_round"),
    "auto-round-asymmetric": lambda *paths: with_auto_round(*paths, "auto_round", sym=False),
    "auto-round-gptq-mixed": lambda *paths: with_auto_round(
        *paths, "auto_round:auto_gptq", layer_config=MIXED
    ),
    "auto-round-gptqmodel": lambda *paths: with_auto_round(*paths, "auto_round:gptqmodel", sym=False),
    "auto-round-awq": lambda *paths: with_auto_round(*paths, "auto_round:auto_awq", sym=False),
    "model-optimizer-blocks": with_model_optimizer,
    "folded-rotations": with_rotations,
    "mxfp8": with_mxfp8,
    "cache-scales": with_cache_scales,
}

if __name__ == "__main__":
    recipe, source, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    folder.mkdir(parents=True, exist_ok=True)
    expected = {"tokens": TOKENS, "logprobs": RECIPES[recipe](source, folder)}
    (folder / "expected.json").write_text(json.dumps(expected))
