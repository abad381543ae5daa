"""With offloaded experts a chunk may have 32,768 rows, and its buffers then pass 2 GiB."""

import random

import pytest
from support.checkpoint import write_config
from support.full_size import MODELS
from support.gpu import needs_gpu
from support.logprobs import distance
from support.server import Server

ROWS = 32768
SMALL = {"vocab_size": 1024, "eos_token_id": 1, "pad_token_id": 1, "n_routed_experts": 16}
TOLERANCE = 0.05  # other chunks round otherwise, which can tip a router


@needs_gpu
@pytest.mark.parametrize("model", ["glm", "glm5"])
def test_cuda_the_largest_chunk_agrees_with_small_ones(tmp_path, model):
    folder = write_config(tmp_path, MODELS[model](2) | SMALL)
    line = [folder, "--load-format", "dummy", "--skip-tokenizer-init"]
    line += ["--max-model-len", ROWS + 8, "--kv-cache-memory-bytes", "1G", "--max-num-seqs", 2]
    tokens = random.Random(0).choices(range(1024), k=ROWS)
    with Server(*line, "--max-num-batched-tokens", ROWS // 8, device="cuda") as server:
        expected = server.score(tokens)
    offload = ["--cpu-offload-gb", 1, "--offloaded-expert-pool-bytes", "64M"]
    with Server(*line, "--max-num-batched-tokens", ROWS, *offload, device="cuda") as server:
        found = server.score(tokens)
    distances = [distance(found[at : at + 1024], expected[at : at + 1024]) for at in range(0, ROWS, 1024)]
    assert max(distances) < TOLERANCE
