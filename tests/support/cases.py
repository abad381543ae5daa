"""The checkpoints whose logprobs tools/record_models.py records from transformers."""

import itertools
import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.checkpoint import Checkpoint
from support.families import (
    ABSENT,
    cohere2,
    cohere2_moe,
    glm4_moe,
    glm4_moe_lite,
    glm5_next,
    llama,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
)
from support.formats import BF16, F16, Awq, CompressedTensors, Gptq
from support.minifloats import Fp8, Mxfp8, Nvfp4

RECORDED = Path(__file__).resolve().parents[1] / "models" / "recorded"


@dataclass(frozen=True)
class Case:
    build: Callable[[], Checkpoint]
    length: int = 150
    shards: int = 1
    repeats: bool = False  # one token throughout, of whose logprobs only the last few are kept

    @property
    def tokens(self):
        """The sequence to score: byte tokens, which no server takes for the end of a text."""
        if self.repeats:
            return [97] * self.length
        return (np.random.RandomState(1).random_sample(self.length) * 256).astype(int).tolist()


def fingerprint(checkpoint, tokens):
    """Changes whenever a recording would."""
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    value = zlib.crc32(json.dumps([config, tokens], sort_keys=True).encode())
    for weights in checkpoint.dequantized().values():
        value = zlib.crc32(weights.tobytes(), value)
    return f"{value:08x}"


def case(config, format=BF16, choose=lambda name: None, **options):
    return Case(lambda: Checkpoint(config, format, choose), **options)


def new_spelling(config, **keys):
    """The config as transformers 5 saves it."""
    config = dict(config)
    rope = {"rope_type": "default", **config.pop("rope_scaling", {})}
    rope |= {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return {"dtype": config.pop("torch_dtype"), **config, "rope_parameters": rope, **keys}


# Asymmetric GPTQ comes first: a config that says `sym: true` would set the others' zero points aside.
EVERY_FORMAT = [
    Gptq(symmetric=False),
    CompressedTensors(),
    Awq(group=64),
    BF16,
    Gptq(bits=8, group=128),
    CompressedTensors(group=128, symmetric=False),
    Gptq(reordered=True),
    F16,
    CompressedTensors(bits=8, group=-1),
    CompressedTensors(group=64, symmetric=False, reordered=True),
    Gptq(bits=8, group=64, symmetric=False, reordered=True),
    CompressedTensors(symmetric=False, old_zeros=True),
    CompressedTensors(group=-1, scale_dtype="F32"),
]


EVERY_MINIFLOAT = [
    Fp8("block"),
    Nvfp4("compressed-tensors"),
    Fp8("tensor", scale_dtype="F16"),
    CompressedTensors(symmetric=False),
    Nvfp4("modelopt"),
    Fp8("channel", "compressed-tensors"),
    BF16,
]


def mixed(config, head, every=EVERY_FORMAT):
    """No two neighbouring projections share a format, be they q and k or one expert's gate and up."""

    def build():
        formats = itertools.cycle(every)

        def choose(name):
            return head if name == "lm_head.weight" else next(formats) if "_proj" in name else None

        return Checkpoint(config, every[0], choose)

    return Case(build, shards=3)


def latent_formats(format, *kv_b_formats):
    """A dense MLA model with one layer for each format of kv_b_proj."""
    layers = len(kv_b_formats)
    config = glm4_moe_lite(num_hidden_layers=layers, first_k_dense_replace=layers, intermediate_size=128)
    config["mlp_layer_types"] = ["dense"] * layers
    by_name = {f"model.layers.{i}.self_attn.kv_b_proj.weight": f for i, f in enumerate(kv_b_formats)}
    return case(config, format, by_name.get, length=1030)


def flash_layout(name):
    return BF16 if name.startswith("model.layers.0.") or "shared_experts" in name else None


def int4_int8_mix():
    def choose(name):
        if "shared_experts" in name:
            return BF16
        wide = "self_attn" in name or ".1.mlp.experts" in name
        return Gptq(bits=8, group=128) if wide else None

    checkpoint = Checkpoint(glm4_moe(num_hidden_layers=3), Gptq(group=128), choose)
    checkpoint.config["quantization_config"]["dynamic"] = {
        "-:.*shared_experts.*": {},
        "+:.*self_attn.*": {"bits": 8},
        r"+:model\.layers\.1\.mlp\.experts": {"bits": 8},
    }
    return checkpoint


def symmetric_gptq_experts():
    """One group of a dense and of an expert matrix has scale 0.5 and begins with the codes 0, 8 and 15."""
    checkpoint = Checkpoint(glm4_moe(), Gptq())
    for module in ("0.mlp", "1.mlp.experts.0"):
        matrix = checkpoint.weights[f"model.layers.{module}.down_proj.weight"]
        matrix.scales[0, 0] = 0.5
        matrix.codes[0, :32] = [0, 8, 15] + [8] * 29
    return checkpoint


def fixed_router():
    """One layer without attention, whose router logits are [2, 0, -1, 1] for every token."""
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 4}
    checkpoint = Checkpoint(glm4_moe_lite(num_experts_per_tok=2, mlp_layer_types=["sparse"], **sizes))
    values = {name.removeprefix("model.layers.0."): w.values for name, w in checkpoint.weights.items()}
    # Rows of ±1 pass the norm unchanged, and the router reads only their first value.
    embeddings = values["model.embed_tokens.weight"]
    embeddings[:] = np.sign(embeddings)
    embeddings[:, 0] = 1
    values["self_attn.o_proj.weight"][:] = 0
    values["post_attention_layernorm.weight"][:] = 1
    values["mlp.gate.weight"][:] = 0
    values["mlp.gate.weight"][:, 0] = [2, 0, -1, 1]
    values["mlp.gate.e_score_correction_bias"][:] = [0, 0, 0.6, 0]
    return checkpoint


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# GLM-4.5-Air's widths are no multiples of 128 either: a row ends in half a group.
RAGGED = {"hidden_size": 192, "intermediate_size": 320, "moe_intermediate_size": 192}

