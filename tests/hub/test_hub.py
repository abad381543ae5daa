"""Serving a model by its Hugging Face id."""

import fcntl
import json
import os
import re
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from support import families
from support.drafting import MTP, predictable
from support.safetensors_file import write_safetensors
from support.server import BINARY, Server, refused_start, until

WEIGHTS = "model.safetensors"
SERVE = [BINARY, "serve", "acme/tiny", "--device", "cpu", "--port", "0"]


def start(hub, *flags, model="acme/tiny", **env):
    with Server(model, *flags, env=hub.env | env) as server:
        return server.log


def refused(hub, *flags, model="acme/tiny", **env):
    return refused_start(model, *flags, env=hub.env | env)


def weight_ranges(hub):
    return [request.headers["Range"] for request in hub.downloads() if request.name == WEIGHTS]


def leave_partial(hub, data):
    (hub.folder / "blobs").mkdir(parents=True)
    (hub.folder / "blobs" / f"{hub.etag(WEIGHTS)}.incomplete").write_bytes(data)


def test_only_a_machines_first_rank_asks_the_hub(hub):
    start(hub, "-tp", 4)
    assert len(hub.downloads()) == len(hub.files)
    start(hub, "-tp", 4)
    assert len(hub.requests) == 1


def test_the_cache_has_the_standard_layout_and_is_reused(hub):
    start(hub)
    assert hub.snapshot() == hub.files
    assert (hub.folder / "refs" / "main").read_text() == hub.commit
    for name in hub.files:
        assert os.readlink(hub.folder / "snapshots" / hub.commit / name) == f"../../blobs/{hub.etag(name)}"
    assert len(hub.downloads()) == len(hub.files)
    start(hub)
    assert len(hub.requests) == 1


def test_only_what_is_read_is_downloaded(hub, sharded_files):
    wanted = sharded_files | {"additional_chat_templates/tool use.jinja": b"{{ tools }}"}
    others = ["consolidated.safetensors", "pytorch_model.bin", "original/config.json", "modeling.py"]
    commit = hub.publish(wanted | dict.fromkeys(others, b"unused"))
    start(hub)
    assert hub.snapshot(commit) == wanted


def test_of_another_checkpoint_only_the_mtp_layer_is_downloaded(hub, tmp_path):
    checkpoint = predictable(families.glm4_moe)
    folder, tensors = checkpoint.write(tmp_path / "glm"), checkpoint.tensors()
    homes = dict.fromkeys(tensors, "body.safetensors")
    for name in tensors:
        if name.startswith(MTP) and "embed_tokens" not in name and "head.head" not in name:
            homes[name] = "experts.safetensors" if "mlp" in name else "rest.safetensors"
    index = "model.safetensors.index.json"
    files = {
        "config.json": (folder / "config.json").read_bytes(),
        index: json.dumps({"weight_map": homes}).encode(),
    }
    for file in set(homes.values()):
        write_safetensors(tmp_path / file, {name: t for name, t in tensors.items() if homes[name] == file})
        files[file] = (tmp_path / file).read_bytes()
    commit = hub.publish(files, "bf16")
    flags = ["-sc.model", "acme/tiny", "-sc.revision", "bf16"]
    assert "MTP formats: BF16" in start(hub, *flags, model=folder)
    assert set(hub.snapshot(commit)) == set(files) - {"body.safetensors"}
    assert "MTP formats: BF16" in start(hub, *flags, model=folder, HF_HUB_OFFLINE="1")

    body = {name: file for name, file in homes.items() if not name.startswith(MTP)}
    hub.publish(files | {index: json.dumps({"weight_map": body}).encode()}, "bf16")
    assert "names no MTP layer" in refused(hub, *flags, model=folder)


def test_dummy_weights_are_not_downloaded(hub):
    start(hub, "--load-format", "dummy")
    assert set(hub.snapshot()) == set(hub.files) - {WEIGHTS}
    start(hub)
    assert hub.snapshot() == hub.files


def test_a_new_commit_costs_only_its_changed_files(hub):
    start(hub)
    hub.downloads()
    changed = hub.files | {"config.json": hub.files["config.json"] + b"\n"}
    commit = hub.publish(changed)
    start(hub)
    assert [request.name for request in hub.downloads()] == ["config.json"]
    assert hub.snapshot(commit) == changed
    assert (hub.folder / "refs" / "main").read_text() == commit


