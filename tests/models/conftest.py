import functools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.cases import CASES, RECORDED, fingerprint


@dataclass(frozen=True)
class Recording:
    """A generated checkpoint, and transformers' FP32 logprobs for all of `tokens` but the first."""

    folder: Path
    tokens: list[int]
    logprobs: list[float]
    bf16_distance: float

    def tolerance(self, device):
        """The plain path rounds nothing. The others round the cache and activations to 16 or 8 bits."""
        return 0.001 if device == "plain" else 3 * self.bf16_distance


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Gives the Recording of a case by name, writing its checkpoint once."""

    @functools.cache
    def load(name):
        case = CASES[name]
        checkpoint = case.build()
        stored = json.loads((RECORDED / f"{name}.json").read_text())
        assert stored["fingerprint"] == fingerprint(checkpoint, case.tokens), "run tools/record_models.py"
        folder = checkpoint.write(tmp_path_factory.mktemp("model"), case.shards)
        return Recording(folder, case.tokens, stored["logprobs"], stored["bf16_distance"])

    return load
