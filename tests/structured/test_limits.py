"""A costly grammar concerns only its own request. bench/grammars.py measures how little."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.server import Server, until
from support.tokenizer import TOKEN_COUNT, add_words
from support.wire import connect, post_bytes, wait_for_load

LONG_TOKEN = "a" * 3000


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """It has one token so long that an ambiguous grammar needs a long time for it."""
    folder = Checkpoint(families.llama(vocab_size=300)).write(tmp_path_factory.mktemp("long"))
    return add_words(folder, {LONG_TOKEN: TOKEN_COUNT})


def threads_of(server):
    return set(Path(f"/proc/{server.process.pid}/task").iterdir())


@pytest.fixture(scope="module")
def impatient(long_model):
    flags = [
        "--structured-outputs-config.compile_seconds",
        1,
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
    ]
    with Server(long_model, *flags) as server:
        server.first_threads = threads_of(server)  # The one that sorts the vocabulary may end later.
        yield server
    assert server.process.returncode == 0, server.log


def ask_and_see_all_work_end(server, **fields):
    reply = server.post("/v1/completions", {"prompt": "a", **fields})
    until(lambda: threads_of(server) <= server.first_threads)
    assert server.complete("a", guided_choice=["bc"])["choices"][0]["text"] == "bc"
    return reply


def endless_schema(title="", count=20_000):
    """Each of its branches has to be compared with each other."""
    return {"title": title, "oneOf": [{"const": number} for number in range(count)]}


def ambiguous(count):
    """After n letters, it has a state for each way to share them among its groups."""
    return f"(a|aa|b){{{count}}}"


def test_compiling_has_a_time_limit(impatient):
    reply = ask_and_see_all_work_end(impatient, guided_json=endless_schema())
    assert reply.status_code == 400 and "more than 1 s of processor time" in reply.text


def test_compiling_has_a_memory_limit(long_model):
    """Each of its schemas doubles the number of cases."""
    schema = {"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]}] * 40}
    with Server(long_model) as server:
        reply = server.post("/v1/completions", {"prompt": "a", "guided_json": schema})
    assert reply.status_code == 400 and "256 MiB" in reply.text


def test_many_cases_of_a_wide_object_keep_to_the_memory_limit(long_model):
    """Each of its 2,048 cases would list all 4,000 names, which takes 1.6 GB."""
    schema = {"type": "object", "properties": {f"k{number}": True for number in range(4000)}}
    schema |= {"allOf": [{"anyOf": [{}, {}]}] * 11, "not": {"type": "null"}}
    with Server(long_model) as server:
        reply = server.post("/v1/completions", {"prompt": "a", "guided_json": schema})
        assert reply.status_code == 400 and "256 MiB" in reply.text
        assert server.memory_bytes("VmHWM") < 1 << 30


def test_a_first_mask_past_the_limits_is_a_refusal(impatient):
    reply = ask_and_see_all_work_end(impatient, guided_regex=f"({ambiguous(100)}|a|aaa){{3000}}")
    assert reply.status_code == 400 and "the grammar needs more than" in reply.text


def test_a_later_mask_past_the_limits_ends_its_reply(impatient):
    reply = ask_and_see_all_work_end(impatient, guided_regex=f"xy({ambiguous(100)}|a|aaa){{3000}}")
    assert reply.status_code == 500 and "too slow" in reply.text


@pytest.mark.parametrize("flags", [[], ["--spec-method", "ngram"]], ids=["undrafted", "drafted"])
def test_a_late_mask_changes_nothing_but_the_speed(long_model, device, flags):
    """Both patterns allow the same texts of this length. The first is slow from the fourth token."""

    def write(pattern):
        fields = {
            "max_tokens": 10,
            "min_tokens": 10,
            "seed": 1,
            "frequency_penalty": 1,
            "logit_bias": {TOKEN_COUNT: -100},
        }
        prompt = "xxxabxyxabyyyabzzzab"
        return server.complete(prompt, guided_regex=f"[x-z]{{3}}{pattern}", **fields)["choices"][0]["text"]

    with Server(long_model, *flags, device=device) as server:
        assert write(ambiguous(500)) == write("[ab]*")


def test_a_tool_past_the_limits_can_still_be_called(impatient):
    function = {"name": "f", "parameters": {"properties": {"a": endless_schema()}}}
    fields = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "max_tokens": 60,
    }
    fields |= {"parallel_tool_calls": False, "logit_bias": {ord("}"): 100}}
    (choice,) = impatient.chat([{"role": "user", "content": "go"}], **fields)["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}
    assert "Tool 'f': its whole schema is passed over" in impatient.log


def test_nobody_waits_for_a_whole_queue_of_slow_grammars(impatient):
    """Four threads cannot spend twelve seconds within the one for which a request may wait."""

    def ask(title):
        return impatient.post("/v1/completions", {"prompt": "a", "guided_json": endless_schema(title)})

    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, "abcdefghijkl"))
    assert {reply.status_code for reply in replies} == {400, 503}
    assert any("busy compiling" in reply.text for reply in replies)


def send_and_hold(server, body):
    connection = connect(server)
    connection.sendall(post_bytes(body))
    return connection


def test_slow_grammars_hold_up_no_other_and_stop_with_their_requests(long_model):
    """They may compile for an hour, so anything that waited for them would fail the test."""
    with Server(long_model, "--structured-outputs-config.compile_seconds", 3600) as server:
        schemas = [endless_schema(title, 50_000) for title in "112345"]
        held = [send_and_hold(server, {"prompt": "a", "guided_json": schema}) for schema in schemas]
        wait_for_load(server, len(held))
        for fields in [{"guided_choice": ["new"]}, {"response_format": {"type": "json_object"}}, {}]:
            server.complete("a", max_tokens=2, **fields)
        assert server.get("/load").json()["server_load"] == len(held)
        for connection in held:
            connection.close()
        wait_for_load(server, 0)
    assert server.process.returncode == 0, server.log


def test_the_cache_is_bounded(long_model):
    """More grammars than it holds, half of which are refused, and then 54 MB more."""

    def resident_mib():
        return server.memory_bytes() / (1 << 20)

    def ask(numbers):
        for number in numbers:
            schema = {"type": "banana" if number % 2 else "null", "title": str(number) * 300_000}
            reply = server.post("/v1/completions", {"prompt": "a", "guided_json": schema, "max_tokens": 1})
            assert reply.status_code == (400 if number % 2 else 200)

    # One arena, so that what a thread frees serves the next.
    with Server(long_model, env={"MALLOC_ARENA_MAX": "1"}) as server:
        ask(range(100, 180))
        before = resident_mib()
        ask(range(200, 260))
        assert resident_mib() - before < 30
