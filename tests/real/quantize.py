"""Quantizes a model with a real tool, and records what transformers makes of the result.

    python tests/real/quantize.py RECIPE SOURCE FOLDER

Each recipe gets a process of its own, because the tools patch transformers as they are imported.
"""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP = 64  # the largest that divides the model's width of 576

# Enough for the tools to run, though not for a good model: on a CPU, each token costs AWQ seconds.
CALIBRATION = (
    "A lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a book. "
    "To find the median, sort the numbers and take the middle one.\n"
    "def area(radius):\n    return 3.14159 * radius ** 2"
)

TEXT = (
    "Rivers begin as rain or melting snow in high country. Small streams join to make larger ones, and the "
    "water carries sand and stones downhill. Where the land flattens, a river slows and drops its load, "
    "which is why the soil of a flood plain is so rich. People have farmed such plains for centuries, and "
    "many of the world's oldest cities stand beside a river.\n\n"
    "def fibonacci(n):\n    a, b = 0, 1\n    for _ in range(n):\n        a, b = b, a + b\n    return a\n\n"
    "The capital of France is Paris, and the capital of Japan is Tokyo. Water boils at 100 degrees Celsius."
)


def with_llm_compressor(source, folder, scheme):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights.group_size = GROUP
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(model, recipe=QuantizationModifier(config_groups={"group_0": group}, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def with_gptqmodel(source, folder, **settings):
    # Its default on two processors is one worker, which it then refuses as too few.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=GROUP, offload_to_disk=False, **settings)
    model = GPTQModel.load(source, config)
    model.quantize([dict(AutoTokenizer.from_pretrained(source)(CALIBRATION))])
    model.save(str(folder))


RECIPES = {
    "llm-compressor-symmetric": lambda *paths: with_llm_compressor(*paths, "W4A16"),
    "llm-compressor-asymmetric": lambda *paths: with_llm_compressor(*paths, "W4A16_ASYM"),
    "gptqmodel-gptq": lambda *paths: with_gptqmodel(*paths, desc_act=True),
    "gptqmodel-awq": lambda *paths: with_gptqmodel(*paths, quant_method="awq", format="gemm", sym=False),
}


def record(source, folder):
    tokens = torch.tensor(AutoTokenizer.from_pretrained(source)(TEXT)["input_ids"])
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, device_map="cpu")
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, :-1]
    logprobs = logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    expected = {"text": TEXT, "tokens": tokens.tolist(), "logprobs": logprobs.tolist()}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    recipe, source, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    folder.mkdir(parents=True, exist_ok=True)
    if recipe == "unquantized":
        record(source, folder)
    else:
        RECIPES[recipe](source, folder)
        record(folder, folder)
