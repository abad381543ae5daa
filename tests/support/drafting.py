"""Generated checkpoints whose drafts are often right, and what the tests of drafts share."""

import json
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from support import families
from support.checkpoint import Checkpoint
from support.formats import BF16, CompressedTensors, Floats, Gptq
from support.minifloats import Fp8

MTP = "model.layers.2."
RECORDED_DRAFTS = Path(__file__).resolve().parents[1] / "speculation" / "recorded"

# Bytes in a shuffled ring: each is followed by the next.
RING = np.argsort(np.random.RandomState(2).random_sample(256)).tolist()
RING_SUCCESSORS = dict(pairwise([*RING, RING[0]]))

# Recorded: after each beginning of TEXT that holds the prompt, greedy drafts and some of their logits.
PROMPT = RING[100::7] + RING[:1]
TEXT = PROMPT + RING[1:181]
RECORDED_DEPTH = 3
WATCHED_TOKENS = [3, 77, 150, 231]


def predictable(family, format=BF16, choose=lambda name: None, successors=RING_SUCCESSORS, doubt=1.0, **keys):
    """A model that most likely follows each token with its successor, and by a wide margin.

    Its MTP layer sees that token too, but under so much `doubt` from the state that it is often wrong.
    Whether it is right then depends on all of its weights and inputs.
    """
    checkpoint = Checkpoint(family(num_nextn_predict_layers=1, **keys), format, choose)
    vocab, hidden = checkpoint.config["vocab_size"], checkpoint.config["hidden_size"]
    signs = np.where(np.random.RandomState(3).random_sample((vocab, hidden)) < 0.5, -1.0, 1.0)
    head = np.zeros_like(signs)
    for token, successor in successors.items():
        head[successor] += signs[token] * 8 / hidden
    join = checkpoint.weights[families.mtp_names(checkpoint.config)[1]].values
    join[:, :hidden] = np.eye(hidden) * (0.55 if doubt else 8)
    join[:, hidden:] *= 2 * doubt
    checkpoint.weights[f"{families.stem(checkpoint.config)}embed_tokens.weight"] = Floats(4 * signs, "BF16")
    checkpoint.weights["lm_head.weight"] = Floats(head, "BF16")
    return checkpoint


def silence(checkpoint):
    """Makes an unquantized model's logits depend on the last token alone, whatever the batch."""
    for name, weight in checkpoint.weights.items():
        if re.search("o_proj|down_proj", name) and not name.startswith(MTP):
            weight.values[:] = 0
    return checkpoint


def in_mtp(format):
    return lambda name: format if name.startswith(MTP) and "_proj" in name and "eh_proj" not in name else None


DRAFT_CASES = {
    "gptq-bf16": lambda: predictable(families.glm4_moe, Gptq(), in_mtp(BF16)),
    "lite-packed": lambda: predictable(families.glm4_moe_lite, CompressedTensors(symmetric=False)),
    "lite-bf16-fp8": lambda: predictable(families.glm4_moe_lite, BF16, in_mtp(Fp8("channel"))),
    "qwen3_5": lambda: predictable(families.qwen3_5),
    "qwen3_5_moe": lambda: predictable(families.qwen3_5_moe, Gptq()),
    "glm5_next": lambda: predictable(families.glm5_next),
}


AUTO = ["--spec-method", "auto"]
NO_DRAFTS = ["--spec-method", "none"]


def speculate(method, drafts, **keys):
    return ["--speculative-config", json.dumps({"method": method, "num_speculative_tokens": drafts, **keys})]


def estimated_gain(server):
    """How many times as fast its decoding has been as without drafts, by the plan's costs."""
    found = dict(
        re.findall(r"^vllm:spec_decode_estimated_(\w+)_total\{.*\} (.+)$", server.get("/metrics").text, re.M)
    )
    return float(found["plain_seconds"]) / float(found["seconds"])


class Counts:
    """Runs of drafts verified, their tokens, and those accepted at each position."""

    def __init__(self, runs=0, drafted=0, by_position=()):
        self.runs, self.drafted, self.by_position = runs, drafted, list(by_position)

    @classmethod
    def of(cls, server):
        found = re.findall(
            r"^vllm:spec_decode_num_(\w+)_total\{.*\} (\d+)$", server.get("/metrics").text, re.M
        )
        totals = {name: int(value) for name, value in found}
        by_position = [int(value) for name, value in found if name == "accepted_tokens_per_pos"]
        assert totals["accepted_tokens"] == sum(by_position)
        return cls(totals["drafts"], totals["draft_tokens"], by_position)

    @classmethod
    def replayed(cls, replies, depth, drafts_after):
        """What must come of `replies`, each (tokens, prompt length, tokens asked for). The last step of a
        reply counts in full, so the tokens must go on past it."""
        counts = cls(by_position=[0] * depth)
        for tokens, prompt, count in replies:
            length = prompt + 1
            while length < prompt + count:
                drafts = drafts_after(tokens[:length])[:depth]
                counts.runs += bool(drafts)
                counts.drafted += len(drafts)
                for position, draft in enumerate(drafts):
                    if draft != tokens[length]:
                        break
                    counts.by_position[position] += 1
                    length += 1
                length += 1
        return counts

    def __sub__(self, other):
        by_position = [a - b for a, b in zip(self.by_position, other.by_position, strict=True)]
        return Counts(self.runs - other.runs, self.drafted - other.drafted, by_position)

    @property
    def acceptance(self):
        return sum(self.by_position) / self.drafted

    @property
    def rates(self):
        return [count / self.runs for count in self.by_position]
