"""HTTP on bare sockets, for clients that wait, leave or misbehave."""

import json
import socket

from support.server import until

SITE = "https://chat.example"
# Hours of work: a test ends only if the server drops it.
ENDLESS = {"prompt": "\n", "max_tokens": 500_000, "ignore_eos": True}
# For a server that has room for that request, and makes all others wait.
ONE_SLOT = ["--max-num-seqs", 1, "--max-model-len", 1 << 19, "--kv-cache-memory-bytes", "200M"]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), server.timeout)


def post_bytes(body, version="1.1", headers=""):
    text = json.dumps(body)
    start = f"POST /v1/completions HTTP/{version}\r\nHost: a\r\n"
    return f"{start}{headers}Content-Length: {len(text)}\r\n\r\n{text}".encode()


def read_until(client, mark):
    received = b""
    while mark not in received:
        piece = client.recv(1 << 16)
        assert piece, received
        received += piece
    return received


def read_all(client):
    with client.makefile("rb") as file:
        return file.read()


def wait_for_load(server, load):
    until(lambda: server.get("/load").json() == {"server_load": load})
