"""A GPU attends long chunks of a prompt with other kernels than short ones. Both must agree with the CPU."""

import random

import pytest
from support.checkpoint import Checkpoint
from support.drafting import speculate
from support.families import cohere2, glm4_moe, glm4_moe_lite
from support.formats import BF16, Gptq
from support.gpu import needs_gpu
from support.logprobs import decoding_distance, distance, score_together
from support.machines import ranks_on_one_gpu
from support.server import Server

# Every token takes every expert, so rounding cannot tip a router.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4}
LONG = {"max_position_embeddings": 18000}
MODELS = {
    "gqa": (glm4_moe(**EXPERTS, **LONG), BF16),
    "windows": (cohere2(sliding_window=300, **LONG), BF16),
    "mla": (glm4_moe_lite(**EXPERTS, **LONG), BF16),
    "mla_in_activation_order": (glm4_moe_lite(**EXPERTS, **LONG), Gptq(reordered=True)),
}
# Short and long chunks in one step, in both orders; then a context that is copied out in two stretches.
BATCHES = [[5, 300, 40, 256, 255], [17000]]
COMPARED = 400  # the last logprobs of each prompt
ROUNDING = 0.03


def score(server, batches):
    scores = []
    for lengths in batches:
        prompts = [random.Random(length).choices(range(256), k=length) for length in lengths]
        scores += [logprobs[-COMPARED:] for logprobs in score_together(server, prompts)]
    return scores


@needs_gpu
@pytest.mark.parametrize("model", MODELS)
def test_cuda_agrees_with_the_cpu(model, tmp_path):
    folder = Checkpoint(*MODELS[model]).write(tmp_path)
    # The fast CPU path rounds the inputs of integer weights, and the plain one is too slow for long contexts.
    reference, batches = ("cpu", BATCHES) if MODELS[model][1] is BF16 else ("plain", BATCHES[:1])
    with Server(folder, device=reference) as server:
        expected = score(server, batches)
    for chunk, family in ((200, "auto"), (1500, "auto"), (1500, "mma")):
        flags = ["--max-num-batched-tokens", chunk, "--max-num-seqs", 8, "--kernel", family]
        with Server(folder, *flags, device="cuda") as server:
            distances = [distance(*pair) for pair in zip(score(server, batches), expected, strict=True)]
        print(model, chunk, family, distances)
        assert max(distances) < ROUNDING, (chunk, family, distances)


@needs_gpu
@pytest.mark.parametrize(
    ("model", "flags"), [("gqa", []), ("windows", []), ("mla", []), ("mla", ["-dcp", 2])], ids=str
)
def test_cuda_ranks_overlap_halves(model, flags, tmp_path):
    """The cuts fall in short and long chunks. Some steps also decode."""
    folder = Checkpoint(*MODELS[model]).write(tmp_path)
    batches = [BATCHES[0], [130, 140], [2500]]
    with Server(folder, device="cpu") as server:
        expected = score(server, batches)
    flags = [*flags, "--max-num-batched-tokens", 1500, "--max-num-seqs", 8, *speculate("ngram", 2)]
    with ranks_on_one_gpu(folder, 2, "--enable-dbo", "--dbo-prefill-token-threshold", 256, *flags) as server:
        distances = [distance(*pair) for pair in zip(score(server, batches), expected, strict=True)]
        prompts = [random.Random(length).choices(range(256), k=length) for length in (5, 1400, 1401, 700)]
        with Server(folder, device="cpu") as reference:
            distances.append(decoding_distance(server, prompts, 8, reference))
    assert max(distances) < ROUNDING, distances
