"""Other machines for a server: headless processes, network namespaces, and a link that can be cut."""

import contextlib
import ctypes
import os
import re
import select
import shutil
import socket
import subprocess
import threading
from pathlib import Path

from support.server import BINARY, DEVICE_FLAGS, PATIENCE, Process, Server, free_port, until


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def started_ranks(log):
    """The process id of each rank that a machine's first rank has started."""
    return {int(rank): int(process) for rank, process in re.findall(r"Rank (\d+) is process (\d+)", log)}


class Node(Process):
    """`nibble serve` on the plain CPU path, not waited for. As a context manager, it kills the process."""

    def __init__(self, model, *flags, binary=BINARY, env=None):
        super().__init__(binary, [model, "--port", 0, *DEVICE_FLAGS["plain"], *flags], env)

    def wait_for(self, text):
        until(lambda: text in self.log or self.process.poll() is not None)
        assert text in self.log, self.log

    def failure(self):
        """Waits for it to end by itself with status 1, and returns its log."""
        assert self.process.wait(PATIENCE) == 1, self.log
        until(lambda: not any(map(is_running, started_ranks(self.log).values())))
        return self.log


def sharing_one_gpu(ranks):
    """Flags, and each rank's environment. NCCL lets ranks share a GPU only if each seems to be a machine."""
    flags = [*DEVICE_FLAGS["cuda"], "-tp", ranks, "--nnodes", ranks, "--master-port", free_port()]
    return flags, [{"NCCL_HOSTID": f"machine-{rank}", "NCCL_IB_DISABLE": "1"} for rank in range(ranks)]


@contextlib.contextmanager
def ranks_on_one_gpu(model, ranks, *flags, memory=None, timeout=120):
    """A server whose ranks share the GPU. They reduce through NCCL alone, unless `memory` is given."""
    common, envs = sharing_one_gpu(ranks)
    way = f"--all-reduce-memory={memory}" if memory else "--disable-custom-all-reduce"
    flags = [*common, way, "--no-enable-dbo", "--max-num-seqs", 16, *flags]  # these start sooner
    with contextlib.ExitStack() as stack:
        others = [
            stack.enter_context(Node(model, *flags, "--node-rank", rank, env=envs[rank]))
            for rank in range(1, ranks)
        ]
        server = stack.enter_context(Server(model, *flags, device=None, env=envs[0], timeout=timeout))
        server.others = others
        yield server


class Relay:
    """Passes connections on to a loopback port, and records the bytes. Once cut, it falls silent."""

    def __init__(self, target_port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.seen = self.listener.getsockname()[1], bytearray()
        self._target, self._other, self._cut = ("127.0.0.1", target_port), {}, threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _accept(self):
        near = self.listener.accept()[0]
        try:
            far = socket.create_connection(self._target)
            self._other |= {near: far, far: near}
        except OSError:
            near.close()

    def _pass_on(self, source):
        with contextlib.suppress(OSError):
            if data := source.recv(1 << 16):
                self.seen += data
                self._other[source].sendall(data)
                return
        for end in (source, self._other[source]):
            del self._other[end]
            end.close()

    def _run(self):
        while not self._cut.is_set():
            for source in select.select([self.listener, *self._other], [], [], 0.02)[0]:
                if source is self.listener:
                    self._accept()
                elif source in self._other:
                    self._pass_on(source)

    def cut(self):
        self._cut.set()
        self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        for end in (self.listener, *self._other):
            end.close()


class Namespaces:
    """Two network namespaces with one cable between them. They have no names, so they end with their users.

    Making them raises OSError where that is not allowed. Within `on(machine)`, this thread's new sockets,
    threads and processes belong to that machine.
    """

    ADDRESSES = ("192.0.2.1", "192.0.2.2")
    _NETWORK = 0x40000000  # CLONE_NEWNET

    def __init__(self):
        self._home, self._machines = self._current(), []
        for _ in self.ADDRESSES:
            self._call("unshare", self._NETWORK)
            self._machines.append(self._current())
            self._call("setns", self._home, self._NETWORK)
        self._ip(
            0, f"link add cable0 type veth peer name cable1 netns /proc/{os.getpid()}/fd/{self._machines[1]}"
        )
        for machine, address in enumerate(self.ADDRESSES):
            self._ip(machine, f"address add {address}/24 dev cable{machine}")
            self._ip(machine, f"link set cable{machine} up")
            self._ip(machine, "link set lo up")

    @staticmethod
    def _current():
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    @staticmethod
    def _call(name, *arguments):
        if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
            raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")

    def _ip(self, machine, words):
        with self.on(machine):
            run = subprocess.run(
                [shutil.which("ip") or "/usr/sbin/ip", *words.split()], capture_output=True, text=True
            )
        if run.returncode:
            raise OSError(f"ip {words}: {run.stderr.strip()}")

    @contextlib.contextmanager
    def on(self, machine):
        before = self._current()
        self._call("setns", self._machines[machine], self._NETWORK)
        try:
            yield
        finally:
            self._call("setns", before, self._NETWORK)
            os.close(before)

    def cut(self):
        self._ip(1, "link set cable1 down")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for descriptor in (self._home, *self._machines):
            os.close(descriptor)
