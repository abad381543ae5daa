"""--kv-cache-dtype fp8, against transformers' logprobs with an exact cache."""

import re

import pytest
from support.logprobs import decoding_distance, distance
from support.server import Server

# What a token keeps in all layers: keys and values, or latents.
VALUES = {"glm4_moe": 512, "glm4_moe_lite-as-flash": 1152, "cohere2": 1024}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_takes_one_byte_and_costs_what_that_implies(recorded, name, device):
    model = recorded(name)
    with Server(model.folder, "--kv-cache-dtype", "fp8", "--spec-method", "ngram", device=device) as server:
        assert int(re.search(r"Cache: (\d+) bytes per token", server.log)[1]) == VALUES[name]
        found = distance(server.score(model.tokens), model.logprobs)
        assert model.bf16_distance < found < 6 * model.bf16_distance
        assert decoding_distance(server, [model.tokens[:70], model.tokens[:7]], 24) < model.tolerance(device)
