"""A short run of tools/soak.py, and proof that it notices a wrong reply."""

import os
import subprocess
import sys

import pytest
from support.server import BINARY, ROOT


def soak(binary, folder, *flags):
    command = [sys.executable, ROOT / "tools" / "soak.py", binary, folder / "model", "--threads", "1", *flags]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_a_short_soak(tmp_path, device):
    if device == "plain":
        pytest.skip("the reference path would take minutes")
    done = soak(BINARY, tmp_path, "--device", device, "--requests", "1500")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_coarser_cache_under_load_is_noticed(tmp_path):
    binary = tmp_path / "nibble"
    choice = 'case "$*" in *speculative*) more=--kv-cache-dtype=fp8 ;; esac'
    binary.write_text(f'#!/bin/sh\n{choice}\nexec "{BINARY}" "$@" $more\n')
    binary.chmod(0o755)
    assert "replies were wrong" in soak(binary, tmp_path, "--requests", "50").stderr
