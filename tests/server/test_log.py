"""What the log leaves out. One that nobody reads holds up nothing."""

import os
import pty
import re
import socket
import subprocess

import pytest
import requests
from support.server import BINARY, Server


def socket_pair():
    return [end.detach() for end in socket.socketpair()]


@pytest.mark.parametrize("channel", [os.pipe, pty.openpty, socket_pair])
def test_lines_are_dropped_and_counted(tiny_model, channel):
    reader, writer = channel()
    command = [BINARY, "serve", tiny_model, "--device", "cpu", "--port", "0", "--disable-log-stats"]
    with (
        subprocess.Popen(command, stdout=writer, stderr=writer) as process,
        open(reader, errors="replace") as log,
        requests.Session() as session,
    ):
        try:
            os.close(writer)
            session.trust_env = False
            url = next(line for line in log if "Listening on" in line).split()[-1]

            def dropped():
                page = session.get(f"{url}/metrics", timeout=60).text
                return int(re.search(r"^vllm:log_lines_dropped_total\S+ (\d+)", page, re.M)[1])

            def overfill():
                before = dropped()
                while dropped() == before:
                    for _ in range(50):
                        assert session.get(f"{url}/{'x' * 200}", timeout=60).status_code == 404

            overfill()
            assert session.get(f"{url}/health", timeout=60).ok
            counted = dropped()
            for line in log:
                if "lines were dropped" in line:
                    break
                dropped()  # gives the server a line to write
            assert int(line.split()[3]) >= counted > 0
            overfill()
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_some_paths_may_be_left_out(tiny_model):
    with Server(tiny_model, "--disable-access-log-for-endpoints", "/health, /ping") as server:
        assert server.get("/ping").ok and server.get("/version").ok
        assert re.findall(r"GET (/\w+)", server.log) == ["/version"]
