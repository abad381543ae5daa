import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.server import ROOT


@pytest.fixture(scope="session")
def published(shared):
    return shared / "reference" / "real"


@pytest.fixture(scope="session")
def flash_folder(tmp_path_factory):
    """Full-size synthetic Flash. NIBBLE_FLASH names a folder in which to keep it between runs."""
    kept = os.environ.get("NIBBLE_FLASH")
    folder = Path(kept) if kept else tmp_path_factory.mktemp("flash")
    if not (folder / "model.safetensors.index.json").exists():
        command = [sys.executable, ROOT / "tools" / "synthetic_checkpoint.py", "flash", folder]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(ROOT / "tests")})
    yield folder
    if not kept:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def glm_tokenizer(published, tmp_path_factory):
    """A folder with GLM-4.6's tokenizer and GLM-4.7-Flash's chat template."""
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_bytes(
        gzip.decompress((published / "GLM-4.6" / "tokenizer.json.gz").read_bytes())
    )
    shutil.copy(published / "GLM-4.5" / "tokenizer_config.json", folder)
    shutil.copy(published / "GLM-4.7-Flash" / "chat_template.jinja", folder)
    return folder