FAMILIES = {
    "llama": case(llama()),
    "llama3-rope-biases": case(
        llama(rope_scaling=LLAMA3_ROPE, attention_bias=True, mlp_bias=True, hidden_size=256, head_dim=ABSENT)
    ),
    "llama3-respelled-tied-f16": case(
        new_spelling(
            llama(rope_scaling=LLAMA3_ROPE, torch_dtype="float16", head_dim=128, num_key_value_heads=4),
            tie_word_embeddings=True,
            vocab_size=301,
        ),
        F16,
    ),
    "qwen2-yarn": case(qwen2(rope_scaling=YARN, use_sliding_window=False, sliding_window=8)),
    "qwen2-window": case(
        qwen2(num_hidden_layers=3, use_sliding_window=True, sliding_window=24, max_window_layers=1)
    ),
    "qwen3-tied-sharded": case(qwen3(tie_word_embeddings=True), shards=3),
    "qwen3_moe": case(qwen3_moe(num_hidden_layers=3, mlp_only_layers=[1])),
    "qwen3_moe-respelled": case(
        new_spelling(
            qwen3_moe(num_experts=ABSENT, norm_topk_prob=False, decoder_sparse_step=2), num_local_experts=6
        )
    ),
    "glm4_moe": case(glm4_moe(num_attention_heads=12, num_key_value_heads=1)),
    "glm4_moe-without-qk-norm": case(glm4_moe(use_qk_norm=False, partial_rotary_factor=ABSENT, head_dim=64)),
    "glm4_moe_lite": case(glm4_moe_lite()),
    "glm4_moe_lite-as-flash": case(
        new_spelling(
            glm4_moe_lite(num_attention_heads=20, num_key_value_heads=20, partial_rotary_factor=1.0),
            head_dim=64,
            mlp_layer_types=["dense", "sparse"],
            num_nextn_predict_layers=1,
        ),
        CompressedTensors(),
        flash_layout,
        length=80,
        shards=4,
    ),
    "cohere2": case(cohere2()),
    "cohere2-four-heads": case(
        cohere2(num_attention_heads=4, num_hidden_layers=2, sliding_window_pattern=2), Awq()
    ),
    "cohere2-respelled-asymmetric": case(
        new_spelling(
            cohere2(sliding_window_pattern=ABSENT, sliding_window=70, num_hidden_layers=3),
            layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        ),
        CompressedTensors(group=128, symmetric=False),
    ),
    "cohere2_moe": case(cohere2_moe(), CompressedTensors()),
    # Each layer halves a shared expert in another format.
    "cohere2_moe-averaged": case(
        cohere2_moe(rms_norm_eps=ABSENT, first_k_dense_replace=0, num_shared_experts=2, norm_topk_prob=True),
        Gptq(),
        {
            f"model.layers.{layer}.mlp.shared_experts.down_proj.weight": format
            for layer, format in enumerate([BF16, F16, Nvfp4("modelopt")])
        }.get,
    ),
    "cohere2_moe-summed-softmax": case(
        cohere2_moe(
            num_hidden_layers=3,
            first_k_dense_replace=2,
            prefix_dense_sliding_window_pattern=2,
            expert_selection_fn=ABSENT,
            num_shared_experts=1,
            shared_expert_combination_strategy="sum",
        )
    ),
}

