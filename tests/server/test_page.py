"""The page's files and /stats, without a browser. tests/page has one."""

import re
import time

import pytest
from support.server import ROOT, Server
from support.wire import ENDLESS, connect, post_bytes, read_until, wait_for_load

FILES = ROOT / "src" / "server" / "page" / "files"
KEY = {"X-Api-Key": "sesame"}


@pytest.fixture(scope="module")
def guarded(tiny_model):
    with Server(tiny_model, "--api-key", "sesame", "--root-path", "/team/llm") as server:
        yield server
    assert server.process.returncode == 0, server.log


@pytest.mark.parametrize("root", ["", "/team/llm"])
def test_the_files_are_served_as_they_are_without_a_key(guarded, root):
    for file in FILES.iterdir():
        reply = guarded.get(root + ("/" if file.name == "index.html" else f"/page/{file.name}"))
        assert reply.content == file.read_bytes()
        kind = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
        assert reply.headers["Content-Type"].startswith(kind[file.suffix])
        policy = dict(rule.split(" ", 1) for rule in reply.headers["Content-Security-Policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'", "'script'"}


def test_the_root_path_gets_its_slash(guarded):
    assert guarded.get("/team/llm").url == guarded.url + "/team/llm/"


def test_the_data_needs_the_key_and_polling_is_not_logged(guarded):
    assert guarded.get("/stats").status_code == 401
    assert guarded.get("/team/llm/stats", headers=KEY).json()["model"]["family"] == "llama"
    assert re.findall(r"/stats (\d+)", guarded.log) == ["401"]


@pytest.mark.parametrize("path", ["/page", "/page/", "/page/absent.js", "/page/%2e%2e/", "/index.html"])
def test_other_paths_are_still_unknown(guarded, path):
    assert guarded.get(path).status_code == 401
    assert guarded.get(path, headers=KEY).status_code == 404


def test_a_client_with_a_wrong_url_is_told_the_route(guarded):
    assert guarded.post("/", {}).status_code == 401
    assert "/v1/chat/completions" in guarded.post("/", {}, headers=KEY).json()["error"]["message"]


def test_stats_count_what_was_served_and_hold_no_text(one_slot):
    prompt = "marmalade " * 9 + "\n"
    usages = [one_slot.complete(prompt, request_id="marmalade", temperature=0)["usage"] for _ in range(2)]
    one_slot.post("/v1/messages", {"model": "marmalade"})
    one_slot.post("/tokenize", {"prompt": "not a generation"})
    time.sleep(1)  # the second that is under way is not shown
    reply = one_slot.get("/stats")
    assert "marmalade" not in reply.text and "ok!" not in reply.text

    stats = reply.json()
    refused, *served = stats["requests"]
    assert (refused["route"], refused["status"], "prompt_tokens" in refused) == ("/v1/messages", 404, False)
    for request, usage in zip(served, reversed(usages), strict=True):
        assert (request["status"], request["finish_reasons"]) == (200, "stop")
        assert request["prompt_tokens"] == usage["prompt_tokens"]
        assert request["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"]
        assert request["output_tokens"] == usage["completion_tokens"]

    sums = {name: sum(values) for name, values in stats["seconds"].items()}
    assert stats["cache"]["tiers"][0]["hit_tokens"] == served[0]["cached_tokens"] > 0
    assert sums["output_tokens"] == 2 * usages[0]["completion_tokens"] and sums["first_tokens"] == 2
    assert sums["prefill_tokens"] == pytest.approx(2 * len(prompt) - served[0]["cached_tokens"], abs=2)
    waited = sum(request["first_token_seconds"] for request in served)
    assert sums["first_token_microseconds"] == pytest.approx(1e6 * waited, abs=2)


def test_only_the_newest_requests_are_kept(one_slot):
    for size in range(1, 61):
        one_slot.complete("a" * size, max_tokens=1)
    with connect(one_slot) as client:
        client.sendall(post_bytes({**ENDLESS, "stream": True}))
        read_until(client, b"data: ")
    wait_for_load(one_slot, 0)
    left, *others = one_slot.get("/stats").json()["requests"]
    assert left["status"] == 0 and [request["prompt_tokens"] for request in others] == [*range(60, 11, -1)]
