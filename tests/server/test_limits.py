"""Past each limit on load comes a clear refusal, and then the server works as before."""

import contextlib
import json
import resource
import select
import socket

import pytest
from support.server import Server, until
from support.wire import ENDLESS, ONE_SLOT, connect, post_bytes, read_all, read_until, wait_for_load

POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
MIB = 1 << 20


def refusal(client):
    """The last reply on the connection, which must be an error."""
    received = read_until(client, b"}}")
    error = json.loads(received.split(b"\r\n\r\n")[-1])["error"]
    assert received.rsplit(b"HTTP/1.1 ", 1)[1].startswith(b"%d " % error["code"])
    return error["code"], error["message"]


def works(server):
    reply = server.post("/v1/completions", {"prompt": "o"}, headers={"Connection": "close"})
    return reply.ok and reply.json()["choices"][0]["text"] == "k!"


@pytest.mark.parametrize(
    "before",
    [CHUNKED, CHUNKED + b"3\r\n\nf\n\r\n", b"GET /health HTTP/1.1\r\n\r\n" + CHUNKED.replace(b"\r", b"")],
)
def test_an_endless_line_between_chunks(reciter, before):
    with connect(reciter) as client:
        client.sendall(before + b"0" * MIB)
        assert refusal(client) == (400, "The line before a chunk of the body is longer than 255 bytes.")
    assert works(reciter)


def test_long_lines_in_headers_and_chunks_pass(reciter):
    body = json.dumps({"prompt": "o", "padding": "f" * MIB}).encode()
    pieces = [body[:1], body[1:300], body[300:]]
    chunks = b"".join(b"%X\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n\r\n"
    with connect(reciter) as client:
        for _ in range(2):
            client.sendall(CHUNKED.replace(b"Host: a", b"Host: " + b"a" * 5000) + chunks)
            assert b'"text":"k!"' in read_until(client, b"system_fingerprint")


def test_a_huge_body_is_refused_before_it_is_sent(reciter):
    with connect(reciter) as client:
        client.sendall(POST + b"Expect: 100-continue\r\ncontent-length: 99999999999\r\n\r\n")
        assert refusal(client)[0] == 413


def test_an_endless_body_in_chunks(reciter):
    assert reciter.post("/tokenize", data=(b" " * MIB for _ in range(70))).status_code == 413


def test_deep_nesting(reciter):
    reply = reciter.post("/v1/completions", data=b'{"prompt": ' + b"[" * 1_000_000)
    assert reply.status_code == 400 and "maximum parsing depth" in reply.text


def test_bodies_on_their_way_share_a_limit(reciter):
    start = POST + b"Content-Length: %d\r\n\r\n" % (32 * MIB) + bytes(31 * MIB)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(reciter)) for _ in range(17)]
        for client in clients:
            client.sendall(start)
        refused = select.select(clients, [], [], reciter.timeout)[0]
        assert refusal(refused[0]) == (
            503,
            "The server is receiving over 512 MiB of requests; try again later.",
        )
        assert works(reciter)
    until(lambda: reciter.post("/tokenize", {"prompt": "a", "padding": "a" * 20 * MIB}).ok)


def test_bodies_of_open_requests_share_a_limit(one_slot):
    text = json.dumps(ENDLESS).encode().ljust(32 * MIB)
    with contextlib.ExitStack() as stack:
        for count in range(1, 33):
            stack.enter_context(connect(one_slot)).sendall(
                POST + b"Content-Length: %d\r\n\r\n" % len(text) + text
            )
            wait_for_load(one_slot, count)
        reply = one_slot.post("/tokenize", {"prompt": "a"})
        assert reply.status_code == 503 and "busy with 1024 MiB" in reply.text
    until(lambda: works(one_slot))


def test_connections(one_slot):
    resource.prlimit(one_slot.process.pid, resource.RLIMIT_NOFILE, (200, 200))
    with contextlib.ExitStack() as stack:
        # The session holds one more.
        *_, last, extra = (stack.enter_context(connect(one_slot)) for _ in range(150))
        assert refusal(extra) == (
            503,
            "The server has reached its limit of 150 connections; try again later.",
        )
        last.sendall(post_bytes({"prompt": "o"}))
        read_until(last, b'"text":"k!"')
        one_slot.session.close()
    until(lambda: works(one_slot))


@pytest.mark.parametrize(("flag", "limit"), [("--max-num-queued-reqs", 5), ("--max-num-queued-tokens", 300)])
def test_the_queue(reciter_model, flag, limit):
    waiting = post_bytes({"prompt": [1] * 100, "n": 2, "stream": True})
    with Server(reciter_model, *ONE_SLOT, flag, limit) as server:
        assert len(server.complete([1] * 100, n=8, max_tokens=1)["choices"]) == 8
        with connect(server) as running, connect(server) as second, connect(server) as third:
            running.sendall(post_bytes({**ENDLESS, "prompt": [1] * 299, "stream": True}))
            read_until(running, b"data: ")
            for client in second, third:
                client.sendall(waiting)
                assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
            reply = server.post("/v1/completions", {"prompt": "o"})
            assert reply.status_code == 503 and flag in reply.text
            assert server.get("/health").ok and server.post("/tokenize", {"prompt": "a"}).ok
        until(lambda: works(server))


def test_a_client_that_stops_reading_gets_fewer_events_and_loses_nothing(reciter):
    body = {"prompt": "\n", "max_tokens": 500, "ignore_eos": True, "n": 32, "logprobs": 20}
    with connect(reciter) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        client.sendall(post_bytes({**body, "temperature": 0, "stream": True}, "1.0"))
        start = read_until(client, b"\r\n\r\n")
        assert works(reciter)
        wait_for_load(reciter, 0)
        lines = (start + read_all(client)).split(b"\n")
    choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")]
    assert len(choices) < 500 * 32 * 0.75
    whole = reciter.complete(**body | {"n": 1}, temperature=0)["choices"][0]
    for index in range(32):
        own = [choice for choice in choices if choice["index"] == index]
        assert "".join(choice["text"] for choice in own) == whole["text"]
        assert [token for choice in own for token in choice["logprobs"]["tokens"]] == whole["logprobs"][
            "tokens"
        ]
