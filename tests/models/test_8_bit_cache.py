"""--kv-cache-dtype, against transformers' logprobs with an exact cache."""

import re

import pytest
from support.logprobs import decoding_distance, distance
from support.server import Server

# What a token keeps in all layers: the values of keys and values or of latents, and their records.
VALUES = {"glm4_moe": 512, "glm4_moe_lite-as-flash": 1152, "cohere2": 1024}
RECORDS = {"glm4_moe": 2, "glm4_moe_lite-as-flash": 2, "cohere2": 4}


def measure(model, kind, device):
    """The bytes of a token, and the distance from the exact logprobs."""
    with Server(model.folder, "--kv-cache-dtype", kind, "--spec-method", "ngram", device=device) as server:
        assert decoding_distance(server, [model.tokens[:70], model.tokens[:7]], 24) < model.tolerance(device)
        size = int(re.search(r"Cache: (\d+) bytes per token", server.log)[1])
        return size, distance(server.score(model.tokens), model.logprobs)


@pytest.mark.parametrize("name", VALUES)
def test_an_fp8_value_takes_one_byte_and_costs_what_that_implies(recorded, name, device):
    model = recorded(name)
    size, found = measure(model, "fp8", device)
    assert size == VALUES[name]
    assert model.bf16_distance < found < 6 * model.bf16_distance


@pytest.mark.parametrize("name", VALUES)
def test_int8_adds_two_scales_to_a_record_and_costs_about_what_bf16_does(recorded, name, device):
    model = recorded(name)
    size, found = measure(model, "int8_per_token_head", device)
    assert size == VALUES[name] + 4 * RECORDS[name]
    assert 0 < found < max(1.5 * model.bf16_distance, model.tolerance(device))
