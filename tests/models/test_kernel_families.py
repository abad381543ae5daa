"""Each family that --kernel can force gives the text that the automatic choice gives."""

import pytest
from support.checkpoint import Checkpoint
from support.families import glm4_moe, glm4_moe_lite
from support.formats import CompressedTensors
from support.gpu import cuda_server_or_skip, needs_gpu
from support.logprobs import distance
from support.server import Server

# Every token takes every expert, so rounding cannot tip a router.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4}
MODELS = {
    "gqa": (glm4_moe(**EXPERTS), CompressedTensors(group=128, symmetric=False)),
    "mla": (glm4_moe_lite(**EXPERTS), CompressedTensors()),
}
# The number of rows picks the kernel: these batches have 1 to 40 in decoding, and up to 860 in prefill.
BATCHES = [
    [[(7 * i + 31 * j + size) % 256 for j in range(i + 2)] for i in range(size)] for size in (1, 3, 11, 40)
]
COUNT = 8
ROUNDING = 0.03  # about the distance of transformers' BF16 run from its FP32 run, on such models
TIE = 0.2  # a single logprob can move by several times the mean


def greedy(server):
    """For each prompt, each new token as (token, its logprob, its lead over the second best)."""
    fields = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    texts = []
    for batch in BATCHES:
        reply = server.complete(batch, return_tokens_as_token_ids=True, **fields)
        for choice in sorted(reply["choices"], key=lambda choice: choice["index"]):
            tops = [sorted(top.values(), reverse=True) for top in choice["logprobs"]["top_logprobs"]]
            steps = zip(choice["logprobs"]["tokens"], tops, strict=True)
            texts.append([(token, top[0], top[0] - top[1]) for token, top in steps])
    return texts


@pytest.fixture(scope="module", params=MODELS)
def automatic(request, tmp_path_factory):
    folder = Checkpoint(*MODELS[request.param]).write(tmp_path_factory.mktemp("model"))
    with Server(folder, "--kernel", "auto", device="cuda") as server:
        return folder, greedy(server)


@needs_gpu
@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_forced_cuda_family(automatic, family):
    folder, expected = automatic
    with cuda_server_or_skip(folder, "--kernel", family) as server:
        found = greedy(server)
    pairs = []
    for number, texts in enumerate(zip(found, expected, strict=True)):
        for (token, logprob, _), (wanted, wanted_logprob, lead) in zip(*texts, strict=True):
            if token != wanted:
                # Random weights make near ties, which rounding decides. What follows is another text.
                assert lead < TIE, f"prompt {number}: {token} in place of {wanted}"
                break
            pairs.append((logprob, wanted_logprob))
    assert len(pairs) > 0.8 * COUNT * len(expected)
    assert distance(*zip(*pairs, strict=True)) < ROUNDING