FORMATS = {
    "gptq4-symmetric": Case(symmetric_gptq_experts),
    "gptq4-asymmetric-desc_act": case(glm4_moe(), Gptq(symmetric=False, reordered=True)),
    "gptq4-v2-asymmetric": case(qwen3_moe(), Gptq(group=64, symmetric=False, version=2, has_g_idx=False)),
    "gptq8-asymmetric-channel": case(llama(), Gptq(bits=8, group=-1, symmetric=False)),
    "gptq8-v2-desc_act": case(glm4_moe_lite(), Gptq(bits=8, version=2, reordered=True)),
    "gptq-int4-int8-mix": Case(int4_int8_mix),
    "gptq4-ragged": case(glm4_moe(**RAGGED), Gptq(group=128)),
    "gptq4-ragged-desc_act": case(glm4_moe(**RAGGED), Gptq(group=128, symmetric=False, reordered=True)),
    "awq": case(glm4_moe(torch_dtype="float16"), Awq(group=128)),
    "awq-ragged": case(llama(hidden_size=160, intermediate_size=224), Awq()),
    "ct4-asymmetric": case(glm4_moe_lite(), CompressedTensors(symmetric=False)),
    "ct4-actorder-negative-scales": case(glm4_moe(), CompressedTensors(reordered=True, signed_scales=True)),
    "ct4-old-zero-points": case(llama(), CompressedTensors(group=64, symmetric=False, old_zeros=True)),
    "ct8-asymmetric": case(qwen3_moe(), CompressedTensors(bits=8, group=128, symmetric=False)),
    "ct4-channel-ragged": case(
        qwen3_moe(hidden_size=136, moe_intermediate_size=72, vocab_size=301),
        CompressedTensors(group=-1, symmetric=False),
    ),
    "mixed-glm4_moe": mixed(glm4_moe(), head=Gptq(bits=8, reordered=True)),
    "mixed-glm4_moe_lite": mixed(glm4_moe_lite(vocab_size=301), head=CompressedTensors(symmetric=False)),
    "fp8-tensor": case(glm4_moe(), Fp8("tensor")),
    "fp8-channel": case(glm4_moe_lite(), Fp8("channel", "compressed-tensors", "BF16")),
    # Edge blocks are partial, and latent attention's heads do not line up with blocks.
    "fp8-block-ragged": case(glm4_moe_lite(**RAGGED), Fp8("block")),
    "fp8-block-ct": case(qwen3_moe(hidden_size=256), Fp8("block", "compressed-tensors", "BF16")),
    "mxfp8": case(glm4_moe(**RAGGED), Mxfp8()),
    "nvfp4-modelopt": case(glm4_moe(), Nvfp4("modelopt")),
    "nvfp4-ct": case(glm4_moe_lite(), Nvfp4("compressed-tensors")),
    "nvfp4-ragged": case(qwen3_moe(hidden_size=144, moe_intermediate_size=80), Nvfp4("modelopt")),
    "mixed-fp8-nvfp4": mixed(glm4_moe(vocab_size=301), Nvfp4("modelopt"), EVERY_MINIFLOAT),
    # For four ranks.
    "mixed-latent-four-heads": mixed(glm4_moe_lite(num_attention_heads=4, num_key_value_heads=4), BF16),
    "mixed-latent-four-heads-fp8-nvfp4": mixed(
        glm4_moe_lite(num_attention_heads=4, num_key_value_heads=4), Fp8("channel"), EVERY_MINIFLOAT
    ),
}

