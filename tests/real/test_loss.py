"""nibble perplexity against transformers' loss, on real weights."""

import json
import math
import subprocess

import pytest
from support.server import BINARY, ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def test_perplexity_is_that_of_transformers(hub_model):
    text = ROOT / "LICENSE"
    tokens = transformers.AutoTokenizer.from_pretrained(hub_model)(text.read_text()).input_ids[:1024]
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_model, dtype=torch.float32)
    pieces = torch.tensor(tokens).reshape(2, 512)
    with torch.no_grad():
        expected = math.exp(model(pieces, labels=pieces).loss)

    flags = [
        "--device",
        "cpu",
        "--cpu-isa",
        "plain",
        "--context-len",
        "512",
        "--max-tokens",
        "1024",
        "--json",
    ]
    found = json.loads(subprocess.check_output([BINARY, "perplexity", hub_model, "--text", text, *flags]))
    assert found["tokens"] == 1022
    assert found["perplexity"]["value"] == pytest.approx(expected, rel=1e-3)
