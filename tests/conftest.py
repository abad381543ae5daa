"""Fixtures for every end-to-end test."""

import os
from pathlib import Path

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.server import DEVICE_FLAGS, has_gpu


@pytest.fixture(scope="session", params=list(DEVICE_FLAGS))
def device(request):
    """Each way to compute, for `Server(..., device=device)`. `-k plain`, `-k cpu` or `-k cuda` picks one."""
    if request.param == "cuda" and not has_gpu():
        pytest.skip("no NVIDIA GPU")
    return request.param


@pytest.fixture(scope="session")
def shared():
    """The folder of trained models and published files that NIBBLE_SHARED names."""
    if not os.environ.get("NIBBLE_SHARED"):
        pytest.skip("NIBBLE_SHARED is not set")
    return Path(os.environ["NIBBLE_SHARED"]).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama with a tokenizer, a chat template and 2,048 positions."""
    return Checkpoint(families.llama()).write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def fast_device(device):
    if device == "plain":
        pytest.skip("the reference path has the same logic as the other")
    return device
