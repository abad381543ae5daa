"""A Hugging Face hub on loopback, with a second server for the storage that large files redirect to."""

import contextlib
import hashlib
import json
import os
import time
from collections import namedtuple
from urllib.parse import quote, unquote

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.stub_server import StubHandler, stub_server

Request = namedtuple("Request", "method name headers at_storage")


class Handler(StubHandler):
    def do_GET(self):
        status, headers, body, sent = self.server.answer(self.command, self.path, self.headers)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    do_HEAD = do_GET


def refusal(status, code=""):
    return status, {"X-Error-Code": code}, b"refused", None


class Hub:
    """Serves one repository, `acme/tiny`, which used to be called `acme/old`, until `stack` closes."""

    def __init__(self, home, files, stack):
        self.files = files
        self.commits, self.refs, self.requests = {}, {}, []
        self.token = None  # if set, files are gated behind it
        self.down = False
        self.origin = ""  # of the redirects from the old name
        self.ranges = True
        self.cuts = []  # how many bytes the next replies from storage deliver before they break off
        self.forged_etag = None
        self.expired_token = None
        self.limits = {}  # by file, or None for the listing: a 429's headers, and how long it lasts
        self.limit_ends = {}
        self.url = stack.enter_context(stub_server(Handler, answer=self._hub)).url
        self._storage_url = stack.enter_context(stub_server(Handler, answer=self._storage)).url
        self.home = home
        self.folder = home / "hub" / "models--acme--tiny"
        inherited = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
        inherited += ["HF_TOKEN_PATH", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "XDG_CACHE_HOME"]
        self.env = dict.fromkeys(inherited, "")
        self.env |= {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "no_proxy": "*"}
        self.commit = self.publish(files)

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = dict(files), commit
        return commit

    def etag(self, name, data=None):
        data = self.files[name] if data is None else data
        return (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(data).hexdigest()

    def snapshot(self, commit=None):
        """The files in the cache, by name."""
        folder = self.folder / "snapshots" / (commit or self.commit)
        return {os.path.relpath(p, folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    def downloads(self):
        """The requests for files' contents since the last call."""
        requests, self.requests = self.requests, []
        return [
            request
            for request in requests
            if request.method == "GET" and request.name
            if request.at_storage == request.name.endswith(".safetensors")
        ]

    def _hub(self, method, path, headers):
        name = unquote(path.split("/", 5)[5]) if "/resolve/" in path else None
        self.requests.append(Request(method, name, headers, False))
        if self.down:
            return refusal(503)
        if name in self.limits:
            told, seconds = self.limits[name]
            if time.monotonic() < self.limit_ends.setdefault(name, time.monotonic() + seconds):
                return 429, told, b"slow down", None
        if self.expired_token and headers["Authorization"] == f"Bearer {self.expired_token}":
            return refusal(401)
        if "/acme/old/" in path:
            return 307, {"Location": self.origin + path.replace("/acme/old/", "/acme/tiny/")}, b"moved", None
        if "/acme/tiny/" not in path:
            return refusal(401, "RepoNotFound")
        revision = unquote(path.split("/")[4 if name else 6])
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return refusal(404, "RevisionNotFound")
        files = self.commits[commit]
        if not name:
            record = {"id": "acme/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(record).encode(), None
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return refusal(401, "GatedRepo")
        if name not in files:
            return refusal(404, "EntryNotFound")
        etag = self.forged_etag or self.etag(name, files[name])
        if not name.endswith(".safetensors"):
            return 200, {"ETag": f'W/"{etag}"', "X-Repo-Commit": commit}, files[name], None
        linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(files[name]), "X-Repo-Commit": commit}
        location = f"{self._storage_url}/{commit}/{quote(name)}"
        return 302, {**linked, "ETag": '"pointer"', "Location": location}, b"found", None

    def _storage(self, method, path, headers):
        _, commit, name = unquote(path).split("/", 2)
        self.requests.append(Request(method, name, headers, True))
        data, sent = self.commits[commit][name], self.cuts.pop(0) if self.cuts else None
        if not (self.ranges and headers["Range"]):
            return 200, {}, data, sent
        start = int(headers["Range"].removeprefix("bytes=").removesuffix("-"))
        return 206, {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}, data[start:], sent


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, tiny_model):
    with contextlib.ExitStack() as stack:
        yield Hub(tmp_path / "home", files_of(tiny_model), stack)


@pytest.fixture
def sharded_files(tmp_path):
    return files_of(Checkpoint(families.llama()).write(tmp_path / "sharded", shards=3))
