"""Runs `nibble serve` as a user would, on a free loopback port."""

import contextlib
import functools
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import requests

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("NIBBLE_BINARY") or ROOT / "build" / "nibble").resolve()

# The fixed cache size lets many servers share one GPU. It holds the whole context of SmolLM2-135M.
DEVICE_FLAGS = {
    "plain": ["--device", "cpu", "--cpu-isa", "plain"],
    "cpu": ["--device", "cpu"],
    "cuda": ["--device", "cuda", "--kv-cache-memory-bytes", "256M"],
}
CACHE_VALUE_BYTES = {"plain": 4, "cpu": 2, "cuda": 2}
GLM_PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser", "glm47", "--reasoning-parser", "glm45"]
PATIENCE = 60  # only so that a hang fails the test


def until(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


@functools.cache
def has_gpu():
    """With NIBBLE_REQUIRE_GPU set, tests that need one run whatever the machine has, and so fail without."""
    if os.environ.get("NIBBLE_REQUIRE_GPU"):
        return True
    try:
        return "GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class StartupError(Exception):
    """The server ended before it answered /health."""

    def __init__(self, status, log):
        super().__init__(f"nibble ended with status {status}:\n{log}")
        self.status, self.log = status, log


class Process:
    """`nibble serve`, just started. `env` is laid over the environment, in which the hub is offline."""

    def __init__(self, binary, words, env):
        self._log = tempfile.NamedTemporaryFile(prefix="nibble-", suffix=".log")  # noqa: SIM115
        self._last_log = None
        self.process = subprocess.Popen(
            [str(word) for word in (binary, "serve", *words)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})},
        )

    @property
    def log(self):
        """Standard output and error so far. It stays readable after the process was stopped."""
        return Path(self._log.name).read_text(errors="replace") if self._last_log is None else self._last_log

    def memory_bytes(self, field="VmRSS"):
        """What is resident now, or with "VmHWM" the most that was."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split(f"{field}:")[1].split()[0])

    def processor_seconds(self):
        """Of the threads that are alive. Other load on the machine disturbs it less than the clock."""
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def stop(self):
        """Kills the process and returns its exit status. Safe to repeat."""
        self.process.kill()
        self.process.wait()
        self._last_log = self.log
        self._log.close()
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Server(Process):
    """A running server, and a context manager that stops it.

    `flags` follow those of `device` (a key of DEVICE_FLAGS, or None for none), so they win.
    `timeout` bounds the start and each request.
    """

    def __init__(self, model, *flags, device="cpu", env=None, timeout=120, binary=BINARY):
        self.timeout = timeout
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.session = requests.Session()
        self.session.trust_env = False  # no proxy stands between a test and its own server
        super().__init__(binary, [model, "--port", self.port, *DEVICE_FLAGS.get(device, []), *flags], env)
        try:
            self._wait_until_healthy()
        except BaseException:
            self.stop()
            raise

    def _wait_until_healthy(self):
        deadline = time.monotonic() + self.timeout
        while self.process.poll() is None:
            try:
                if self.session.get(f"{self.url}/health", timeout=1).ok:
                    return
            except requests.RequestException:
                pass
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer on /health in {self.timeout} s:\n{self.log}")
            time.sleep(0.03)
        raise StartupError(self.process.returncode, self.log)

    def get(self, path, **options):
        return self.session.get(self.url + path, **{"timeout": self.timeout, **options})

    def post(self, path, body=None, **options):
        """Sends `body` as JSON and returns the response, whatever its status."""
        return self.session.post(self.url + path, json=body, **{"timeout": self.timeout, **options})

    def call(self, path, **body):
        """The JSON reply to a request that must succeed."""
        try:
            response = self.post(path, body)
        except requests.RequestException as error:
            raise AssertionError(f"no reply from {path}: {error}\n{self.log}") from None
        assert response.status_code == 200, f"{response.status_code} {response.text}\n{self.log}"
        return response.json()

    def complete(self, prompt, **fields):
        return self.call("/v1/completions", prompt=prompt, **fields)

    def chat(self, messages, **fields):
        return self.call("/v1/chat/completions", messages=messages, **fields)

    def score(self, tokens):
        """The logprob of each token but the first, given those before it."""
        reply = self.complete(tokens, max_tokens=1, temperature=0, echo=True, logprobs=0)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]

    def stop(self):
        """Gives it time to end cleanly first."""
        self.session.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        return super().stop()


def refused_start(model, *flags, **options):
    """The log of a start-up that must end with an error status: neither a running server nor a signal."""
    try:
        with Server(model, *flags, **options) as server:
            raise AssertionError(f"the server started:\n{server.log}")
    except StartupError as error:
        assert error.status > 0, error
        return error.log
