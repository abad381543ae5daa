"""Checkpoints and flags as they lie on people's disks."""

import hashlib
import shutil

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.server import Server, refused_start

COMMIT = "0123456789" * 4
HELLO = [{"role": "user", "content": "Grüß dich"}]


def reply(model, *flags, **options):
    with Server(model, *flags, **options) as server:
        answer = server.chat(HELLO, max_tokens=4, seed=1, logprobs=True)
        return answer["choices"], answer["usage"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = Checkpoint(families.llama()).write(tmp_path_factory.mktemp("clean"), shards=2)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\nReply:\n"
    )
    (folder / "generation_config.json").write_text('{\n  "top_k": 5\n}\n')
    return folder


@pytest.fixture(scope="module")
def expected(clean):
    return reply(clean)


@pytest.fixture
def cache(clean, tmp_path):
    """The model's folder in a cache under an awkward path, with every text file saved on Windows."""
    folder = tmp_path / "My Models [new] é" / "models--acme--tiny"
    snapshot = folder / "snapshots" / COMMIT
    for made in (snapshot, folder / "blobs", folder / "refs"):
        made.mkdir(parents=True)
    (folder / "refs" / "main").write_text(COMMIT)
    for file in clean.iterdir():
        data = file.read_bytes()
        if file.suffix != ".safetensors":
            data = b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")
        blob = hashlib.sha256(data).hexdigest()
        (folder / "blobs" / blob).write_bytes(data)
        (snapshot / file.name).symlink_to(f"../../blobs/{blob}")
        (snapshot / f"{file.name}:Zone.Identifier").write_text("[ZoneTransfer]\r\n")
    return folder


def test_every_way_to_name_a_cached_model(cache, expected, tmp_path):
    (tmp_path / "link").symlink_to(cache / "snapshots" / COMMIT)
    assert reply(cache / "snapshots" / COMMIT) == expected
    assert reply(tmp_path / "link") == expected
    assert reply(f"{cache}/") == expected
    assert reply("acme/tiny", "--download-dir", cache.parent) == expected
    assert "no revision v2" in refused_start(cache, "--revision", "v2")


def test_a_config_file_may_start_a_path_at_home(cache, expected, tmp_path):
    text = f"---\ndownload-dir: ~/{cache.parent.name}\n---\n"
    (tmp_path / "my flags.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert reply("acme/tiny", "--config", tmp_path / "my flags.yaml", env={"HOME": str(tmp_path)}) == expected


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"])
def test_a_snapshot_without_its_blob_says_so(clean, tmp_path, name):
    folder = shutil.copytree(clean, tmp_path / "copy")
    (folder / name).unlink()
    (folder / name).symlink_to("../../blobs/abc")
    log = refused_start(folder)
    assert name in log and "links to ../../blobs/abc, which is missing" in log


def test_a_script_with_windows_line_ends(clean, expected):
    assert "Unix line ends" in refused_start(clean, "--served-model-name", "tiny\r")
    template = (clean / "chat_template.jinja").read_text().replace("\n", "\r\n")
    assert (
        reply(clean, "--chat-template", template.removesuffix("\n")) == expected
    )  # as "$(cat FILE)" gives it