LATENT_FORMATS = {
    "kv_b-gptq": latent_formats(
        Gptq(symmetric=False),
        Gptq(group=128),
        Gptq(symmetric=False, reordered=True),
        Gptq(bits=8, symmetric=False),
        Gptq(bits=8, group=-1),
    ),
    "kv_b-ct": latent_formats(
        CompressedTensors(),
        CompressedTensors(),
        CompressedTensors(group=128, symmetric=False),
        CompressedTensors(bits=8, group=64, reordered=True),
        CompressedTensors(group=-1, symmetric=False, old_zeros=True),
    ),
    "kv_b-others": latent_formats(
        Gptq(symmetric=False, version=2), Gptq(symmetric=False, version=2), Awq(group=128), BF16, F16
    ),
}

RECURRENT = {
    "qwen3_5": case(qwen3_5(num_nextn_predict_layers=1)),
    "qwen3_5-text-tied-yarn": case(
        qwen3_5(
            model_type="qwen3_5_text",
            tie_word_embeddings=True,
            attention_bias=True,
            linear_conv_kernel_dim=2,
            rope_parameters=qwen3_5()["rope_parameters"] | YARN | {"rope_type": "yarn"},
        ),
        Awq(),
    ),
    "qwen3_5_moe-mixed": mixed(qwen3_5_moe(), BF16),
    "qwen3_5_moe-fp8-nvfp4": mixed(qwen3_5_moe(), Nvfp4("modelopt"), EVERY_MINIFLOAT),
}
QWEN3_5_ONE_TOKEN = case(
    qwen3_5(
        num_hidden_layers=1, linear_num_key_heads=1, linear_num_value_heads=2, max_position_embeddings=16384
    ),
    length=16000,
    repeats=True,
)


def glm5_fp8_layout(name):
    """As published: the recurrent layers, kv_b_proj and the indexer keep 16 bits."""
    return BF16 if re.search(r"layers\.[02]\.self_attn|kv_b_proj|indexer", name) else None


def glm5_nvfp4_layout(name):
    return BF16 if re.search("self_attn|shared_experts", name) else None


# All of these go far past their sparse budgets.
GLM5_NEXT = {
    "glm5_next": case(glm5_next(num_nextn_predict_layers=1)),
    "glm5_next-fp8": case(glm5_next(), Fp8("block"), glm5_fp8_layout),
    "glm5_next-nvfp4": case(glm5_next(), Nvfp4("modelopt"), glm5_nvfp4_layout),
    "glm5_next-other-sizes": case(
        glm5_next(
            layer_types=["indexed_attention", "linear_attention", "full_attention"],
            linear_attn_config={"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 2},
            index_kpool=16,
            index_topk=32,
            hc_mult=3,
            hc_eps=0.05,
            hc_sinkhorn_iters=2,
            rms_norm_eps=0.05,
        ),
        Gptq(symmetric=False, reordered=True),
        lambda name: BF16 if "weights_proj" in name else None,
    ),
    # The chosen tokens fill more than one of the CPU's spans, and the blocks several of its tasks.
    "glm5_next-long": case(glm5_next(index_topk=640), length=1400),
}
# Attention comes first, where all tokens are alike, so that it does not matter how blocks tie.
GLM5_ONE_TOKEN = case(
    glm5_next(
        num_hidden_layers=2,
        layer_types=["deepseek_sparse_attention", "linear_attention"],
        mlp_layer_types=["dense", "dense"],
        first_k_dense_replace=2,
        linear_attn_config={"num_heads": 1, "head_dim": 32, "short_conv_kernel_size": 4},
        num_attention_heads=1,
        num_key_value_heads=1,
        index_n_heads=1,
        max_position_embeddings=16384,
    ),
    length=16000,
    repeats=True,
)

CASES = (
    FAMILIES
    | FORMATS
    | LATENT_FORMATS
    | RECURRENT
    | GLM5_NEXT
    | {"glm5_next-one-token": GLM5_ONE_TOKEN}
    | {"qwen3_5-one-token": QWEN3_5_ONE_TOKEN, "fixed-router": Case(fixed_router)}
)
