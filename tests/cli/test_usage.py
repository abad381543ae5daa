"""Help, and command lines that are refused before any model is opened."""

import re
import shlex

import pytest
from support.command import run_nibble
from support.server import ROOT

COMMANDS = [
    "serve",
    "chat",
    "perplexity",
    "inspect",
    "check",
    "bench",
    "bench suite",
    "bench serve",
    "bench kernels",
]


def test_help_and_version():
    assert re.fullmatch(r"nibble \d+\.\d+\.\d+\n", run_nibble("--version").stdout)
    assert "nibble serve" in run_nibble("--help").stdout
    bare = run_nibble()
    assert bare.returncode == 2 and "nibble serve" in bare.stderr
    unknown = run_nibble("sevre")
    assert unknown.returncode == 2 and "'sevre'; did you mean serve?" in unknown.stderr


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_a_screen_and_its_examples_parse(command):
    run = run_nibble(*command.split(), "--help")
    lines = run.stdout.splitlines()
    assert run.returncode == 0 and len(lines) < 24 and max(map(len, lines)) < 80, run.stdout
    assert run_nibble("help", *command.split()).stdout == run.stdout
    examples = re.findall(r"^  nibble (.*)", run.stdout, re.MULTILINE)
    assert examples
    for example in examples:  # all faults are reported, so a single one shows that the rest passed
        (complaint,) = run_nibble(*shlex.split(example), "--the-end").stderr.splitlines()
        assert "unknown flag --the-end" in complaint


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_flag_of_the_help(command):
    flags = re.findall(r"^  (--[a-z-]+)", run_nibble(*command.split(), "--help=all").stdout, re.MULTILINE)
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert len(flags) > 3
    assert [flag for flag in flags if f"`{flag}`" not in manual] == []


def test_help_on_a_subject():
    def flags(subject):
        run = run_nibble("serve", "m", "--wrong", subject)
        return re.findall(r"^  --([a-z-]+)", run.stdout, re.MULTILINE)

    assert flags("--help=kv_cache") == [
        "kv-cache-memory-bytes",
        "kv-cache-dtype",
        "kv-cache-dir",
        "kv-cache-dir-size",
    ]
    assert flags("--help=Network")[:3] == ["host", "port", "uds"]
    assert flags("-h") == flags("--help")
    nothing = run_nibble("serve", "--help=zebra")
    assert nothing.returncode == 2 and "--help=all" in nothing.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve", ["no model"]),
        ("serve a b", ["'b'"]),
        ("serve a --model b", ["twice"]),
        ("serve m --max-model-lne 8", ["did you mean --max-model-len"]),
        ("serve m --no-enable-prefix-cacheing", ["did you mean --no-enable-prefix-caching"]),
        ("serve m --PORT 1", ["did you mean --port"]),
        ("serve m --tp 2", ["did you mean --tensor-parallel-size"]),
        ("serve m --max 8", ["ambiguous", "--max-num-seqs"]),
        ("serve m --port", ["--port needs a value"]),
        ("serve m --port 65536", ["--port", "65535"]),
        ("serve m --max-model-len 1.5", ["--max-model-len", "'1.5'"]),
        ("serve m --gpu-memory-utilization 90", ["--gpu-memory-utilization", "'90'"]),
        ("serve m --gpu-memory-utilization nan", ["--gpu-memory-utilization"]),
        ("serve m --quantize-on-load 3", ["4|8"]),
        ("serve m --dtype float32", ["--dtype"]),
        ("serve m -q gguf", ["--quantization"]),
        ("serve m --hf-overrides [1]", ["JSON object"]),
        ("serve m --port.x 1", ["dotted"]),
        ("serve m --streams 2", ["unknown flag --streams"]),
        ("serve m --config absent.yaml", ["absent.yaml"]),
        ("bench m --streams 1,,2", ["--streams"]),
        ("bench m --input-len 0", ["--input-len"]),
        ("serve m --no-enable-chunked-prefill", ["--no-enable-chunked-prefill"]),
        (
            "serve m -pp 4 --middleware x --enable-lora --offload-group-size 4",
            ["--pipeline-parallel-size", "--middleware", "--enable-lora", "--offload-group-size"],
        ),
    ],
)
def test_a_wrong_line_is_refused_by_name(line, words):
    run = run_nibble(*line.split())
    assert run.returncode == 2 and all(word in run.stderr for word in words), run.stderr


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("port: [1, 2", "line 2"),
        ("- port", "port: 8000"),
        ("prot: 1", "did you mean --port"),
        ("port: [1, 2]", "one value"),
        ("port: 1\n---\nhost: a", "second document"),
        (
            "hf-overrides:\n\ta: 1",
            "line 2: not YAML: found character that cannot start any token; indent with spaces",
        ),
        ("port:\u00a01\nhost: a", "no-break spaces"),
        ('model: "C:\\Users\\me"', "single quotes"),
        ('model: "C:\\models"', "single quotes"),
        ("served-model-name: K\udcf6ln", "save the file as UTF-8"),
        ("config: other.yaml", "another"),
        ("hf-overrides: &a {b: *a}", "4096"),
    ],
)
def test_a_wrong_config_file_is_named(tmp_path, text, word):
    (tmp_path / "flags.yaml").write_text(text, "utf-8", "surrogateescape")
    run = run_nibble("serve", "m", "--config", tmp_path / "flags.yaml")
    assert run.returncode == 2 and "flags.yaml" in run.stderr and word in run.stderr, run.stderr
