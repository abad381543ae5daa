"""nibble chat, through a pipe and on a pseudo-terminal."""

import contextlib
import json
import os
import re
import select
import subprocess
import time
from pathlib import Path

import pytest
from support.actor import write_actor
from support.command import run_nibble
from support.server import BINARY, Server, free_port
from support.stub_server import StubHandler, stub_server

DIM, PLAIN, UP, LEFT = "\x1b[2m", "\x1b[0m", "\x1b[A", "\x1b[D"
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}[cue]<think>"


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    script = ["Now I ", "know.</think>", "It is \x1b[31m09:30 ", "in Köln."]
    return write_actor(tmp_path_factory.mktemp("actor"), {"[cue]<think>": script}, TEMPLATE)


class Parrot(StubHandler):
    """Another maker's server. It numbers its replies, refuses "refuse", and never ends "go on"."""

    def do_GET(self):
        self.reply('{"data": [{"id": "parrot"}]}')

    def do_POST(self):
        body = self.read_json()
        self.server.bodies.append(body | {"key": self.headers["Authorization"]})
        said = body["messages"][-1]["content"]
        if said == "refuse":
            self.reply('{"error": {"message": "Too long."}}', 400)
            return
        self.begin_reply()
        self.send({"reasoning_content": "Hm."})
        with contextlib.suppress(OSError):
            while said == "go on":
                self.send({"content": "and on "})
                time.sleep(0.01)
            if said != "break off":
                self.send({"content": f"Reply {len(self.server.bodies)}."}, "stop")

    def send(self, delta, reason=None):
        self.wfile.write(
            f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': reason}]})}\n\n".encode()
        )


@pytest.fixture
def parrot():
    with stub_server(Parrot, bodies=[]) as server:
        yield server


def contents(body):
    return [message["content"] for message in body["messages"]]


def piped(text, *words, env=None):
    return run_nibble("chat", *words, input=text, env=env)


class Terminal:
    def __init__(self, *words, env=None):
        self.master, side = os.openpty()
        self.seen = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", BINARY, "chat", *map(str, words)],
            **dict.fromkeys(["stdin", "stdout", "stderr"], side),
            env=os.environ | {"TERM": "xterm", "LANG": "C"} | (env or {}),
        )
        os.close(side)

    def expect(self, text):
        """Returns the output up to it."""
        while text.encode() not in self.seen:
            assert select.select([self.master], [], [], 60)[0], self.seen
            self.seen += os.read(self.master, 4096)
        before, self.seen = self.seen.split(text.encode(), 1)
        return before.decode()

    def answer_prompt(self, keys):
        """Waits until the editor reads, which is just after it shows the prompt."""
        self.expect("> ")
        while Path(f"/proc/{self.process.pid}/stat").read_text().split()[2] != "S":
            time.sleep(0.005)
        self.type(keys)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)


@pytest.mark.parametrize("flags", [[], ["-tp", 2, "--api-key", "unused"]])
def test_a_model_answers_a_pipe(actor, tmp_path_factory, flags):
    temporary = tmp_path_factory.mktemp("t")
    run = piped("One?\r\n\nTwo?", actor, "--device", "cpu", *flags, env={"TMPDIR": str(temporary)})
    assert run.returncode == 0 and run.stdout == "It is \\x1b[31m09:30 in Köln.\n", run.stderr
    assert len(re.findall(r"^Now I know\.\n\[5 tokens, ", run.stderr, re.MULTILINE)) == 1
    assert "\x1b" not in run.stderr and list(temporary.iterdir()) == []


def test_thinking_is_dim_and_the_server_ends_with_the_chat(actor):
    with Terminal(actor, "--device", "cpu") as terminal:
        terminal.answer_prompt("x\x03")
        terminal.answer_prompt("Time?\r")
        shown = terminal.expect("[5 tokens")
        dim = "".join(re.findall(f"{re.escape(DIM)}(.*?){re.escape(PLAIN)}", shown))
        assert dim == "Now I know." and "in Köln." in shown
        terminal.process.kill()
        terminal.expect("Shutting down")


def test_a_model_that_does_not_start(tmp_path):
    run = piped("Hello\n", tmp_path, "--device", "cpu")
    assert run.returncode == 1 and "config.json" in run.stderr and "did not start" in run.stderr


