"""Runs the commands that end by themselves, and finds the programs that are built for the tests."""

import os
import subprocess

from support.server import BINARY


def run_nibble(*words, env=None, input=None, binary=BINARY):
    """The finished process, whatever its status. `env` is as for a server: the hub is offline without it."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})}
    command = [binary, *map(str, words)]
    return subprocess.run(command, input=input, capture_output=True, text=True, env=environment, timeout=120)


def helper_program(name):
    path = BINARY.parent / "tests" / name
    assert path.exists(), f"`make test` builds it, as does the target {name}"
    return path


def with_fault(fault, **env):
    """The options that start a nibble with one of the faults of tests/ranks/faults.c."""
    return {"binary": helper_program("faulty_nibble"), "env": {"FAULT": fault, **env}}
