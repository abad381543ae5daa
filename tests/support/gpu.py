"""Skipping tests for want of a GPU, or of the right one."""

import pytest

from support.server import Server, StartupError, has_gpu

needs_gpu = pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU")


def cuda_server_or_skip(model, *flags):
    """For flags that may force kernels which only Hopper has."""
    try:
        return Server(model, *flags, device="cuda")
    except StartupError as error:
        if "needs a Hopper GPU" in error.log:
            pytest.skip("no Hopper GPU")
        raise
