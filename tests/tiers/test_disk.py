"""Whatever befalls the files of --kv-cache-dir, replies stay right."""

import contextlib
import itertools
import os
import random
import resource
import shutil
import struct
import threading
import time

import pytest
import requests
from support import families
from support.checkpoint import Checkpoint
from support.drafting import speculate
from support.server import Server, until
from support.tiers import ask, by_tier, flood, tokens, wait_for_copies

HIT, PAGES = 288, 19  # of a prompt; and with its reply
RECORD = 48


@pytest.fixture(scope="module")
def cold_replies(tiny_model):
    """The replies of a server without a prefix cache."""
    with Server(tiny_model, "--batch-invariant", "--no-enable-prefix-caching") as server:
        return {text: ask(server, text)[0] for text in "abc"}


def cached(server, cold_replies, text):
    reply, found = ask(server, text)
    assert reply == cold_replies[text]
    return found.total()


def file_of(folder, suffix):
    (path,) = folder.glob(f"*.{suffix}")
    return path


def page_bytes(folder):
    return 4096 * int.from_bytes(file_of(folder, "index").read_bytes()[12:16], "little")


def change(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


def swap(path, first, second, size):
    data = path.read_bytes()
    change(path, first, data[second : second + size])
    change(path, second, data[first : first + size])


def swap_files(index, pages, _):
    index.rename(index.with_suffix(".old"))
    pages.rename(index)
    index.with_suffix(".old").rename(pages)


def places_of_first_prompt(folder):
    """Where its pages lie, in their order. They have the lowest stamps, which fall along a prompt."""
    records = file_of(folder, "index").read_bytes()[RECORD:]
    stamps = {stamp: place for place, (stamp,) in enumerate(struct.iter_unpack("<24xQ16x", records)) if stamp}
    return [stamps[stamp] for stamp in sorted(stamps)[:PAGES]][::-1]


def hit_without(folder, lost):
    return min(HIT, *(16 * i for i, place in enumerate(places_of_first_prompt(folder)) if place in lost))


# Each takes the two files and a page's size, and loses the pages at these places.
ALL = range(100)
DAMAGE = {
    "pages cut short": (lambda index, pages, size: os.truncate(pages, 5 * size + 100), ALL[5:]),
    "pages lost": (lambda index, pages, size: pages.unlink(), ALL),
    "pages swapped": (lambda index, pages, size: swap(pages, 3 * size, (PAGES + 3) * size, size), [3]),
    "bytes changed": (lambda index, pages, size: swap(pages, 7 * size + 1, 8 * size - 2, 2), [7]),
    "pages zeroed": (lambda index, pages, size: change(pages, 2 * size, bytes(9 * size)), ALL[2:11]),
    "index cut short": (lambda index, pages, size: os.truncate(index, 7 * RECORD + 9), ALL[6:]),
    "index lost": (lambda index, pages, size: index.unlink(), ALL),
    "records swapped": (lambda index, pages, size: swap(index, 5 * RECORD, 9 * RECORD, RECORD), [4, 8]),
    "another version": (lambda index, pages, size: change(index, 8, b"\2"), ALL),
    "files swapped": (swap_files, ALL),
}


def test_damage_is_a_miss_and_is_mended(serve, folder, cold_replies, tmp_path):
    with serve() as server:
        for text in "ab":
            assert cached(server, cold_replies, text) == 0
            wait_for_copies(server)
    sound = shutil.copytree(folder, tmp_path / "sound")
    for name, (damage, lost) in DAMAGE.items():
        shutil.rmtree(folder)
        shutil.copytree(sound, folder)
        damage(file_of(folder, "index"), file_of(folder, "pages"), page_bytes(folder))
        with serve() as server:
            assert cached(server, cold_replies, "a") == hit_without(sound, lost), name
            cached(server, cold_replies, "b")
        with serve() as server:
            assert [cached(server, cold_replies, text) for text in "ab"] == [HIT, HIT], name


def test_damage_under_a_running_server(serve, folder, cold_replies):
    with serve() as server:
        assert [cached(server, cold_replies, text) for text in "ab"] == [0, 0]
        flood(server)
        change(file_of(folder, "pages"), places_of_first_prompt(folder)[4] * page_bytes(folder), b"x" * 100)
        assert cached(server, cold_replies, "a") == 4 * 16
        assert "it is damaged" in server.log
        os.truncate(file_of(folder, "pages"), 0)
        assert cached(server, cold_replies, "b") == 0


def test_kills_during_writes(serve, cold_replies):
    """The disk holds three prompts, so its pages are being overwritten all the time."""

    def write_without_end(server, life):
        with contextlib.suppress(requests.RequestException):
            for number in itertools.count():
                prompts = [tokens("abc"[number % 3]), tokens(f"{life} {number}")]
                server.post("/v1/completions", {"prompt": prompts, "max_tokens": 1})

    pick, found = random.Random(0), 0
    for life in range(8):
        with serve("--kv-cache-dir-size", "1M") as server:
            found += sum(cached(server, cold_replies, text) for text in "abc")
            written = by_tier(server, "kv_cache_saved_bytes_total")["disk"]
            writer = threading.Thread(target=write_without_end, args=(server, life))
            writer.start()
            until(lambda written=written: by_tier(server, "kv_cache_saved_bytes_total")["disk"] > written)
            time.sleep(pick.random() / 50)
            server.process.kill()
            writer.join()
    assert found


def test_what_was_written_outlasts_a_kill(serve, cold_replies):
    with serve() as server:
        cached(server, cold_replies, "a")
        wait_for_copies(server)
        server.process.kill()
    with serve() as server:
        assert "found there" in server.log
        assert cached(server, cold_replies, "a") == HIT


def test_a_full_disk(serve, folder, cold_replies):
    with serve() as server:
        room = (PAGES + 5) * page_bytes(folder) + 4096
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, room))
        assert [cached(server, cold_replies, text) for text in "ab"] == [0, 0]
        flood(server)
        assert by_tier(server, "kv_cache_failed_saves_total")["disk"]
        assert server.log.count("Cannot write to --kv-cache-dir") == 1
        assert cached(server, cold_replies, "c") == 0
    assert server.process.returncode == 0
    with serve() as server:  # the room that there was went to the newest
        assert cached(server, cold_replies, "c") == HIT


