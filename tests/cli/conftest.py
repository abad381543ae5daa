import os
import subprocess

import pytest
from support.server import BINARY


@pytest.fixture
def nibble():
    """Runs a command that ends by itself."""

    def run(*words, env=None, binary=BINARY):
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})}
        command = [binary, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)

    return run
