"""Every family and every format gives transformers' logprobs."""

import pytest
from support.cases import CASES, FAMILIES, FORMATS
from support.logprobs import decoding_distance, distance
from support.server import Server


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS])
def test_prefill_and_decoding(recorded, name, device):
    model = recorded(name)
    tokens, tolerance = model.tokens, model.tolerance(device)
    with Server(model.folder, device=device) as server:
        assert distance(server.score(tokens), model.logprobs) < tolerance
        # Scoring now stands for transformers. The number of rows picks the kernel, so decode with several.
        assert decoding_distance(server, [tokens[:40]], 40) < tolerance
        for streams, count in ((3, 12), (11, 4)):
            prompts = [tokens[i : 2 * i + 1] for i in range(streams)]
            assert decoding_distance(server, prompts, count) < tolerance, f"{streams} streams"


@pytest.mark.parametrize(
    ("name", "bits", "least", "most"),
    [
        ("glm4_moe_lite", 8, 0.003, 0.08),
        ("glm4_moe_lite", 4, 0.08, 0.5),
        ("llama3-respelled-tied-f16", 4, 0.08, 0.6),
    ],
)
def test_quantizing_on_load_costs_what_its_width_implies(recorded, name, bits, least, most, device):
    model = recorded(name)
    with Server(model.folder, "--quantize-on-load", bits, device=device) as server:
        assert least < distance(server.score(model.tokens), model.logprobs) < most


def test_quantizing_on_load_leaves_packed_matrices_alone(recorded, device):
    """Only the head and the embeddings are left to round; packed matrices would lose 4 of their 8 bits."""
    model = recorded("gptq8-asymmetric-channel")
    with Server(model.folder, "--quantize-on-load", 4, device=device) as server:
        assert distance(server.score(model.tokens), model.logprobs) < 0.25


@pytest.mark.parametrize("name", ["cohere2", "cohere2_moe-averaged"])
def test_cohere_beside_a_vision_tower(recorded, name, tmp_path):
    model, checkpoint = recorded(name), CASES[name].build()
    settings = checkpoint.config.pop("quantization_config", None)
    tensors = {
        key.replace("model.", "model.language_model.", 1): t for key, t in checkpoint.tensors().items()
    }
    tensors["model.vision_tower.post_layernorm.weight"] = tensors["model.language_model.norm.weight"]
    checkpoint.config = {
        "model_type": "cohere2_vision",
        "text_config": checkpoint.config,
        "quantization_config": settings,
    }
    with Server(checkpoint.write(tmp_path, tensors=tensors), device="plain") as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance("plain")


def set_keys(**keys):
    return lambda checkpoint: checkpoint.config.update(keys)


def mislabel_as_version_1(checkpoint):
    checkpoint.config["quantization_config"]["checkpoint_format"] = "gptq"


def clear_router_bias(checkpoint):
    checkpoint.weights["model.layers.1.mlp.gate.e_score_correction_bias"].values[:] = 0


def shift_one_experts_zero_points(checkpoint):
    checkpoint.weights["model.layers.1.mlp.experts.3.up_proj.weight"].zeros ^= 8


def forget_column_order_of_kv_b(checkpoint):
    checkpoint.weights["model.layers.1.self_attn.kv_b_proj.weight"].groups.sort()


def share_tensor_scale_of_gate_and_up(checkpoint):
    for name, matrix in checkpoint.weights.items():
        if "up_proj" in name:
            gate = checkpoint.weights[name.replace("up_proj", "gate_proj")]
            matrix.stored["weight_scale_2"] = gate.stored["weight_scale_2"]


def shift_block_scales_of_kv_b(checkpoint):
    scales = checkpoint.weights["model.layers.0.self_attn.kv_b_proj.weight"].stored["weight_scale_inv"]
    scales[1:] = scales[:-1].copy()


FAULTS = {
    "window-off-by-one": ("cohere2", set_keys(sliding_window=17)),
    "window-on-every-layer": ("cohere2", set_keys(layer_types=["sliding_attention"] * 4)),
    "shared-expert-not-halved": ("cohere2_moe-averaged", set_keys(shared_expert_combination_strategy="sum")),
    "rope-pairing": ("glm4_moe_lite", set_keys(rope_interleave=False)),
    "rope-scaling": ("llama3-rope-biases", set_keys(rope_scaling=None)),
    "expert-scale": ("glm4_moe", set_keys(routed_scaling_factor=1.0)),
    "router-bias": ("glm4_moe_lite", clear_router_bias),
    "zero-points-off-by-one": ("gptq4-v2-asymmetric", mislabel_as_version_1),
    "zero-points-of-one-expert": ("ct4-asymmetric", shift_one_experts_zero_points),
    "column-order": ("gptq8-v2-desc_act", forget_column_order_of_kv_b),
    "fp8-block-off-by-one": ("fp8-block-ragged", shift_block_scales_of_kv_b),
    "nvfp4-shared-scale": ("nvfp4-modelopt", share_tensor_scale_of_gate_and_up),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_widest_tolerance_exposes_a_fault(recorded, fault, tmp_path):
    name, damage = FAULTS[fault]
    model, checkpoint = recorded(name), CASES[name].build()
    damage(checkpoint)
    with Server(checkpoint.write(tmp_path)) as server:
        assert distance(server.score(model.tokens), model.logprobs) > model.tolerance("cpu")