def test_two_servers_share_a_folder_and_its_limit(serve, folder, cold_replies):
    limit = ["--kv-cache-dir-size", "1M"]
    with serve(*limit) as first, serve(*limit) as second:
        for server, text in [(first, "a"), (second, "b"), (first, "b"), (second, "a"), (second, "c")]:
            assert cached(server, cold_replies, text) == 0
            wait_for_copies(server)
        sizes = [path.stat().st_size for path in folder.glob("*.pages")]
        assert len(sizes) == 2 and all(sizes) and sum(sizes) == 1 << 20
    with serve(*limit) as server:
        assert cached(server, cold_replies, "a") == HIT


def test_files_are_private(serve, folder):
    with serve() as server:
        ask(server, "a")
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700


def test_keys_and_salts_stay_apart_when_the_keys_change(serve):
    def found(server, key, **fields):
        server.session.headers["X-Api-Key"] = key
        return ask(server, "a", **fields)[1].total()

    with serve("--api-key", "one", "two") as server:
        assert found(server, "one") == found(server, "two", cache_salt="s") == 0
    with serve("--api-key", "new", "two", "one") as server:
        assert found(server, "new") == found(server, "two") == found(server, "one", cache_salt="s") == 0
        assert found(server, "one") == found(server, "two", cache_salt="s") == HIT


def test_pages_serve_only_the_settings_that_made_them(serve, tmp_path):
    checkpoint = Checkpoint(families.glm4_moe(num_nextn_predict_layers=1))
    model = checkpoint.write(tmp_path / "model")

    def found(*flags):
        with serve(*flags, model=model) as server:
            return ask(server, "a")[1].total()

    changes = [
        [],
        ["--kv-cache-dtype", "fp8"],
        ["--quantize-on-load", 8],
        ["--quantize-on-load", 4],
        ["--hf-overrides", '{"rope_theta": 777}'],
        ["--no-batch-invariant"],
        ["--cpu-isa", "plain"],
        ["--load-format", "dummy"],
        ["--load-format", "dummy", "--seed", 1],
        ["-tp", 2],
        ["-tp", 2, "-ep"],
        ["--spec-method", "none"],
        [*speculate("mtp", 1), "--spec-model", checkpoint.write(tmp_path / "other")],
    ]
    for flags in changes:
        assert found(*flags) == 0, flags
    assert found("--max-num-seqs", 3, "--max-model-len", 350, *speculate("ngram", 2)) == HIT
    assert found(*speculate("mtp", 2)) == HIT

    # One weight changes, far from anything that a sample would see, and the file keeps its size and date.
    weights = model / "model.safetensors"
    before = weights.stat()
    change(weights, before.st_size // 2, b"\1\2")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert found() == 0
