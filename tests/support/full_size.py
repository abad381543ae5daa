"""The config.json of each model that nibble is made for, at its real size and in a format that people run.

Each function takes the number of layers. With few, the model still has a layer of every kind.
"""

from support import families
from support.formats import CompressedTensors, Gptq

UNPACKED_IN_FLASH = ["lm_head", r"re:model\.layers\.0\..*", r"re:.*\.shared_experts\..*"]


def flash(layers=47):
    """GLM-4.7-Flash as in cyankiwi/GLM-4.7-Flash-AWQ-4bit."""
    return families.glm4_moe_lite(
        vocab_size=154880,
        hidden_size=2048,
        intermediate_size=10240,
        moe_intermediate_size=1536,
        n_routed_experts=64,
        num_hidden_layers=layers,
        num_nextn_predict_layers=1,
        num_attention_heads=20,
        num_key_value_heads=20,
        q_lora_rank=768,
        max_position_embeddings=202752,
        rope_theta=families.ABSENT,
        rope_parameters={"rope_type": "default", "rope_theta": 1000000},
        bos_token_id=0,
        eos_token_id=[154820, 154827, 154829],
        pad_token_id=154820,
        quantization_config={**CompressedTensors().config(), "ignore": UNPACKED_IN_FLASH},
    )


def glm(layers=92):
    """GLM-4.7 in GPTQ, with 8-bit attention, 4-bit routed experts and 16-bit shared ones."""
    rules = {r"-:.*\.shared_experts\..*": {}, r"+:.*\.self_attn\..*": {"bits": 8}}
    return families.glm4_moe(
        vocab_size=151552,
        hidden_size=5120,
        intermediate_size=12288,
        moe_intermediate_size=1536,
        n_routed_experts=160,
        num_experts_per_tok=8,
        routed_scaling_factor=2.5,
        num_hidden_layers=layers,
        first_k_dense_replace=min(3, layers - 1),
        num_attention_heads=96,
        num_key_value_heads=8,
        max_position_embeddings=202752,
        rope_theta=1000000,
        bos_token_id=families.ABSENT,
        eos_token_id=[151329, 151336, 151338],
        pad_token_id=151329,
        quantization_config={**Gptq(group=128).config(), "dynamic": rules},
    )


def glm_mix(layers=92):
    """QuantTrio's Int4-Int8 mix of GLM-4.7, whose outer layers have 8 bits too."""
    config = glm(layers)
    config["quantization_config"]["dynamic"][r"+:model\.layers\.([0-3]|89|9[0-2])\..*"] = {"bits": 8}
    return config


def glm_quarter(layers=92):
    """What one of four ranks computes of that mix."""
    widths = {"intermediate_size": 3072, "moe_intermediate_size": 384, "vocab_size": 37888}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 2}
    return glm_mix(layers) | widths | heads | {"eos_token_id": 1, "pad_token_id": 1}


def air(layers=46):
    """GLM-4.5-Air in GPTQ."""
    return glm(layers) | {
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 1,
        "use_qk_norm": False,
        "max_position_embeddings": 131072,
        "quantization_config": Gptq(group=128).config(),
    }


def command_a(layers=64):
    """Command A in compressed-tensors, with zero points."""
    return families.cohere2(
        vocab_size=256000,
        hidden_size=12288,
        intermediate_size=36864,
        num_hidden_layers=layers,
        num_attention_heads=96,
        num_key_value_heads=8,
        max_position_embeddings=262144,
        rope_theta=50000,
        sliding_window=4096,
        sliding_window_pattern=min(4, layers),
        bos_token_id=5,
        eos_token_id=255001,
        pad_token_id=0,
        quantization_config=CompressedTensors(group=128, symmetric=False).config(),
    )


def north(layers=49):
    """North Mini Code in compressed-tensors."""
    return families.cohere2_moe(
        vocab_size=262144,
        hidden_size=2048,
        intermediate_size=768,
        prefix_dense_intermediate_size=3072,
        num_experts=128,
        num_experts_per_tok=8,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        max_position_embeddings=500000,
        rms_norm_eps=1e-6,
        rope_theta=50000,
        sliding_window=4096,
        sliding_window_pattern=4,
        bos_token_id=2,
        eos_token_id=255001,
        pad_token_id=0,
        quantization_config=CompressedTensors().config(),
    )


