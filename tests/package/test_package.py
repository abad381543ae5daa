"""Packs the build under test. `make package` packs one with every GPU architecture in the same way."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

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
        env=os.environ | {"DPKG_DEB_COMPRESSOR_LEVEL": "0", "PYTHON": sys.executable},
    )
    return [next(folder.glob(pattern)) for pattern in ("*.deb", "*.tar.gz", "*.whl")]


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


@pytest.fixture(scope="module")
def venv(packages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a [venv]")
    output(sys.executable, "-m", "venv", "--without-pip", folder)
    output(
        sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-index", packages[2]
    )
    return folder


def test_the_wheels_command_is_the_binary(packages, venv, tiny_model):
    assert (venv / "bin/nibble").read_bytes()[:4] == b"\x7fELF"
    with Server(tiny_model, binary=venv / "bin/nibble") as server:
        assert server.complete([1, 2], max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    (metadata,) = (
        path / "METADATA" for path in zipfile.Path(packages[2]).iterdir() if "dist-info" in path.name
    )
    assert re.search(
        r'^Requires-Dist: nvidia-nccl-cu1\d; extra == "nccl"', metadata.read_text(), re.MULTILINE
    )


@pytest.mark.parametrize("kind", ["tarball", "wheel"])
def test_only_glibc_comes_from_the_system(packages, venv, tiny_model, tmp_path, kind):
    """`chat` opens libcurl too, and the loader lists what it initializes."""
    prefix = venv if kind == "wheel" else tmp_path
    if kind == "tarball":
        output("tar", "-xf", packages[1], "-C", prefix, "--strip-components", "1")
    command = [prefix / "bin/nibble", "chat", tiny_model, "--device", "cpu", "--max-tokens", "1"]
    run = subprocess.run(
        command, input="Hi", capture_output=True, text=True, errors="replace", env={"LD_DEBUG": "libs"}
    )
    assert run.returncode == 0, run.stderr[-2000:]
    loaded = set(re.findall(r"calling init: (/.*)", run.stderr))
    own = {path for path in loaded if path.startswith(str(prefix))}
    assert any("libcurl" in path for path in own)
    glibc = r".*/(ld-linux[-\w]*|lib(c|m|dl|rt|pthread|resolv|nss_\w+))\.so\.\d"
    assert [path for path in loaded - own if not re.fullmatch(glibc, path)] == []
    assert (prefix / "share/doc/nibble/licences/libjansson4").exists()


def test_libraries_never_come_from_the_current_folder(tmp_path):
    (tmp_path / "libjansson.so.4").write_text("A downloaded folder may hold anything.")
    assert output(BINARY, "--version", cwd=tmp_path).startswith("nibble")
