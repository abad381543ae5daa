"""The lint of includes must fail on a wrong one. Each test plants one in a copy of the tree."""

import shutil
import subprocess
import sys

import pytest
from support.server import ROOT


@pytest.fixture
def tree(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    return tmp_path


def check(tree):
    script = ROOT / "scripts" / "check_includes.py"
    run = subprocess.run([sys.executable, script, tree], capture_output=True, text=True)
    return run.returncode, run.stderr


@pytest.mark.parametrize(
    ("file", "header", "fault"),
    [
        ("base/planted.h", '"model/model.h"', "base may not include model"),
        ("engine/planted.c", '"ranks/team.h"', "engine may not include ranks"),
        ("server/planted.c", '"backend/cpu/cpu_backend.h"', "server may not include backend/cpu"),
        ("cli/runtime/planted.c", '"server/server.h"', "cli/runtime may not include server"),
        ("backend/cpu/simd/planted.h", "<engine/engine.h>", "backend/cpu may not include engine"),
        ("backend/cuda/kernels/planted.cu", '"../device.h"', "kernels may not include backend/cuda"),
        ("planted/planted.c", '"base/error.h"', "its folder has no row"),
    ],
)
def test_a_wrong_include_is_named(tree, file, header, fault):
    path = tree / "src" / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#include "base/error.h"\n#include {header}\n')
    status, report = check(tree)
    (line,) = report.splitlines()
    assert status == 1 and line.startswith(f"src/{file}:") and fault in line


def test_the_table_cannot_allow_a_cycle(tree):
    page = tree / "docs" / "dev" / "architecture.md"
    page.write_text(page.read_text().replace("| nothing |", "| `server` |"))
    status, report = check(tree)
    assert status == 1 and "cycle" in report
