"""Records the drafts of a reference MTP layer for the generated checkpoints that tests/speculation serves.

    PYTHONPATH=tests python tools/record_drafts.py [CASE...]

Needs torch and transformers. The main model is transformers', and so is the MTP layer's decoder layer, loaded
as a model of one layer. Every draft is computed from the whole text, without a cache.
"""

import argparse
import json
from typing import Any

import numpy as np
import torch
import transformers
from support.cases import fingerprint
from support.drafting import DRAFT_CASES, PROMPT, RECORDED_DEPTH, RECORDED_DRAFTS, TEXT, WATCHED_TOKENS
from support.families import is_glm5_next, is_qwen3_5, layer_shapes, mtp_names, stem
from support.oracle import load_model


def make_one_stream(config: dict[str, Any], tensors: dict[str, Any], layer: str) -> None:
    """GLM-5.3-Flash's MTP layer is the ordinary block, as is a layer whose one stream has weights of 1."""
    config |= {"layer_types": ["indexed_attention"], "hc_mult": 1, "hc_eps": 0.0}
    for half in ("attn", "ffn"):
        tensors[f"{layer}hc_{half}_fn"] = np.zeros((3, config["hidden_size"]), np.float32)
        tensors[f"{layer}hc_{half}_scale"] = np.zeros(3, np.float32)
        tensors[f"{layer}hc_{half}_base"] = np.array([30, 0, 0], np.float32)


class Reference:
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        checkpoint = DRAFT_CASES[name]()
        checkpoint.config.pop("quantization_config", None)
        tensors = checkpoint.dequantized()
        self.main = load_model(checkpoint, tensors, dtype)
        self.eps = checkpoint.config["rms_norm_eps"]
        prefix, *names = mtp_names(checkpoint.config)
        self.join, self.embedding_norm, self.state_norm, self.head_norm = (
            torch.from_numpy(tensors[key]).to(dtype) for key in names
        )
        self.norm_offset = is_qwen3_5(checkpoint.config)
        parts = [name for name, _ in layer_shapes(checkpoint.config, checkpoint.config["num_hidden_layers"])]

        if is_qwen3_5(checkpoint.config):
            checkpoint.config |= {"num_hidden_layers": 1, "full_attention_interval": 1}
        else:
            checkpoint.config |= {
                "num_hidden_layers": 1,
                "first_k_dense_replace": 0,
                "mlp_layer_types": ["sparse"],
            }
        first = f"{stem(checkpoint.config)}layers.0."
        alone = {key: value for key, value in tensors.items() if ".layers." not in key}
        alone |= {first + name: tensors[prefix + name] for name in parts}
        if is_glm5_next(checkpoint.config):
            make_one_stream(checkpoint.config, alone, first)
        self.layer = load_model(checkpoint, alone, dtype).get_decoder()
        self.layer.norm = torch.nn.Identity()
        self.states = self.main.get_decoder()(torch.tensor([TEXT])).last_hidden_state[0]

    def norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight + self.norm_offset, self.eps)

    def logits(self, length: int, given: list[int] | None = None) -> torch.Tensor:
        """Of each draft after TEXT[:length]. Drafts are the best tokens, unless they are `given`."""
        tokens, states, rows = TEXT[1:length], self.states[: length - 1], []
        for depth in range(RECORDED_DEPTH):
            embedded = self.main.get_input_embeddings()(torch.tensor(tokens))
            joined = torch.cat(
                [self.norm(embedded, self.embedding_norm), self.norm(states, self.state_norm)], -1
            )
            last = self.layer(inputs_embeds=(joined @ self.join.T)[None]).last_hidden_state[0, -1]
            last = self.norm(last, self.head_norm)
            rows.append(self.main.lm_head(last).float())
            tokens = [*tokens, given[depth] if given else int(rows[-1].argmax())]
            states = torch.cat([states, last[None]])
        return torch.stack(rows)


def record(name: str) -> None:
    exact, rounded = Reference(name, torch.float32), Reference(name, torch.bfloat16)
    best = exact.main.lm_head(exact.states)[len(PROMPT) - 1 : -1].topk(2)
    if (
        best.indices[:, 0].tolist() != TEXT[len(PROMPT) :]
        or (best.values[:, 0] - best.values[:, 1]).min() < 1
    ):
        raise SystemExit("the main model does not write the text by a safe margin")
    drafts, logits, errors = [], [], []
    for length in range(len(PROMPT) + 1, len(TEXT) + 1):
        rows = exact.logits(length)
        drafts.append(rows.argmax(-1).tolist())
        logits.append([[round(value, 4) for value in row] for row in rows[:, WATCHED_TOKENS].tolist()])
        errors.append((rounded.logits(length, drafts[-1]) - rows).abs().mean())
    recording = {
        "transformers": transformers.__version__,
        "fingerprint": fingerprint(DRAFT_CASES[name](), TEXT),
        "bf16_distance": round(float(torch.stack(errors).mean()), 4),
        "drafts": drafts,
        "logits": logits,
    }
    (RECORDED_DRAFTS / f"{name}.json").write_text(json.dumps(recording, separators=(",", ":")) + "\n")
    right = sum(row[0] == token for row, token in zip(drafts, TEXT[len(PROMPT) + 1 :], strict=False))
    print(f"{name:16} {right} of {len(drafts)} are right; BF16 differs by {recording['bf16_distance']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(DRAFT_CASES), help="default: all")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    for name in parser.parse_args().cases:
        record(name)


if __name__ == "__main__":
    main()
