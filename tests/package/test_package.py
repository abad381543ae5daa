"""Packs the build under test. `make package` packs one with every GPU architecture in the same way."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from support.server import BINARY, ROOT, Server

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="no dpkg")


def output(*words, **options):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("the packages")
    output(
        ROOT / "scripts" / "package",
        BINARY.parent,
        folder,
        env=os.environ | {"DPKG_DEB_COMPRESSOR_LEVEL": "0"},
    )
    return next(folder.glob("*.deb")), next(folder.glob("*.tar.gz"))


@pytest.mark.parametrize("kind", ["deb", "tarball"])
def test_the_units_command_serves_from_anywhere(packages, tiny_model, tmp_path, kind):
    prefix = tmp_path / "usr"
    prefix.mkdir()
    if kind == "deb":
        output("dpkg-deb", "-x", packages[0], tmp_path)
    else:
        output("tar", "-xf", packages[1], "-C", prefix, "--strip-components", "1")
    unit = (prefix / "lib/systemd/system/nibble.service").read_text()
    program, command, flag, _ = shlex.split(re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1])
    assert command == "serve" and "Apache License" in (prefix / "share/doc/nibble/LICENSE").read_text()
    config = prefix / "share/nibble/config.yaml"
    with Server(tiny_model, flag, config, "-tp", 2, binary=prefix / "bin" / program) as server:
        assert server.complete([1, 2], max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3


def test_libraries_opened_at_run_time_are_optional(packages):
    needed, optional = (
        output("dpkg-deb", "-f", packages[0], *f) for f in (["Depends"], ["Recommends", "Suggests"])
    )
    assert "libjansson4" in needed
    for library in ("libcurl", "libedit", "libnccl", "libgloo"):
        assert library in optional and library not in needed
