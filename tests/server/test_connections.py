"""The small routes, and clients that wait, leave or share a connection."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.actor import chain_checkpoint
from support.server import Server, refused_start
from support.wire import ENDLESS, connect, post_bytes, read_all, read_until, wait_for_load


def test_small_routes(reciter, reciter_model):
    for response in reciter.get("/health"), reciter.get("/ping/?a=b"), reciter.post("/ping"):
        assert (response.status_code, response.content) == (200, b"")
    assert reciter.get("/version").json()["version"].count(".") == 2
    models = reciter.get("/v1/models").json()
    assert models["object"] == "list"
    assert [(m["id"], m["object"], m["root"], m["max_model_len"]) for m in models["data"]] == [
        (name, "model", str(reciter_model), 512) for name in ("reciter", "alias")
    ]


def test_it_listens_on_loopback_and_names_a_busy_port(reciter, tiny_model):
    assert f"Listening on http://127.0.0.1:{reciter.port}" in reciter.log
    log = refused_start(tiny_model, "--port", reciter.port)
    assert "in use" in log and "--port" in log


def test_request_ids(reciter, tiny_model):
    assert reciter.complete("o", request_id="a\r\nb")["id"] == "cmpl-a\r\nb"
    assert reciter.complete("o")["id"] != reciter.complete("o")["id"]
    assert "X-Request-Id" not in reciter.post("/v1/completions", {"prompt": "o"}).headers
    with Server(tiny_model, "--enable-request-id-headers", "--disable-uvicorn-access-log") as server:
        given = server.post(
            "/v1/completions", {"prompt": "o", "request_id": "a"}, headers={"X-Request-Id": "b"}
        )
        drawn = server.post("/v1/completions", {"prompt": "o"}, headers={"X-Request-Id": "b" * 300})
    assert (given.headers["X-Request-Id"], given.json()["id"]) == ("b", "cmpl-b")
    assert drawn.json()["id"] == "cmpl-" + drawn.headers["X-Request-Id"] and len(drawn.json()["id"]) == 37
    assert "POST /v1/completions 200" in reciter.log and "POST" not in server.log


@pytest.mark.parametrize("streamed", [False, True])
def test_leaving_cancels_running_and_waiting_requests(one_slot, streamed):
    with connect(one_slot) as running:
        running.sendall(post_bytes({**ENDLESS, "stream": streamed}))
        wait_for_load(one_slot, 1)
        with connect(one_slot) as waiting:
            waiting.sendall(post_bytes({**ENDLESS, "stream": streamed, "n": 3}))
            wait_for_load(one_slot, 2)
            waiting.sendall(b"\r\nstray bytes")
        wait_for_load(one_slot, 1)
    assert one_slot.complete("o")["choices"][0]["text"] == "k!"
    wait_for_load(one_slot, 0)
    assert one_slot.log.count("the client left") == 2


def test_a_stop_string_frees_the_slot(one_slot):
    assert [choice["text"] for choice in one_slot.complete(**ENDLESS, stop="y", n=2)["choices"]] == ["Wh"] * 2


def test_a_waiting_stream_gets_comments_and_no_early_chunk(one_slot):
    with connect(one_slot) as running, connect(one_slot) as waiting:
        running.sendall(post_bytes({**ENDLESS, "stream": True}))
        read_until(running, b"data: ")
        waiting.sendall(post_bytes({"prompt": "o", "stream": True}))
        assert b"data: " not in read_until(waiting, b": keep-alive\n\n")
        running.close()
        assert b'"text":"k"' in read_until(waiting, b"data: [DONE]")


def test_a_waiting_stream_gets_pings_as_often_as_asked(tiny_model):
    flags = ["--sse-keep-alive-interval", 1, "--max-num-seqs", 1, "--stream-interval", 1 << 20]
    flags += ["--hf-overrides.max_position_embeddings", "128K"]
    body = {"prompt": "A", "stream": True, "ignore_eos": True, "max_tokens": 100_000}
    # Only the first token goes out at once, so without the flag ten seconds of silence would follow.
    with (
        Server(tiny_model, *flags) as server,
        server.post("/v1/completions", body, stream=True, timeout=8) as reply,
    ):
        assert [line for line, _ in zip(reply.iter_lines(1), range(3), strict=False)][2] == b": keep-alive"


def test_a_stream_whose_tokens_give_no_events_gets_pings(tmp_path):
    """The model thinks without end, and the thinking is not sent."""
    endless = chain_checkpoint({ord(">"): ord("m"), ord("m"): ord("m")})
    model = endless.write(tmp_path, chat_template="{# </think> #}{{ messages[0].content }}<think>")
    flags = ["--sse-keep-alive-interval", 1, "--reasoning-parser", "auto"]
    body = {"input": "A", "stream": True, "include_reasoning": False}
    with Server(model, *flags) as server, server.post("/v1/responses", body, stream=True, timeout=8) as reply:
        events = (line for line in reply.iter_lines(1) if line.startswith(b"event: "))
        assert [next(events) for _ in range(3)][1:] == [b"event: response.in_progress"] * 2


def test_pipelined_requests_are_answered_in_order(reciter):
    with connect(reciter) as client:
        client.sendall(
            post_bytes({"prompt": "o", "stream": True})
            + b"HEAD /version HTTP/1.1\r\nHost: a\r\n\r\n"
            + post_bytes({"prompt": "o"}, headers="Connection: close\r\n")
        )
        _, streamed, head, plain = read_all(client).split(b"HTTP/1.1 200 OK\r\n")
    assert b"[DONE]" in streamed and head.endswith(b"\r\n\r\n") and b'"text":"k!"' in plain


def test_a_stream_through_an_http_1_0_proxy(reciter):
    with connect(reciter) as client:
        client.sendall(post_bytes({"prompt": "o", "stream": True}, "1.0", "Connection: keep-alive\r\n"))
        headers, body = read_all(client).split(b"\r\n\r\n")
    assert b"Content-Length" not in headers and body.startswith(b"data: {") and body.endswith(b"[DONE]\n\n")


def test_a_chunked_body(reciter):
    response = reciter.post("/v1/completions", data=iter([b'{"prompt"', b': "o"}']))
    assert response.json()["choices"][0]["text"] == "k!"


def test_clients_that_leave_at_any_point_harm_no_other(reciter):
    def visit(index):
        request = post_bytes({"prompt": "\n", "stream": index % 2 == 0, "n": 4, "logprobs": 5})
        with connect(reciter) as client:
            client.sendall(request[: index if index % 5 == 0 else None])
            if index % 5 > 2:
                client.recv(index)
        with connect(reciter) as client:
            client.sendall(post_bytes({"prompt": "\n", "max_tokens": 1 + index % 4}, "1.0"))
            return json.loads(read_all(client).split(b"\r\n\r\n")[1])["choices"][0]["text"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(visit, range(200))) == ["W", "Wh", "Why", "Why "] * 50
    wait_for_load(reciter, 0)
