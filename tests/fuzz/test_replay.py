"""Each fuzz target passes its seeds, and the inputs in `failed`, which once broke it."""

import os
import subprocess

import pytest
from fuzz.seeds import TARGETS, write_seeds
from support.command import helper_program
from support.server import ROOT


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    write_seeds(folder)
    return folder


def replay(seeds, target):
    inputs = sorted((seeds / target).iterdir())
    done = subprocess.run(
        [helper_program(f"fuzz_{target}"), *inputs],
        cwd=ROOT,
        env={**os.environ, "NIBBLE_FUZZ_MODEL": str(seeds / "model")},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0 and str(inputs[-1]) in done.stderr, done.stderr[-3000:]
    return done.stderr


@pytest.mark.parametrize("target", [target.__name__ for target in TARGETS])
def test_seeds_pass(seeds, target):
    replay(seeds, target)


def test_the_seed_of_a_step_is_not_refused(seeds):
    assert "as far as its masks" in replay(seeds, "ranks"), "a struct has changed: see ranks() in seeds.py"
