"""Signals, and a device that fails."""

import json
import signal
import socket
import time

import pytest
from support.command import with_fault
from support.server import Server, until
from support.wire import ENDLESS, ONE_SLOT, connect, post_bytes, read_all, read_until, wait_for_load

FOREVER = ["--shutdown-timeout", 86400]


def terminate(server):
    server.process.terminate()
    until(lambda: server.get("/health").status_code == 503)


def test_sigterm_finishes_open_requests_and_refuses_new_ones(reciter_model):
    with Server(reciter_model, *ONE_SLOT, *FOREVER) as server, connect(server) as running:
        running.sendall(post_bytes(ENDLESS))
        wait_for_load(server, 1)
        with connect(server) as streamed, connect(server) as plain, connect(server):
            streamed.sendall(post_bytes({"prompt": "o", "stream": True}))
            plain.sendall(post_bytes({"prompt": "o"}))
            wait_for_load(server, 3)
            terminate(server)
            late = server.post("/v1/completions", {"prompt": "o"})
            assert (late.status_code, late.headers["Connection"]) == (503, "close")
            running.close()
            events = read_all(streamed)
            assert b'"finish_reason":"stop"' in events and b"[DONE]" in events and b"error" not in events
            assert b'"text":"k!"' in read_all(plain)
            assert server.process.wait(server.timeout) == 0


def test_sigterm_waits_until_a_long_reply_is_read(reciter_model):
    with Server(reciter_model, *FOREVER, "--max-model-len", 512) as server, connect(server) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        client.sendall(post_bytes({"prompt": "a" * 3_000_000}).replace(b"/v1/completions", b"/tokenize"))
        start = read_until(client, b"\r\n\r\n")
        terminate(server)
        body = (start + read_all(client)).split(b"\r\n\r\n")[1]
        assert len(json.loads(body)["tokens"]) == 3_000_000
        assert server.process.wait(server.timeout) == 0


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        (FOREVER, [signal.SIGINT]),
        (FOREVER, [signal.SIGTERM, signal.SIGTERM]),
        (["--shutdown-timeout", 1], [signal.SIGTERM]),
    ],
)
def test_what_is_still_open_at_the_end_gets_an_error(reciter_model, flags, numbers):
    with (
        Server(reciter_model, *ONE_SLOT, *flags) as server,
        connect(server) as streamed,
        connect(server) as plain,
    ):
        streamed.sendall(post_bytes({"prompt": [1] * 400_000, "stream": True}))
        read_until(streamed, b"\r\n\r\n")
        plain.sendall(post_bytes(ENDLESS))
        wait_for_load(server, 2)
        if len(numbers) > 1:
            terminate(server)
        server.process.send_signal(numbers[-1])
        assert b'"code":503}}\n\ndata: [DONE]\n\n' in read_all(streamed)
        assert read_all(plain).startswith(b"HTTP/1.1 503")
        assert server.process.wait(server.timeout) == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_a_device_fault_fails_requests_and_ends_the_process(tiny_model, streamed):
    with Server(tiny_model, **with_fault("device-error")) as server:
        reply = server.post("/v1/completions", {"prompt": [1], "n": 3, "stream": streamed})
        assert reply.status_code == (200 if streamed else 500)
        error = json.loads(reply.text.removeprefix("data: ").removesuffix("data: [DONE]\n\n"))["error"]
        assert error["code"] == 500 and "fell off the bus" in error["message"]
        assert server.process.wait(server.timeout) == 1
        assert "the device has failed: the card fell off the bus" in server.log


def test_a_hung_device_is_noticed(tiny_model):
    with Server(tiny_model, "--distributed-timeout-seconds", 1, **with_fault("stuck-step")) as server:
        reply = server.post("/v1/completions", {"prompt": [1]})
        assert reply.status_code == 503 and "did not finish a step within 1 s" in reply.text
        assert server.get("/health").status_code == 503
        assert server.process.wait(server.timeout) == 1 and "did not finish a step" in server.log


def test_neither_rest_nor_a_long_reply_counts_as_a_hung_device(reciter_model):
    with (
        Server(reciter_model, *ONE_SLOT, "--distributed-timeout-seconds", 1) as server,
        connect(server) as client,
    ):
        time.sleep(3.5)
        client.sendall(post_bytes(ENDLESS))
        time.sleep(3.5)
        assert server.get("/health").ok and server.get("/load").json()["server_load"] == 1


def test_a_hung_device_cannot_hold_up_the_end(tiny_model):
    with Server(tiny_model, **with_fault("stuck-step")) as server, connect(server) as client:
        client.sendall(post_bytes({"prompt": [1], "stream": True}))
        until(lambda: "The fault has set in" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert b'"code":503' in read_all(client)
        assert server.process.wait(server.timeout) == 1 and "still busy" in server.log
