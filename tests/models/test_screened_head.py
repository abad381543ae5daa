"""A screened head gives the tokens of the whole one. A request for logprobs always gets the whole head.

The INT8 copy alone would change about one token in thirty.
"""

import pytest
from support import families
from support.checkpoint import write_config
from support.drafting import NO_DRAFTS, speculate
from support.gpu import needs_gpu
from support.server import Server

VOCAB = 170_001  # more than a block takes in one batch, and no multiple of a tile
SIZES = {"vocab_size": VOCAB, "hidden_size": 2560, "num_hidden_layers": 2}
MODELS = {
    "scaled and tied": (families.cohere2(**SIZES, logit_scale=0.25), NO_DRAFTS),
    "sharing the drafts' head": (families.glm4_moe_lite(**SIZES), speculate("mtp", 2)),
}
OPTIONS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1},
    "cold": {"temperature": 0.05},
    "top-k": {"temperature": 0.1, "top_k": 20, "top_p": 0.8},
    "widest top-k": {"temperature": 5, "top_k": 64},
    "penalties": {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": -0.05},
    "few allowed": {"temperature": 0.1, "top_k": 20, "logit_bias": dict.fromkeys(range(300, 340), 20)},
}
PROMPTS = [[5 + i, 900 * i, 77] for i in range(3)]


@pytest.fixture(scope="module", params=MODELS)
def server(request, tmp_path_factory):
    config, flags = MODELS[request.param]
    folder = write_config(tmp_path_factory.mktemp("model"), config)
    with Server(folder, "--load-format", "dummy", "--max-num-seqs", 4, *flags, device="cuda") as started:
        yield started


def tokens(server, **fields):
    reply = server.complete(PROMPTS, max_tokens=100, seed=1, ignore_eos=True, return_token_ids=True, **fields)
    return {choice["index"]: choice["token_ids"] for choice in reply["choices"]}


@needs_gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_tokens_are_those_of_the_whole_head_on_cuda(server, name):
    assert tokens(server, **OPTIONS[name]) == tokens(server, **OPTIONS[name], logprobs=0)
