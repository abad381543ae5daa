"""Compares ways to round activations, in transformers: nibble's, and those that checkpoints declare.

    .venv-real/bin/python bench/input_scales.py MODEL --text FILE --calibration OTHER_FILE

nibble rounds to FP8 with each token's own scale. FP8 checkpoints with static scales declare each projection's
largest input on a calibration text, over 448, and larger inputs are clipped. W8A8 checkpoints declare INT8
with each token's own scale, and NVFP4 ones FP4 in groups of 16. The weights stay as they are.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

FP8_LARGEST = 448.0
PIECE_TOKENS = 1024

Rounding = Callable[[str, torch.Tensor], torch.Tensor]  # Of a projection's name and its input.


def round_to_fp8(x: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    scale = peak / FP8_LARGEST
    return (x / scale).clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).float() * scale


def round_to_int8(x: torch.Tensor) -> torch.Tensor:
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def round_to_nvfp4(x: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    groups = x.unflatten(-1, (-1, 16))
    scales = (round_to_fp8(groups.abs().amax(-1, keepdim=True), peak) / sizes[-1]).clamp(min=1e-20)
    codes = torch.bucketize(groups.abs() / scales, (sizes[1:] + sizes[:-1]) / 2)
    return (groups.sign() * sizes[codes] * scales).flatten(-2)


def logprobs(model: Any, tokens: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    def hook(name: str, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return rounding(name, inputs[0])

    projections = [(name, module) for name, module in model.named_modules() if name.endswith("_proj")]
    hooks = [module.register_forward_pre_hook(partial(hook, name)) for name, module in projections]
    scores = []
    for piece in tokens.split(PIECE_TOKENS):
        logits = model(piece[None]).logits[0, :-1]
        scores.append(logits.log_softmax(-1).gather(1, piece[1:, None])[:, 0])
    for handle in hooks:
        handle.remove()
    return torch.cat(scores)


def calibrate(model: Any, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    peaks: dict[str, torch.Tensor] = {}

    def observe(name: str, x: torch.Tensor) -> torch.Tensor:
        peaks[name] = x.abs().max().clamp(min=peaks.get(name, 0))
        return x

    logprobs(model, tokens, observe)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text, calibration = (
        torch.tensor(tokenizer.encode(path.read_text(encoding="utf-8-sig")))
        for path in (options.text, options.calibration)
    )
    peaks = calibrate(model, calibration)
    exact = logprobs(model, text, lambda _, x: x)
    roundings: dict[str, Rounding] = {
        "FP8, each token's own": lambda _, x: round_to_fp8(x, x.abs().amax(-1, keepdim=True)),
        "FP8, calibrated": lambda name, x: round_to_fp8(x, peaks[name]),
        "INT8, each token's own": lambda _, x: round_to_int8(x),
        "NVFP4, calibrated": lambda name, x: round_to_nvfp4(x, peaks[name]),
    }
    print("| Scales | Mean distance | Perplexity |\n|---|---|---|")
    for name, rounding in roundings.items():
        loss = exact - logprobs(model, text, rounding)
        error = loss.std() / len(loss) ** 0.5
        print(f"| {name} | {loss.abs().mean():.3f} | {loss.mean().expm1():+.1%} ± {error:.1%} |", flush=True)


if __name__ == "__main__":
    main()
