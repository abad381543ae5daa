"""A logit that is no number fails its request, and no other."""

import numpy as np
import pytest
from support import families
from support.checkpoint import Checkpoint
from support.drafting import speculate
from support.server import Server

POISON = 77
CLEAN = [5, 6, 7, 8]
SAFE = {"max_tokens": 6, "ignore_eos": True, "logit_bias": {str(POISON): -100}, "return_token_ids": True}


def with_nan(folder, weight, place):
    checkpoint = Checkpoint(families.glm4_moe(num_nextn_predict_layers=1))
    checkpoint.weights[weight].values[place] = np.nan
    return checkpoint.write(folder)


def assert_fails(server, prompt, **fields):
    response = server.post("/v1/completions", {"prompt": prompt, **SAFE, **fields})
    assert response.status_code == 500 and "NaN" in response.json()["error"]["message"], response.text


@pytest.mark.parametrize("flags", [[], speculate("mtp", 2)])
def test_only_the_request_that_meets_a_nan_fails(tmp_path, device, flags):
    folder = with_nan(tmp_path, "model.embed_tokens.weight", (POISON, 3))
    with Server(folder, *flags, device=device) as server:
        before = server.complete(CLEAN, temperature=0, **SAFE)["choices"][0]["token_ids"]
        assert_fails(server, [5, POISON, 7], temperature=0)
        assert_fails(server, [5, POISON, 7], seed=1, top_p=0.5, logprobs=2)
        assert_fails(server, [5, POISON, 7], echo=True, logprobs=0, max_tokens=0)
        assert_fails(server, CLEAN, logit_bias={str(POISON): 100})  # while decoding
        assert server.complete(CLEAN, temperature=0, **SAFE)["choices"][0]["token_ids"] == before
        assert server.get("/health").ok and "NaN or infinite" in server.log


@pytest.mark.parametrize("token", [0, 255])
def test_one_logit_on_either_rank_is_enough(tmp_path, token):
    with Server(with_nan(tmp_path, "lm_head.weight", (token, 3)), "-tp", 2, device="plain") as server:
        assert_fails(server, CLEAN, temperature=0)
        assert_fails(server, CLEAN, top_k=3)
