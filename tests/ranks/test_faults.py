"""A rank that dies or stalls is named, clients get an error, and every process ends."""

import os
import re
import shlex
import signal

import pytest
from support.command import with_fault
from support.machines import Node, is_running, started_ranks
from support.server import PATIENCE, Server, free_port, until

SOON = ["--distributed-timeout-seconds", 3]


def all_ended(server):
    until(lambda: not any(map(is_running, started_ranks(server.log).values())))
    return server.process.wait(PATIENCE)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("stuck-step", r"rank 1 \(process \d+\) did not finish a step within 3 s"),
        ("device-error", "rank 1: the card fell off the bus"),
        ("other-tokens", "rank 1: it has sampled other tokens than rank 0"),
    ],
)
def test_a_fault_within_a_step_fails_requests_and_health(tiny_model, fault, words):
    with Server(tiny_model, "-tp", 4, *SOON, **with_fault(fault)) as server:
        reply = server.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 8, "ignore_eos": True})
        assert reply.status_code == 503 and re.search("failed: " + words, reply.text), reply.text
        assert server.get("/health").status_code == 503
        assert all_ended(server) == 1 and re.search(words, server.log)


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "has ended"), (signal.SIGSTOP, "has been silent")]
)
def test_an_idle_server_notices_a_lost_rank(tiny_model, number, words):
    with Server(tiny_model, "-tp", 4, *SOON) as server:
        process = started_ranks(server.log)[2]
        os.kill(process, number)
        until(lambda: server.get("/health").status_code == 503)
        assert f"rank 2 (process {process}) {words}" in server.get("/health").text
        assert all_ended(server) == 1


def test_no_rank_outlives_rank_0(tiny_model):
    with Server(tiny_model, "-tp", 4) as server:
        server.process.kill()
        all_ended(server)
        assert f"rank 0 (process {server.process.pid}) has ended" in server.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_all_ranks_is_a_clean_stop(tiny_model, number):
    with Server(tiny_model, "-tp", 4) as server:
        for process in (*started_ranks(server.log).values(), server.process.pid):
            os.kill(process, number)
        assert all_ended(server) == 0 and "ERROR" not in server.log


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lost-writes", "did not finish the test of the link within 3 s"),
        ("wrong-sums", "rank 1 got wrong sums"),
        ("no-peer-access", "rank 1: peer access is not supported"),
        ("bad-address", "rank 1: an illegal memory access"),
    ],
)
def test_a_link_that_fails_its_test_is_replaced_by_a_safer_one(tiny_model, fault, words):
    with Server(tiny_model, "-tp", 2, *SOON, **with_fault(fault)) as server:
        assert server.complete([1, 2], max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        assert re.search(f"WARNING .*{words}.* Starting again with SAFER_LINK=1", server.log), server.log


@pytest.mark.parametrize(
    ("fault", "words"),
    [("wrong-sums", "rank 1 got wrong sums.*IOMMU"), ("bad-address", "rank 1: an illegal")],
)
def test_the_users_choice_of_link_stands(tiny_model, fault, words):
    with Node(tiny_model, "-tp", 2, **with_fault(fault, SAFER_LINK="0")) as node:
        log = node.failure()
    assert re.search(words, log) and "Starting again" not in log


def test_a_rank_that_is_stuck_loading_is_named(tiny_model):
    with Node(tiny_model, "-tp", 4, *SOON, **with_fault("stuck-load")) as node:
        assert re.search(r"ERROR \S+ \S+ rank 1 \(process \d+\) did not finish loading", node.failure())


def test_a_refusal_after_joining_ends_all_ranks(tiny_model):
    with Node(tiny_model, "-tp", 2, "--kv-cache-memory-bytes", "64K") as node:
        assert "does not fit the cache" in node.failure()


def test_too_few_devices_give_the_command_for_each_machine(tiny_model):
    flags = ["-tp", 4, "--api-key", "sesame", "--served-model-name", "it's mine"]
    with Node(tiny_model, *flags, **with_fault("three-devices")) as node:
        log = node.failure()
    commands = [shlex.split(line) for line in re.findall(r"On machine \d+: (.*)", log)]
    own = [word.replace("sesame", "SECRET") for word in node.process.args]
    others = [
        "--nnodes 2 --node-rank 0 --master-addr {}",
        "--nnodes 2 --node-rank 1 --master-addr {} --headless",
    ]
    assert commands == [own + words.format("ADDRESS_OF_MACHINE_0").split() for words in others]
    assert "needs 4 GPUs on this machine, but it shows 3" in log and "sesame" not in log


def test_a_missing_gloo_is_named(tiny_model):
    """No module lies beside the tests' copy of nibble."""
    flags = ["-tp", 2, "--nnodes", 2, "--master-port", free_port()]
    with (
        Node(tiny_model, *flags, **with_fault("")) as first,
        Node(tiny_model, *flags, "-r", 1, **with_fault("")) as second,
    ):
        assert "install libgloo-dev" in first.failure() and "install libgloo-dev" in second.failure()
        assert "Starting again" not in first.failure()
