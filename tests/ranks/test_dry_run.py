"""The memory plan for GPUs that are not there."""

import math
import re

import pytest
from support import families, full_size
from support.checkpoint import write_config
from support.machines import Node
from support.server import PATIENCE

CARD = 96 * 10**9


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """GLM-4.7 in the Int4-Int8 mix, with the MTP layer of the unquantized original."""
    config = full_size.glm_mix()
    mix = write_config(tmp_path_factory.mktemp("mix"), config)
    del config["quantization_config"]
    original = write_config(tmp_path_factory.mktemp("original"), config)

    def run(*flags):
        drafts = ["--spec-method", "mtp", "--spec-tokens", 3, "--spec-model", original]
        with Node(mix, "--load-format", "dummy", "--dry-run", CARD, *drafts, *flags) as node:
            return node.process.wait(PATIENCE), node.log

    return run


def bytes_of_a_quarter():
    """From the tensors' shapes. Drafts add an 8-bit copy of the head, and need no tables of their own."""
    total = 0
    for name, shape in families.model_shapes(full_size.glm() | {"num_nextn_predict_layers": 1}):
        layer = int(name.split(".")[2]) if ".layers." in name else None
        bits = 16
        if layer == 92 and re.search(r"embed_tokens|\.head", name):
            continue
        if name == "lm_head.weight":
            bits += 8 + 16 / 128
        if "_proj" in name and layer < 92 and "shared_experts" not in name:
            bits = (8 if "self_attn" in name or not 3 < layer < 89 else 4) + 16 / 128
        total += math.prod(shape) * bits / 8 / (1 if re.search(r"eh_proj|mlp\.gate\.", name) else 4)
    return total


@pytest.mark.parametrize("flags", [[], ["-ep"]])
def test_glm_fits_four_cards_with_its_whole_context(dry_run, flags):
    status, log = dry_run("-tp", 4, *flags)
    assert status == 0, log
    weights, scratch, cache = (
        float(size) * 2**30 for size in re.findall(r"(?:weights|scratch|cache) (\S+) GiB", log)
    )
    per_token, tokens = map(int, re.search(r"(\d+) bytes per token, capacity (\d+)", log).groups())
    assert weights == pytest.approx(bytes_of_a_quarter(), rel=0.002)
    assert per_token == 93 * 2 * 2 * 128 * 2 and 202752 < tokens == pytest.approx(
        cache / per_token, rel=0.001
    )
    assert 0.91 * CARD < weights + scratch + cache < 0.92 * CARD


def test_what_does_not_fit_fails(dry_run):
    status, log = dry_run("-tp", 2)
    assert status == 1 and "the weights take" in log
    status, log = dry_run("-tp", 4, "--gpu-memory-utilization", 0.7)
    assert status == 1 and "the longest that fits is" in log
