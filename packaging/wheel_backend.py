"""Lets pip build nibble from its sources, with kernels for this machine's GPU or for CUDA_ARCHS (PEP 517)."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None
) -> str:
    with tempfile.TemporaryDirectory() as folder:
        build, packed = Path(folder, "build"), Path(folder, "packed")
        subprocess.run(["scripts/setup", "check"], check=True)  # It names what is missing, even make.
        subprocess.run(["make", "all", f"BUILD={build}"], check=True)
        environment = os.environ | {"PYTHON": sys.executable}
        subprocess.run(["scripts/package", build, packed, "wheel"], check=True, env=environment)
        (wheel,) = packed.iterdir()
        shutil.move(wheel, Path(wheel_directory, wheel.name))
    return wheel.name