def test_the_key_guards_the_ranks_of_its_own_server(actor):
    for flags, env in [(["--api-key", "sesame"], {}), ([], {"VLLM_API_KEY": "sesame"})]:
        assert "09:30" in piped("Hi\n", actor, "--device", "cpu", *flags, env=env).stdout
    ranks = ["-tp", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--distributed-timeout-seconds", 1]
    for flags, is_open in [([], True), (["--api-key", "sesame"], False)]:
        run = piped("Hi\n", actor, "--device", "cpu", *ranks, "--master-port", free_port(), *flags)
        assert run.returncode == 1 and ("Without --api-key" in run.stderr) == is_open


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--api-key", "a\nb"], "line break"),
        (["--tool-call-parser", "nope"], "--tool-call-parser"),
        (["--dry-run"], "nibble serve"),
    ],
)
def test_a_wrong_line_is_refused_before_the_model_is_looked_for(flags, complaint):
    run = piped("Hi\n", "nobody/nothing", "--device", "cpu", *flags)
    assert run.returncode == 1 and complaint in run.stderr and "nobody/nothing" not in run.stderr


def test_a_running_server(actor):
    with Server(actor, "--api-key", "sesame", "--reasoning-parser", "auto") as server:
        assert "needs the right --api-key" in piped("Hi\n", server.url, env={"OPENAI_API_KEY": "x"}).stderr
        run = piped("Hi\n", server.url + "/v1", "--api-key", "sesame", "--max-tokens", 3, "-tp", 2)
    assert run.stdout == "It is \\x1b[31m09:30 \n" and "stopped at the limit" in run.stderr
    assert "--tensor-parallel-size has no effect" in run.stderr


def test_a_pipe_is_one_message(parrot):
    flags = [
        "--system-prompt",
        "S",
        "--temperature",
        "0",
        "--no-think",
        "--default-chat-template-kwargs.style",
        "brief",
    ]
    address = parrot.url.removeprefix("http://")
    run = piped("\ufeffa\r\n\r\nb\\\n/exit\n", address, *flags, env={"OPENAI_API_KEY": "k"})
    assert run.returncode == 0 and run.stdout == "Reply 1.\n"
    assert list(map(contents, parrot.bodies)) == [["S", "a\n\nb\\\n/exit"]]
    expected = {"model": "parrot", "temperature": 0, "enable_thinking": False, "key": "Bearer k"}
    expected["chat_template_kwargs"] = {"style": "brief", "enable_thinking": False}
    assert parrot.bodies[0].items() >= expected.items()
    empty = piped(" \n", address)
    assert empty.returncode == 1 and "the input is empty" in empty.stderr


def test_commands(parrot):
    with Terminal(parrot.url, "--system-prompt", "S") as terminal:
        for keys, shown in [
            ("a\r", "Reply 1."),
            ("/help\r", "forget the conversation"),
            ("/claer\r", "forget the conversation"),
            ("/nothink\r", "\n"),
            ("/etc/hosts\r", "Reply 2."),
            ("/clear \r", "\n"),
            ("/think\r", "\n"),
            ("b\\\rc\r", "Reply 3."),
        ]:
            terminal.answer_prompt(keys)
            terminal.expect(shown)
        terminal.answer_prompt("/exit\r")
        assert terminal.process.wait(60) == 0
    said = [["S", "a"], ["S", "a", "Reply 1.", "/etc/hosts"], ["S", "b\nc"]]
    assert list(map(contents, parrot.bodies)) == said
    assert [body.get("enable_thinking") for body in parrot.bodies] == [None, False, True]


@pytest.mark.parametrize(
    ("said", "message"), [("refuse", "400: Too long."), ("break off", "ended its stream")]
)
def test_a_failed_turn_ends_a_pipe(parrot, said, message):
    run = piped(f"{said}\n", parrot.url)
    assert run.returncode == 1 and message in run.stderr and len(parrot.bodies) == 1


def test_editing_pasting_and_interrupting(parrot):
    with Terminal(parrot.url) as terminal:
        for keys, shown in [
            (f"Kln{LEFT}{LEFT}ö\r", "Reply 1."),
            (f"{UP}!\r", "Reply 2."),
            ("refuse\r", "Too long."),
            ("if x:\r\ty\r", "Reply 4."),
            ("go on\r", "and on "),
        ]:
            terminal.answer_prompt(keys)
            terminal.expect(shown)
        terminal.type("\x03")
        terminal.answer_prompt("last\r")
        terminal.expect("Reply 6.")
        terminal.answer_prompt("\x04")
        assert terminal.process.wait(60) == 0
    said = contents(parrot.bodies[-1])
    assert said[::2] == ["Köln", "Köln!", "if x:\n\ty", "go on", "last"]
    assert said[1:6:2] == ["Reply 1.", "Reply 2.", "Reply 4."] and said[7].startswith("and on ")
