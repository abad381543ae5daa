"""Where prefill gets 8-bit activations, and that `nibble check` tests them."""

import json

import pytest
from support import families
from support.cases import CASES
from support.checkpoint import write_config
from support.command import run_nibble
from support.formats import CompressedTensors, Gptq
from support.minifloats import Fp8, Nvfp4

W4, W8 = CompressedTensors(group=128), CompressedTensors(bits=8, group=-1)


@pytest.mark.parametrize("name", ["fp8-block-ct", "fp8-block-ragged", "nvfp4-modelopt"])
def test_check_holds_them_against_the_plain_path(tmp_path, device, name):
    if device == "plain":
        pytest.skip("the plain path is the reference")
    folder = CASES[name].build().write(tmp_path)
    run = run_nibble("check", folder, "--device", device, "--quantize-activations", 8)
    assert run.returncode == 0 and "4 prompts, FP8" in run.stdout, run.stdout + run.stderr
    assert ("mma8" in run.stdout) == (device == "cuda")


def with_inputs(bits, weights=W4):
    config = weights.config()
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": bits, "type": "float"}
    return config


def mixed(down, up):
    layers = {
        f"model.layers.{i}.mlp.{name}_proj": {"quant_algo": algorithm}
        for i in range(2)
        for name, algorithm in (("down", down), ("up", up))
    }
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("settings", "card", "flags", "kernel"),
    [
        (Fp8("block").config(), "H100", [], "wgmma8"),
        (Fp8("block").config(), "RTX 5090", [], "mma8"),
        (Fp8("block").config(), "A100", [], "mma"),
        (Fp8("block").config(), "B200", [], "mma"),
        (Fp8("block").config(), "H100", ["--quantize-activations", 16], "wgmma"),
        (Fp8("block").config(), "H100", ["--batch-invariant"], "wgmma"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "H100", [], "wgmma8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "H100", [], "wgmma"),
        (Fp8("channel", "compressed-tensors").config(), "H100", [], "wgmma"),
        (with_inputs(8), "H100", [], "wgmma8"),
        (with_inputs(16), "H100", [], "wgmma"),
        (Gptq(group=128).config(), "H100", [], "wgmma"),
        (Gptq(group=32).config(), "H100", ["--quantize-activations", 8], "wgmma"),
        (Gptq(group=32).config(), "RTX 4090", ["--quantize-activations", 8], "mma8"),
        (Gptq(group=128).config(), "H100", ["--quantize-activations", 8], "wgmma8"),
        (Gptq(bits=8, group=32).config(), "RTX 4090", ["--quantize-activations", 8], "mma"),
        (Gptq(bits=8, group=128).config(), "H100", ["--quantize-activations", 8], "wgmma8"),
        (with_inputs(8, W8), "H100", [], "wgmma8"),
        (W8.config(), "H100", [], "wgmma"),
        (Nvfp4("modelopt").config(), "H100", [], "wgmma8"),
        (with_inputs(4, Nvfp4("compressed-tensors")), "RTX 5090", [], "mma8"),
        (Nvfp4("compressed-tensors").config(), "RTX 5090", [], "mma"),
        (mixed(down="W4A16_NVFP4", up="FP8"), "H100", [], "wgmma"),
        (mixed(down="FP8", up="W4A16_NVFP4"), "H100", [], "wgmma8"),
    ],
)
def test_the_checkpoint_the_card_and_the_flag_decide(tmp_path, settings, card, flags, kernel):
    config = families.llama(
        hidden_size=2048, intermediate_size=4096, num_hidden_layers=2, quantization_config=settings
    )
    write_config(tmp_path, config)
    found = json.loads(run_nibble("inspect", tmp_path, "--json", "--gpu", card, *flags).stdout)
    kernels = {matrix["role"]: matrix["kernels"] for matrix in found["matrices"]}
    assert kernels["down"]["2048"] == kernel
    assert "8" not in kernels["down"]["32"] + kernels["head"]["2048"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--gpu", "A100"], "8.9 or newer"), (["--gpu", "H100", "--batch-invariant"], "depend on the batch")],
)
def test_the_flag_is_refused_where_it_cannot_work(tiny_model, flags, message):
    run = run_nibble("inspect", tiny_model, "--quantize-activations", 8, *flags)
    assert run.returncode == 1 and message in run.stderr
