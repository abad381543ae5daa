"""What --cpu-offload-gb plans and says, for cards that need not be here."""

import json
import re

import pytest
from support import full_size
from support.checkpoint import write_config
from support.command import run_nibble
from support.gpu import needs_gpu
from support.server import refused_start

GIB = 2**30
# Three matrices of 4-bit weights, with a 16-bit scale for each 32, in 64 experts.
FLASH_LAYER_BYTES = 64 * 3 * 2048 * 1536 * (4 + 16 / 32) / 8
SMALL_CARD = ["--gpu-memory", "16G", "--spec-method", "none"]


@pytest.fixture
def inspect(tmp_path):
    def run(config, *flags):
        return json.loads(run_nibble("inspect", write_config(tmp_path, config), "--json", *flags).stdout)

    return run


def test_a_model_that_does_not_fit_is_told_a_line_that_does(inspect):
    refused = inspect(full_size.flash(), *SMALL_CARD)["error"]
    advice = re.search(
        r"--cpu-offload-gb auto and (\d+) GiB .* up to (\d+) tokens fit, .* \d+ tokens/s", refused
    )
    found = inspect(full_size.flash(), *SMALL_CARD, "--cpu-offload-gb", "auto", "--max-model-len", advice[2])
    assert found["error"] is None
    assert found["host_expert_bytes"] == 46 * FLASH_LAYER_BYTES <= int(advice[1]) * GIB
    parts = "weight", "scratch", "cache", "expert_pool", "expert_staging"
    assert 0.89 < sum(found[f"{part}_bytes"] for part in parts) / (16 * GIB) < 0.92


def test_a_size_takes_whole_layers_off_the_gpu(inspect):
    line = ["--gpu", "H100", "--cpu-offload-gb"]
    resident, found = (inspect(full_size.flash(), *line, size) for size in ("auto", 5))
    assert resident["host_expert_bytes"] == resident["expert_pool_bytes"] == 0
    assert found["host_expert_bytes"] == 5 * GIB // FLASH_LAYER_BYTES * FLASH_LAYER_BYTES
    assert found["weight_bytes"] + found["host_expert_bytes"] == resident["weight_bytes"]


def test_too_small_a_size_is_named(inspect):
    assert (
        "--cpu-offload-gb raised" in inspect(full_size.flash(), *SMALL_CARD, "--cpu-offload-gb", 2)["error"]
    )


def test_the_pool_gets_what_a_shorter_context_leaves(inspect):
    line = [*SMALL_CARD, "--cpu-offload-gb", "auto", "--max-model-len"]
    short, long = (inspect(full_size.flash(), *line, length) for length in ("32K", "96K"))
    assert short["expert_pool_bytes"] - long["expert_pool_bytes"] > 3 * GIB


@pytest.mark.parametrize(
    ("model", "card", "cause"),
    [(full_size.command_a, "H200", "this model has none"), (full_size.flash, "GB10", "the host's memory")],
)
def test_a_flag_without_effect_says_so(tmp_path, model, card, cause):
    run = run_nibble(
        "serve", write_config(tmp_path, model()), "--dry-run", "--gpu", card, "--cpu-offload-gb", 4
    )
    assert run.returncode == 0 and "Experts:" not in run.stderr
    assert re.search(f"--cpu-offload-gb has no effect: .*{cause}", run.stderr)


@needs_gpu
def test_cuda_too_little_host_memory_is_refused_before_loading(tmp_path):
    huge = full_size.flash(20) | {"moe_intermediate_size": 1 << 17, "n_routed_experts": 256}  # 2 TiB
    log = refused_start(
        write_config(tmp_path, huge), "--load-format", "dummy", "--cpu-offload-gb", 100000, device="cuda"
    )
    assert "--cpu-offload-gb asks this machine for" in log and "Loading" not in log