def test_revisions(hub, sharded_files):
    commit = hub.publish(sharded_files, ref="refs/pr/7")
    start(hub, "--revision", "refs/pr/7")
    assert hub.snapshot(commit) == sharded_files
    start(hub, "--revision", "refs/pr/7", HF_HUB_OFFLINE="1")
    start(hub, "--revision", commit, HF_HUB_OFFLINE="1")
    assert "check --revision" in refused(hub, "--revision", "v9")
    assert "not a branch" in refused(hub, "--revision", "../main")


@pytest.mark.parametrize("absolute", [False, True])
def test_a_renamed_repository_is_followed(hub, absolute):
    hub.origin = hub.url if absolute else ""
    start(hub, model="acme/old")
    hub.folder = hub.folder.with_name("models--acme--old")
    assert hub.snapshot() == hub.files


def test_where_the_cache_is(hub, tmp_path):
    start(hub, "--download-dir", tmp_path / "flag", HF_HUB_CACHE=str(tmp_path / "unused"))
    start(hub, HF_HUB_CACHE="~/variable", HOME=str(tmp_path))
    start(hub, HF_HOME="", XDG_CACHE_HOME=str(tmp_path / "xdg"))
    start(hub, HF_HOME="", HOME=str(tmp_path))
    found = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("models--*")}
    roots = {"flag", "variable", "xdg/huggingface/hub", ".cache/huggingface/hub"}
    assert found == roots | {f"{root}/.locks" for root in roots}
    (tmp_path / "file").touch()
    assert "choose another cache" in refused(hub, "--download-dir", tmp_path / "file")


def test_a_broken_connection_is_resumed(hub):
    hub.cuts = [1000] * 4
    start(hub)
    assert weight_ranges(hub) == [None, "bytes=1000-", "bytes=2000-", "bytes=3000-", "bytes=4000-"]
    assert hub.snapshot() == hub.files


def publish_other_weights(hub):
    """Returns the new files, their commit, and where their weights lie while they are incomplete."""
    changed = hub.files | {WEIGHTS: hub.files[WEIGHTS][:-2] + b"\0\0"}
    partial = hub.folder / "blobs" / f"{hub.etag(WEIGHTS, changed[WEIGHTS])}.incomplete"
    return changed, hub.publish(changed), partial


def test_a_failed_update_keeps_the_old_commit_and_is_resumed_by_the_next_start(hub):
    start(hub)
    changed, commit, _ = publish_other_weights(hub)
    hub.cuts = [1000, 0, 0, 0]
    assert f"{WEIGHTS}: stopped at byte 1000" in refused(hub)
    assert (hub.folder / "refs" / "main").read_text() == hub.commit
    hub.downloads()
    start(hub)
    assert weight_ranges(hub) == ["bytes=1000-"]
    assert hub.snapshot(commit) == changed


def check_recovery(hub, changed, commit, kept):
    assert WEIGHTS not in hub.snapshot(commit) and hub.snapshot() == hub.files
    assert (hub.folder / "refs" / "main").read_text() == hub.commit
    start(hub, HF_HUB_OFFLINE="1")
    hub.downloads()
    start(hub)
    assert weight_ranges(hub) == [f"bytes={kept}-"]
    assert hub.snapshot(commit) == changed


def test_a_download_that_is_killed(hub):
    start(hub)
    changed, commit, partial = publish_other_weights(hub)
    hub.cuts = [1000, 0, 0, 0]
    with subprocess.Popen(SERVE, env=os.environ | hub.env, stderr=subprocess.DEVNULL) as nibble:
        until(lambda: partial.exists() and partial.stat().st_size)
        nibble.kill()
    hub.cuts = []
    check_recovery(hub, changed, commit, 1000)


def test_a_disk_that_fills_up(hub):
    """A limit on the size of files makes a write fall short and the next fail, as a full disk does."""

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    start(hub)
    changed, commit, _ = publish_other_weights(hub)
    done = subprocess.run(
        SERVE, env=os.environ | hub.env, preexec_fn=limit_files, capture_output=True, timeout=120
    )
    assert done.returncode == 1 and b"make room there, or use --download-dir" in done.stderr
    check_recovery(hub, changed, commit, 50_000)


