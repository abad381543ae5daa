"""Records transformers' logprobs for the generated checkpoints that tests/models serves.

    PYTHONPATH=tests python tools/record_models.py [CASE...]

Needs torch and transformers. Each case runs in FP32 on its dequantized weights. How far transformers' own
BF16 run lies from that is recorded too, as the yardstick for the tests' tolerances.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from support.cases import CASES, RECORDED, fingerprint
from support.logprobs import distance


def score(folder: Path, tokens: list[int], dtype: torch.dtype) -> torch.Tensor:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    mtp_layer = f"model.layers.{model.config.num_hidden_layers}."
    unread = [name for name in report["unexpected_keys"] if not name.startswith(mtp_layer)]
    if unread or report["missing_keys"]:
        raise SystemExit(f"transformers does not read this checkpoint as it was meant: {report}")
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logits = model(ids[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def record(name: str) -> None:
    tokens, checkpoint = CASES[name].tokens, CASES[name].build()
    checkpoint.config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = checkpoint.write(Path(scratch), tensors=checkpoint.dequantized())
        exact, rounded = (score(folder, tokens, dtype) for dtype in (torch.float32, torch.bfloat16))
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