def qwen_30b(layers=48):
    """Qwen3-30B-A3B, with FP8 in blocks."""
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return families.qwen3_moe(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        max_position_embeddings=40960,
        rope_theta=1000000,
        quantization_config=settings,
    )


def qwen3_5_sizes(layers):
    return {
        "vocab_size": 248320,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
        "full_attention_interval": min(4, layers),
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "bos_token_id": 248044,
        "eos_token_id": 248044,
    }


def qwen_27b(layers=64):
    """Qwen3.8-27B in GPTQ, with a 16-bit MTP layer."""
    return families.qwen3_5(
        **qwen3_5_sizes(layers),
        hidden_size=5120,
        intermediate_size=17408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
        quantization_config=Gptq(group=128).config() | {"dynamic": {"-:.*mtp.*": {}}},
    )


def in_nvfp4_with_fp8_mixers(config, algorithm):
    mixers = [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
    mixers += [f"self_attn.{name}_proj" for name in "qkvo"]
    layers = range(config["num_hidden_layers"])
    wider = {f"model.layers.{i}.{name}": {"quant_algo": "FP8"} for i in layers for name in mixers}
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["mtp*"]}
    return config | {"quantization_config": settings | {"quantized_layers": wider}}


def qwen_27b_nvfp4(layers=64):
    """Qwen3.8-27B as in nvidia's NVFP4, which declares narrow activations throughout."""
    return in_nvfp4_with_fp8_mixers(qwen_27b(layers), "NVFP4")


def qwen_35b(layers=40):
    """Qwen3.6-35B-A3B as in nvidia's NVFP4: the experts and the head have 4 bits, and the mixers FP8."""
    config = families.qwen3_5_moe(
        **qwen3_5_sizes(layers),
        hidden_size=2048,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
        num_attention_heads=16,
        num_key_value_heads=2,
        linear_num_value_heads=32,
    )
    return in_nvfp4_with_fp8_mixers(config, "W4A16_NVFP4")


def glm5(layers=45):
    """GLM-5.3-Flash as in nvidia's NVFP4: routed experts and dense MLPs have 4 bits, and the rest 16."""
    period, dense = min(4, layers), min(3, layers - 1)
    kinds = ["linear_attention"] * (period - 1) + ["deepseek_sparse_attention"]
    wider = ["lm_head", "*.self_attn.*", "*.shared_experts.*", "*.eh_proj"]
    return families.glm5_next(
        vocab_size=154880,
        hidden_size=4096,
        intermediate_size=12288,
        moe_intermediate_size=2048,
        n_routed_experts=288,
        num_experts_per_tok=8,
        routed_scaling_factor=2.5,
        num_hidden_layers=layers,
        num_nextn_predict_layers=1,
        first_k_dense_replace=dense,
        layer_types=[kinds[i % period] for i in range(layers)],
        mlp_layer_types=["dense"] * dense + ["sparse"] * (layers - dense),
        linear_attn_config={"num_heads": 64, "head_dim": 128},
        num_attention_heads=64,
        num_key_value_heads=64,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=256,
        v_head_dim=256,
        index_n_heads=32,
        index_head_dim=128,
        index_topk=2048,
        swiglu_limit=10.0,
        max_position_embeddings=1048576,
        eos_token_id=[154820, 154827, 154829],
        pad_token_id=154820,
        quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": wider},
    )


def glm5_quarter(layers=45):
    """What one of four ranks computes of it."""
    widths = {"intermediate_size": 3072, "moe_intermediate_size": 512, "vocab_size": 38720}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    recurrent = {"linear_attn_config": {"num_heads": 16, "head_dim": 128}}
    return glm5(layers) | widths | heads | recurrent | {"eos_token_id": 1, "pad_token_id": 1}


MODELS = {
    "flash": flash,
    "glm": glm,
    "glm-mix": glm_mix,
    "glm-quarter": glm_quarter,
    "glm5": glm5,
    "glm5-quarter": glm5_quarter,
    "command-a": command_a,
    "north": north,
    "qwen-27b": qwen_27b,
    "qwen-35b": qwen_35b,
}