@pytest.mark.parametrize(("size", "ranges"), [(1000, ["bytes=1000-", None]), (None, [None])])
def test_a_partial_file_with_a_hole_is_fetched_afresh(hub, size, ranges):
    leave_partial(hub, (hub.files[WEIGHTS][:500] + bytes(100) + hub.files[WEIGHTS][600:])[:size])
    assert "starting again" in start(hub)
    assert weight_ranges(hub) == ranges
    assert hub.snapshot() == hub.files


def test_storage_that_ignores_ranges(hub):
    hub.ranges = False
    leave_partial(hub, hub.files[WEIGHTS][:1000])
    start(hub)
    assert hub.snapshot() == hub.files


@pytest.mark.parametrize(("extra", "ranges"), [(b"", []), (b"too long", [None])])
def test_a_partial_file_that_is_not_short(hub, extra, ranges):
    leave_partial(hub, hub.files[WEIGHTS] + extra)
    start(hub)
    assert weight_ranges(hub) == ranges
    assert hub.snapshot() == hub.files


def test_servers_that_start_together_download_once(hub):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: start(hub), range(3)))
    assert sorted(request.name for request in hub.downloads()) == sorted(hub.files)
    assert hub.snapshot() == hub.files


def test_it_waits_for_the_lock_of_another_client(hub):
    locks = hub.home / "hub" / ".locks" / hub.folder.name
    locks.mkdir(parents=True)
    with open(locks / f"{hub.etag(WEIGHTS)}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with subprocess.Popen(SERVE, env=os.environ | hub.env, stderr=subprocess.PIPE, text=True) as nibble:
            line = next((line for line in nibble.stderr if "waiting for" in line or "http://" in line), "")
            nibble.kill()
    assert lock.name in line
    assert weight_ranges(hub) == []


def test_the_token_goes_to_the_hub_alone(hub):
    hub.token = "hf_secret"
    assert "gated" in refused(hub)
    log = refused(hub, HF_TOKEN="hf_wrong")
    assert "is valid" in log and "hf_wrong" not in log
    assert "hf_secret" not in start(hub, HF_TOKEN="hf_secret")
    assert [request.headers["Authorization"] for request in hub.requests if request.at_storage] == [None]


def test_the_token_does_not_follow_a_redirect_to_another_host(hub):
    hub.origin = hub.url.replace("127.0.0.1", "localhost")
    start(hub, model="acme/old", HF_TOKEN="hf_secret")
    seen = {
        (request.headers["Host"].split(":")[0], request.at_storage, request.headers["Authorization"])
        for request in hub.requests
    }
    assert seen == {
        ("127.0.0.1", False, "Bearer hf_secret"),
        ("localhost", False, None),
        ("127.0.0.1", True, None),
    }


def test_a_token_on_the_command_line(hub):
    hub.token = "hf_secret"
    assert "hf_secret" not in start(hub, "--hf-token", "hf_secret", HF_TOKEN="hf_wrong")


def test_a_saved_token(hub):
    hub.token = "hf_secret"
    hub.home.mkdir()
    (hub.home / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    start(hub, "--hf-token")


def test_a_token_cannot_add_a_header(hub):
    assert "copy the token again" in refused(hub, HF_TOKEN="hf_a\r\nX-Other: b")
    assert hub.requests == []


def test_offline_makes_no_request(hub):
    assert "unset HF_HUB_OFFLINE" in refused(hub, HF_HUB_OFFLINE="1")
    assert hub.requests == []
    start(hub, HF_HUB_OFFLINE="0")
    hub.downloads()
    start(hub, HF_HUB_OFFLINE="True")
    assert hub.requests == []


def test_the_cache_serves_while_the_hub_is_down(hub):
    hub.down = True
    assert "the hub cannot be reached" in refused(hub)
    hub.down = False
    start(hub)
    hub.down = True
    assert "using the cached copy" in start(hub)


def test_mistaken_names(hub, tiny_model):
    assert "name the folder" in refused(hub, model=tiny_model / WEIGHTS)
    for path in [tiny_model / "absent", "./absent", "a/b/c", "acme/tiny?x"]:
        assert "neither a folder" in refused(hub, model=path)
    assert hub.requests == []
    assert "check the spelling" in refused(hub, model="acme/tinny")


def test_repositories_that_cannot_be_served(hub, sharded_files):
    hub.publish({"tiny.gguf": b"GGUF"})
    assert "GGUF" in refused(hub)
    hub.publish({"config.json": b"{}", "pytorch_model.bin": b""})
    assert "no .safetensors" in refused(hub)
    del sharded_files["model-00002-of-00003.safetensors"]
    hub.publish(sharded_files)
    assert "model-00002-of-00003.safetensors: the repository lacks this file" in refused(hub)


def test_names_from_the_hub_stay_inside_the_cache(hub):
    hub.forged_etag = "../outside"
    assert "no usable ETag" in refused(hub)
    hub.forged_etag = None
    for name in "../outside", "a/../../outside", str(hub.home / "outside"):
        index = json.dumps({"weight_map": {"w": name}}).encode()
        hub.publish(hub.files | {"model.safetensors.index.json": index, name: b"x"})
        assert "not a file of the repository" in refused(hub)
    hub.publish(hub.files | {"../outside_config.json": b"{}", "../outside.safetensors": b"x"})
    start(hub)
    hub.commits["../../outside"], hub.refs["main"] = hub.files, "../../outside"
    assert "is not a model's record" in start(hub)
    assert list(hub.home.rglob("outside*")) == []


@pytest.mark.parametrize(
    ("name", "told"),
    [(None, {"RateLimit": '"api";r=0;t=2', "Retry-After": 1}), (WEIGHTS, {"Retry-After": 2})],
    ids=["listing", "file"],
)
def test_a_rate_limit_is_waited_out_as_the_hub_says(hub, name, told):
    hub.limits[name] = told, 2.9
    assert start(hub).count("waiting 3 s") == 1
    assert hub.snapshot() == hub.files


@pytest.mark.parametrize("name", [None, WEIGHTS])
def test_a_long_rate_limit_is_named(hub, name):
    hub.limits[name] = {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}, 3600
    log = refused(hub)
    assert "limits the rate" in log and "cannot be reached" not in log and "waiting" not in log


@pytest.mark.parametrize("name", [None, "config.json", WEIGHTS])
def test_the_cached_commit_is_served_at_once_under_a_rate_limit(hub, name):
    start(hub)
    publish_other_weights(hub)
    hub.limits[name] = {"RateLimit": '"resolvers";r=0;t=300'}, 300
    log = start(hub)
    assert "using the cached copy" in log and f"snapshots/{hub.commit}" in log
    assert (hub.folder / "refs" / "main").read_text() == hub.commit


def test_a_snapshot_without_weights_is_no_cached_copy(hub):
    start(hub, "--load-format", "dummy")
    hub.down = True
    assert "the hub cannot be reached" in refused(hub)


def test_an_expired_saved_token_does_not_shut_out_public_models(hub):
    hub.home.mkdir()
    (hub.home / "token").write_text("hf_oauth_old")
    hub.expired_token, hub.token = "hf_oauth_old", "hf_oauth_new"
    assert re.search("gated.*hf auth login", refused(hub))
    hub.token = None
    assert "hf auth login" in start(hub)


def test_an_mtp_file_outside_the_index_is_downloaded(hub, tmp_path):
    checkpoint = predictable(families.glm4_moe)
    body = checkpoint.tensors()
    layer = {name: body.pop(name) for name in list(body) if name.startswith(MTP)}
    folder = checkpoint.write(tmp_path / "glm", 2, body)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    write_safetensors(tmp_path / "layer", layer)
    commit = hub.publish(files | {"mtp.safetensors": (tmp_path / "layer").read_bytes()})
    assert "MTP formats" in start(hub, "-sc.model", "acme/tiny", model=folder)
    assert [name for name in hub.snapshot(commit) if name.endswith("safetensors")] == ["mtp.safetensors"]
    assert "MTP formats" in start(hub, "--spec-method", "mtp")

    hub.publish(hub.commits[commit] | {"README.md": b"new"})
    start(hub, "-sc.model", "acme/tiny", "-tp", 2, model=folder)
    start(hub, HF_HUB_OFFLINE="1")
