"""Runs the manual's `nibble` and `curl` commands in a shell, with a small model and small sizes."""

import os
import re
import shlex
import signal
import subprocess
import time

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.server import BINARY, ROOT, Server, free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# docs/getting-started.md says that these are only parsed.
NEEDS_MORE_HARDWARE = re.compile("--nnodes|bench kernels|--cpu-offload-gb|--imitate-ranks")
MODELS = (
    r"(cyankiwi|HuggingFaceTB|Qwen|zai-org)/\S+|\./(my-model|GLM)\S*|\b(MODEL|FLASH)\b|\S+-4bit|build/flash-6"
)
CERTIFICATE = (
    "openssl req -x509 -newkey ed25519 -noenc -subj /CN=localhost -out fullchain.pem -keyout privkey.pem"
)


def commands_of(page):
    text = re.sub(r"\\\n|(?<=[{,])\n(?=      )", "", page.read_text())
    lines = re.findall(r"^(?:    (?:.*[|)] +|build/)?nibble|(?:    )?curl) .*", text, re.MULTILINE)
    return [re.sub(" +# .*", "", line.strip()) for line in lines]


def scaled_down(command, model, port):
    stand_ins = {
        "build/nibble": "nibble",
        r"(nibble bench suite)(?! --base-url)": r"\1 --base-url http://127.0.0.1:8000",
        "bench suite": "bench suite --only 'decode 1 x|200 new' --rounds 1",
        "(bench suite|bench serve)": r"\1 --vocab-size 256 --output-len 8",
        r"(?<=[ ,x])(\d+)K\b": r"\1",
        r"\b(8192|4096|4000|1024|512|400)\b": "48",
        "202752": "2048",
        "--baseline": "--tolerance 1 --baseline",
        r"/usr/share/\S+": "book.txt",
        "git diff": "cat book.txt",
        "curl": "curl --fail-with-body",
        r"0\.0\.0\.0": "127.0.0.1",
        r"[\w.-]+:8000": f"127.0.0.1:{port}",
        MODELS: str(model),
    }
    for pattern, replacement in stand_ins.items():
        command = re.sub(pattern, replacement, command)
    return command


def serve_until_healthy(command, **shell):
    port = free_port()
    probe = ["curl", "-skf", f"{'https' if '--ssl' in command else 'http'}://127.0.0.1:{port}/health"]
    with subprocess.Popen(
        f"{command} --port {port}", stdin=subprocess.DEVNULL, start_new_session=True, **shell
    ) as process:
        deadline = time.monotonic() + 60
        try:
            while subprocess.run(probe).returncode:
                assert process.poll() is None and time.monotonic() < deadline, command
                time.sleep(0.03)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = families.glm4_moe_lite(num_nextn_predict_layers=1, num_attention_heads=4, num_key_value_heads=4)
    return Checkpoint(config).write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--threads", 1, "--override-generation-config.max_new_tokens", 200) as started:
        yield started


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_commands_run(page, model, server, tmp_path):
    environment = {
        "PATH": f"{BINARY.parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "*",
    }
    shell = {"shell": True, "cwd": tmp_path, "env": os.environ | environment}
    (tmp_path / "book.txt").write_text("A river shapes the land that it flows through. " * 4)
    (tmp_path / "key.txt").write_text("key\n")
    subprocess.run(CERTIFICATE, check=True, **shell)
    for command in commands_of(page):
        if NEEDS_MORE_HARDWARE.search(command):
            continue
        command = scaled_down(command, model, server.port)
        if "nibble serve" in command:
            serve_until_healthy(command, **shell)
        else:
            subprocess.run(command, check=True, input=b"Hello", timeout=120, **shell)


def test_every_command_parses():
    """All faults of a line are reported together, so a single one shows that the rest passed."""
    lines = [line for page in ROOT.glob("*.md") for line in commands_of(page)]
    lines += [line for page in (ROOT / "docs").rglob("*.md") for line in commands_of(page)]
    commands = re.findall(r"nibble (.*?)(?: > .*)?$", "\n".join(lines), re.MULTILINE)
    faults = {}
    for command in commands:
        words = shlex.split(command)
        run = subprocess.run([BINARY, *words, "--the-end"], capture_output=True, text=True, timeout=120)
        if len(run.stderr.splitlines()) != 1 or "unknown flag --the-end" not in run.stderr:
            faults[command] = run.stderr
    assert len(commands) > 20 and faults == {}
