import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.server import ROOT

KEPT = ROOT / "build" / "real"  # quantizing takes minutes; delete a folder to have it made again


@pytest.fixture(scope="session")
def hub_model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def prepare(hub_model):
    """Gives the folder of one of quantize.py's recipes, and transformers' results for it."""

    def prepared(recipe):
        folder = KEPT / recipe
        if not (folder / "expected.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            command = [sys.executable, Path(__file__).with_name("quantize.py"), recipe, hub_model, folder]
            subprocess.run(command, check=True, cwd=KEPT)  # the tools leave logs where they run
        return folder, json.loads((folder / "expected.json").read_text())

    return prepared
