"""TLS and Unix sockets."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess

import pytest
from support.server import BINARY, refused_start


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with self-signed certificates and keys for `server` and `client`. The latter key is locked."""
    folder = tmp_path_factory.mktemp("pem")
    for name, lock in ("server", ["-noenc"]), ("client", ["-passout", "pass:sesame"]):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *lock]
        command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


@contextlib.contextmanager
def listening(model, *flags):
    """Gives the address that a server logs, and the rest of its log as it comes."""
    command = [str(word) for word in (BINARY, "serve", model, "--device", "cpu", "--port", 0, *flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if "Listening on" in line).split()[-1], process.stderr
        finally:
            process.terminate()
        assert process.wait(20) == 0


def https(url, pem, client=False):
    context = ssl.create_default_context(cafile=pem / "server.crt")
    if client:
        context.load_cert_chain(pem / "client.crt", pem / "client.key", "sesame")
    assert url.startswith("https://")
    return http.client.HTTPSConnection(url.removeprefix("https://"), context=context, timeout=60)


def complete(connection, **fields):
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "\n", "temperature": 0, **fields}))
    return connection.getresponse()


def certified(pem):
    return ["--ssl-certfile", pem / "server.crt", "--ssl-keyfile", pem / "server.key"]


def test_https_carries_replies_streams_and_cancellation(reciter_model, pem):
    with listening(reciter_model, *certified(pem)) as (url, log):
        with pytest.raises((OSError, http.client.HTTPException)):
            complete(http.client.HTTPConnection(url.removeprefix("https://"), timeout=60))
        connection = https(url, pem)
        assert json.load(complete(connection, padding="x" * 3_000_000))["choices"][0]["text"] == "Why ñ€ok!"
        events = complete(connection, stream=True, max_tokens=2000, ignore_eos=True).read()
        assert events.count(b"data: {") == 2000 and events.endswith(b"data: [DONE]\n\n")
        assert complete(connection, stream=True, max_tokens=500_000, ignore_eos=True).readline()
        connection.close()
        assert any("the client left" in line for line in log)
        assert complete(https(url, pem)).status == 200


def test_a_clients_certificate_can_be_required(reciter_model, pem):
    flags = [*certified(pem), "--ssl-ca-certs", pem / "client.crt", "--ssl-cert-reqs", 2]
    with listening(reciter_model, *flags) as (url, _):
        with pytest.raises(OSError):
            complete(https(url, pem))
        assert complete(https(url, pem, client=True)).status == 200


def test_a_locked_key_opens_with_its_password(reciter_model, pem):
    flags = ["--ssl-certfile", pem / "client.crt", "--ssl-keyfile", pem / "client.key"]
    assert "--ssl-keyfile-password" in refused_start(reciter_model, *flags)
    with listening(reciter_model, *flags, "--ssl-keyfile-password", "sesame") as (url, _):
        assert url.startswith("https://")


def test_ciphers_can_be_limited(reciter_model, pem):
    assert "--ssl-ciphers" in refused_start(reciter_model, *certified(pem), "--ssl-ciphers", "absent")
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    context = ssl.create_default_context(cafile=pem / "server.crt")
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with listening(reciter_model, *certified(pem), "--ssl-ciphers", cipher) as (url, _):
        host, port = url.removeprefix("https://").split(":")
        with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as connection:
            assert connection.cipher()[0] == cipher


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--ssl-keyfile {}/server.key", "need --ssl-certfile"),
        ("--ssl-certfile {}/absent.crt", "absent.crt: No such file"),
        ("--ssl-certfile {}/server.key", "expected a certificate"),
        ("--ssl-certfile {}/server.crt", "see --ssl-keyfile"),
        ("--ssl-certfile {0}/client.crt --ssl-keyfile {0}/server.key", "mismatch"),
        ("--ssl-certfile {}/server.crt --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
    ],
)
def test_wrong_files_stop_the_start(reciter_model, pem, line, words):
    assert words in refused_start(reciter_model, *line.format(pem).split())


def test_a_unix_socket_replaces_a_stale_one_and_nothing_else(reciter_model, tmp_path):
    path = tmp_path / "s"
    path.write_text("precious")
    assert "--uds" in refused_start(reciter_model, "--uds", path) and path.read_text() == "precious"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with listening(reciter_model, "--uds", path):
        assert "in use" in refused_start(reciter_model, "--uds", path)
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(path))
        assert json.load(complete(connection))["choices"][0]["text"] == "Why ñ€ok!"
    assert not path.exists()
