"""Whole models, with synthetic weights, on a GPU of 80 GB."""

import gzip
import itertools
import json
import re

import numpy as np
from safetensors import safe_open
from support.checkpoint import write_config
from support.full_size import command_a
from support.gpu import needs_gpu
from support.logprobs import distance
from support.machines import ranks_on_one_gpu
from support.server import Server

FLASH_FLAGS = [
    *("--trust-remote-code", "--served-model-name", "glm-4.7-flash"),
    *("--max-model-len", 202752, "--gpu-memory-utilization", 0.7),
]
LONG_CHAT = [
    {"role": "user", "content": "The quick brown fox jumps over the lazy dog. " * 2700 + "\n\nSummarize."}
]
TOLERANCE = 0.08


def listed_tensors(table):
    """{name: (dtype, shape)} from lines whose names hold ranges such as {1..47}."""
    tensors = {}
    for line in table.read_text().splitlines():
        if line.startswith("#"):
            continue
        pattern, dtype, shape, _ = line.split("\t")
        ranges = [range(int(a), int(b) + 1) for a, b in re.findall(r"\{(\d+)\.\.(\d+)\}", pattern)]
        for numbers in itertools.product(*ranges):
            tensors[re.sub(r"\{.*?\}", "{}", pattern).format(*numbers)] = (dtype, json.loads(shape))
    return tensors


def test_synthetic_flash_has_the_published_layout(published, flash_folder):
    found = {}
    for path in flash_folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found |= {name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in slices.items()}
    assert found == listed_tensors(
        published / "cyankiwi-GLM-4.7-Flash-AWQ-4bit" / "tensors.reconstructed.tsv"
    )


def ask_long_chat(server, count=50):
    """The prompt's tokens, the reply's, and the reply's logprobs."""
    reply = server.chat(
        LONG_CHAT, model="glm-4.7-flash", max_tokens=count, logprobs=True, return_token_ids=True
    )
    (choice,) = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert reply["usage"]["prompt_tokens"] > 27000 and choice["message"]["content"]
    assert len(logprobs) == count and all(-40 < logprob <= 0 for logprob in logprobs), logprobs
    return reply["prompt_token_ids"], choice["token_ids"], logprobs


@needs_gpu
def test_flash_answers_a_long_chat_alike_at_two_chunk_sizes(glm_tokenizer, flash_folder, tmp_path):
    for file in [*flash_folder.iterdir(), *glm_tokenizer.iterdir()]:
        (tmp_path / file.name).symlink_to(file)
    with Server(tmp_path, *FLASH_FLAGS, device=None, timeout=300) as server:
        prompt, reply, decoded = ask_long_chat(server)
        in_large_chunks = server.score(prompt + reply)
    print(server.log)
    assert "55296 bytes per token" in server.log  # with the MTP layer
    with Server(tmp_path, *FLASH_FLAGS, "--max-num-batched-tokens", 1000, device=None, timeout=300) as server:
        ask_long_chat(server)
        in_small_chunks = server.score(prompt + reply)

    assert np.std(decoded) > 5 * TOLERANCE, "logprobs this flat would hide a fault"
    distances = {
        "prompt": distance(in_small_chunks, in_large_chunks),
        "reply": distance(in_small_chunks[-50:], decoded),
    }
    print(distances)
    assert max(distances.values()) < TOLERANCE, distances


@needs_gpu
def test_flash_on_two_ranks_answers_a_long_chat(glm_tokenizer, flash_folder, tmp_path):
    for file in [*flash_folder.iterdir(), *glm_tokenizer.iterdir()]:
        (tmp_path / file.name).symlink_to(file)
    flags = [
        "--served-model-name",
        "glm-4.7-flash",
        "--max-model-len",
        32768,
        "--kv-cache-memory-bytes",
        "2G",
    ]
    with ranks_on_one_gpu(tmp_path, 2, *flags, timeout=300) as server:
        prompt, reply, decoded = ask_long_chat(server, 24)
    print(server.log)
    with Server(tmp_path, *flags, device="cuda", timeout=300) as server:
        assert distance(server.score(prompt + reply)[-24:], decoded) < 2 * TOLERANCE  # few values


@needs_gpu
def test_command_a_with_zero_points_completes(published, tmp_path):
    folder = write_config(tmp_path, command_a())
    packed = (published / "command-a-03-2025" / "tokenizer.json.gz").read_bytes()
    (folder / "tokenizer.json").write_bytes(gzip.decompress(packed))
    with Server(
        folder, "--load-format", "dummy", "--max-model-len", 8192, device=None, timeout=600
    ) as server:
        reply = server.complete("San Francisco is a", max_tokens=16, logprobs=0, return_token_ids=True)
        (choice,) = reply["choices"]
        scored = server.score(choice["prompt_token_ids"] + choice["token_ids"])
    print(server.log, choice["text"])
    assert choice["text"] and choice["finish_reason"] == "length"
    assert distance(choice["logprobs"]["token_logprobs"], scored[-16:]) < 2 * TOLERANCE  # few values
