"""The tiers' flags, reports and route."""

import json
import re

import pytest
from support.command import run_nibble
from support.server import Server, refused_start
from support.tiers import SMALL_CACHE, ask, by_tier, flood, tokens, wait_for_copies


def reset(server, query=""):
    response = server.post(f"/reset_prefix_cache{query}")
    assert response.status_code == 200, response.text
    return response.json()


def test_a_reset_empties_every_tier(serve, folder):
    with serve("--kv-offloading-size", 0.01, "-tp", 2, "--api-key", "k") as server:
        assert server.post("/reset_prefix_cache").status_code == 401
        server.session.headers["X-Api-Key"] = "k"
        ask(server, "a")
        flood(server)
        ask(server, "b")
        assert all(by_tier(server, "kv_cache_stored_bytes").values())
        assert reset(server) == {"success": True}
        assert not by_tier(server, "kv_cache_stored_bytes").total()
        assert [path.stat().st_size for path in folder.glob("*.pages")] == [0, 0]
        assert not ask(server, "a")[1] and not ask(server, "b")[1]
        assert server.get("/reset_prefix_cache").status_code == 405
        for query in ["?reset_running_requests=perhaps", "?reset_external=2", "?=&"]:
            assert server.post(f"/reset_prefix_cache{query}").status_code == 400


def test_a_reset_spares_running_requests_unless_told_otherwise(tiny_model):
    body = {"prompt": tokens("a", 40), "max_tokens": 2000, "ignore_eos": True, "seed": 1, "n": 4}
    with Server(tiny_model, "--batch-invariant", "--threads", 1) as server:
        expected = [choice["text"] for choice in server.complete(**body)["choices"]]
        lines = server.post("/v1/completions", body | {"stream": True}, stream=True).iter_lines()
        first = next(lines)
        assert reset(server, "?reset_external=true") == {"success": False}
        assert reset(server, "?reset_running_requests=True") == {"success": True}
        texts = [""] * 4
        for line in [first, *lines]:
            for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else []:
                texts[choice["index"]] += choice["text"]
        assert texts == expected


def test_inspect_the_log_and_the_metrics_agree(serve, tiny_model, folder):
    flags = ["--kv-offloading-size", 1 / 64, "--kv-cache-dir-size", "32M", "-tp", 2]
    line = [tiny_model, "--device", "cpu", *SMALL_CACHE, "--kv-cache-dir", folder, *flags]
    report = json.loads(run_nibble("inspect", *line, "--json").stdout)
    assert (report["host_cache_bytes"], report["disk_cache_bytes"]) == (8 << 20, 16 << 20)
    assert report["disk_cache_tokens"] * report["cache_bytes_per_token"] == 16 << 20
    assert not folder.exists()

    with serve(*flags) as server:
        assert by_tier(server, "kv_cache_capacity_bytes") == {
            "device": 2 << 20,
            "host": 8 << 20,
            "disk": 16 << 20,
        }
        assert f"host memory: up to 8.0 MiB, for {report['host_cache_tokens']} tokens" in server.log
        assert f"up to 16.0 MiB in {folder}, for {report['disk_cache_tokens']} tokens" in server.log
        ask(server, "a")
        flood(server)
        assert ask(server, "a")[1] == {"host": 288}
        wait_for_copies(server)
        assert by_tier(server, "kv_cache_loaded_bytes_total")["host"] == 288 * report["cache_bytes_per_token"]
        assert re.search(
            r"^vllm:external_prefix_cache_hits_total\{.*\} 288$", server.get("/metrics").text, re.M
        )
    held = r"prefixes: device \S+, host \S+, disk \S+"
    assert re.search(held + r"; hits: device 0%, host [1-9]\d*%, disk 0%", server.log)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-offloading-size", 1000000], "of its memory is free"),
        (["--kv-offloading-size", -1], "--kv-offloading-size takes"),
        (["--kv-cache-dir", "{model}/config.json"], "name a folder that this user may write to"),
        (["--kv-cache-dir", "{folder}", "--kv-cache-dir-size", "100"], "one page of the cache takes"),
    ],
)
def test_bad_settings_stop_the_start(tiny_model, folder, flags, message):
    log = refused_start(tiny_model, *(str(flag).format(model=tiny_model, folder=folder) for flag in flags))
    assert message in log and flags[0] in log


def test_no_prefix_cache_means_no_tiers(serve, folder):
    with serve("--no-enable-prefix-caching", "--kv-offloading-size", 1) as server:
        assert server.log.count("has no effect: prefix caching is off") == 2
        assert reset(server) == {"success": True} and not folder.exists()
