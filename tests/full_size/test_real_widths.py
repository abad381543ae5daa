"""Two layers of each model at its real widths, with dummy weights: CUDA against the CPU and the sanitizer."""

import random
import shutil
import subprocess

import numpy as np
import pytest
from support.checkpoint import write_config
from support.full_size import MODELS
from support.gpu import needs_gpu
from support.logprobs import distance, generate
from support.server import BINARY, Server

DUMMY = ["--load-format", "dummy", "--max-model-len", "1024", "--max-num-seqs", "16"]
# Both sides round, the CPU to 8 bits, and that tips more routing choices the more experts there are.
TOLERANCES = {
    "flash": 0.08,
    "glm": 0.15,
    "glm5-quarter": 0.15,
    "command-a": 0.03,
    "north": 0.15,
    "qwen-27b": 0.05,
    "qwen-35b": 0.15,
}

pytestmark = [needs_gpu, pytest.mark.parametrize("model", TOLERANCES)]


@pytest.fixture
def folder(model, tmp_path):
    config = MODELS[model](2)
    if "sliding_window" in config:
        config["sliding_window"] = 48  # so that short prompts leave it
    if "index_topk" in config:
        config["index_topk"] = 64
    return write_config(tmp_path, config)


@pytest.mark.parametrize("card", [[], ["--imitate-shared-memory", "100K"]], ids=["own", "small"])
def test_cuda_agrees_with_the_cpu(model, folder, card):
    tokens = random.Random(0).choices(range(min(150000, MODELS[model](2)["vocab_size"])), k=140)
    # Kernels are chosen by the number of rows: two chunks of prefill, then 1, 3, 7 and 11 streams.
    batches = [
        ([tokens], 10),
        ([tokens[i : 2 * i + 1] for i in range(3)], 4),
        ([[t] for t in tokens[11:18]], 3),
        ([[t] for t in tokens[:11]], 3),
    ]
    with Server(folder, *DUMMY, *card, "--max-num-batched-tokens", 100, device="cuda", timeout=300) as cuda:
        prefilled = cuda.score(tokens)
        replies = [generate(cuda, prompts, count, seed=1) for prompts, count in batches]

    with Server(folder, *DUMMY, device="cpu", timeout=600) as cpu:
        expected = [
            [cpu.score(prompt + drawn) for prompt, (drawn, _) in zip(prompts, batch, strict=True)]
            for (prompts, _), batch in zip(batches, replies, strict=True)
        ]
    scored = expected[0][0][: len(prefilled)]
    assert np.std(scored) > 5 * TOLERANCES[model], "logprobs this flat would hide a fault"
    distances = {"prefill": distance(prefilled, scored)}
    for (prompts, count), batch, scores in zip(batches, replies, expected, strict=True):
        found = [logprobs for _, logprobs in batch]
        distances[f"{len(prompts)} streams"] = distance(found, [score[-count:] for score in scores])
    print(distances)
    assert max(distances.values()) < TOLERANCES[model], distances


def test_compute_sanitizer_finds_nothing(folder):
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    # On Hopper, the longest prompt has attention kernels of its own.
    cases = ["--input-len", "3,70,280", "--output-len", "8", "--streams", "1,11"]
    memory = ["--max-num-batched-tokens", "300", "--kv-cache-memory-bytes", "128M"]
    command = [BINARY, "bench", folder, "--device", "cuda", *DUMMY, *cases, *memory]
    run = subprocess.run([sanitizer, "--error-exitcode", "9", *command], capture_output=True, text=True)
    assert run.returncode == 0 and "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout[:6000] + run.stderr
