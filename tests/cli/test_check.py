"""nibble check passes sound kernels, and only those."""

import re

import pytest
from support import families
from support.cases import CASES
from support.checkpoint import Checkpoint
from support.command import run_nibble, with_fault
from support.formats import Gptq
from support.server import DEVICE_FLAGS


@pytest.fixture
def check(device):
    if device == "plain":
        pytest.skip("the plain path is the reference")
    return lambda model, *flags: run_nibble("check", model, *DEVICE_FLAGS[device], *flags)


def layers(run):
    assert run.returncode == 0 and "WRONG" not in run.stdout, run.stdout + run.stderr
    assert f"All {run.stdout.count('  ok')} results are right" in run.stdout
    return re.findall(r"^(?:layer \d+|MTP layer), .*", run.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mixed-glm4_moe", []),
        ("mixed-fp8-nvfp4", ["--kv-cache-dtype", "fp8"]),
        ("mixed-latent-four-heads", ["-tp", 2]),
        ("mixed-latent-four-heads", ["-tp", 2, "-dcp", 2]),
        ("mixed-latent-four-heads", ["-tp", 2, "-dcp", 2, "--kv-cache-dtype", "int8_per_token_head"]),
        ("kv_b-ct", ["-tp", 2]),  # the terms of some rows all but cancel
        ("mixed-glm4_moe", ["-tp", 2, "-ep"]),
        ("qwen3_5_moe-mixed", []),
    ],
    ids=str,
)
def test_mixed_formats_pass(check, tmp_path, name, flags):
    assert layers(check(CASES[name].build().write(tmp_path), *flags))


def test_a_wide_mlp_in_activation_order_is_cut_to_whole_groups(check, tmp_path):
    """Only 2,048 of its width are compared, and desc_act scatters each group over all of it."""
    checkpoint = Checkpoint(
        families.llama(intermediate_size=2560, mlp_bias=True), Gptq(group=128, reordered=True)
    )
    assert layers(check(checkpoint.write(tmp_path))) == ["layer 0, grouped attention, dense MLP"]


def test_sparse_attention_and_streams_are_checked(check, tmp_path):
    run = check(CASES["glm5_next-fp8"].build().write(tmp_path), "-tp", 2)
    assert layers(run) == ["layer 0, delta rule, dense MLP", "layer 1, sparse latent attention, experts"]


def test_recurrent_layers_are_checked_on_the_cpu(tmp_path):
    run = run_nibble("check", CASES["qwen3_5_moe-mixed"].build().write(tmp_path), "--device", "cpu", "-tp", 2)
    assert layers(run)[:2] == ["layer 0, delta rule, experts", "layer 1, grouped attention, experts"]


def test_each_kind_of_layer_is_checked_once(check, tmp_path):
    config = families.glm4_moe_lite(num_hidden_layers=4, num_nextn_predict_layers=1)
    assert layers(check(Checkpoint(config).write(tmp_path / "glm"), "--spec-method", "mtp")) == [
        "layer 0, latent attention, dense MLP",
        "layer 1, latent attention, experts",
        "MTP layer, latent attention, experts",
    ]
    assert layers(check(Checkpoint(families.cohere2()).write(tmp_path / "cohere"))) == [
        "layer 0, windowed grouped attention, dense MLP",
        "layer 3, grouped attention, dense MLP",
    ]


def test_a_wrong_kernel_fails(tiny_model):
    run = run_nibble("check", tiny_model, "--device", "cpu", **with_fault("wrong-rotation"))
    assert run.returncode == 1 and "5 of 5 results are wrong" in run.stderr, run.stdout + run.stderr
    embedding, attention = map(float, re.search(r"1 stream +(\S+) +(\S+)", run.stdout).groups())
    assert embedding == 0 and attention > 0.3


def test_the_reference_is_not_compared_with_itself(tiny_model):
    run = run_nibble("check", tiny_model, *DEVICE_FLAGS["plain"])
    assert run.returncode == 1 and "nothing to compare" in run.stderr


def test_the_link_between_ranks_is_tested_and_timed(tiny_model):
    run = run_nibble("check", tiny_model, "--device", "cpu", "-tp", 2)
    assert layers(run) and "Links: known sums over 2 ranks" in run.stdout
    assert re.search(r"Link: shared memory; a reduction takes \d+ us", run.stdout)
