"""Tiny models, as AutoRound, Model Optimizer and llm-compressor export them, give those tools' logprobs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.logprobs import distance
from support.server import Server

AUTO_ROUND = [f"auto-round{kind}" for kind in ("", "-asymmetric", "-gptq-mixed", "-gptqmodel", "-awq")]


def export(folder, recipe, checkpoint):
    source = checkpoint.write(folder / "source")
    command = [sys.executable, Path(__file__).with_name("export_tiny.py"), recipe, source, folder / "export"]
    subprocess.run(command, check=True, cwd=folder)
    expected = json.loads((folder / "export" / "expected.json").read_text())

    def error(name, *flags):
        with Server(folder / name, "--skip-tokenizer-init", *flags, device="plain") as server:
            return distance(server.score(expected["tokens"]), expected["logprobs"])

    return error


@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        *((recipe, families.llama) for recipe in [*AUTO_ROUND, "model-optimizer-blocks", "folded-rotations"]),
        ("mxfp8", families.llama),
        ("auto-round", families.glm4_moe_lite),
    ],
)
def test_weights(tmp_path, recipe, family):
    error = export(tmp_path, recipe, Checkpoint(family()))
    assert error("export") < min(0.01, error("source") / 2)


def test_cache_scales(tmp_path):
    checkpoint = Checkpoint(families.llama())
    for name, weight in checkpoint.weights.items():
        weight.values *= 1024 if "v_proj" in name else 1 / 1024 if "o_proj" in name else 1
    error = export(tmp_path, "cache-scales", checkpoint)
    assert error("export", "--kv-cache-dtype", "fp8") < 0.1 < error("source", "--kv-cache-dtype", "fp8")
