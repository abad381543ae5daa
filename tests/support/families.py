"""A tiny config.json for each model family, and the tensors that a config implies.

Each function takes keys to lay over its config; a key given as ABSENT is left out.
"""

from support.tokenizer import END_OF_TEXT, TURN_END

ABSENT = object()

COMMON = {
    "vocab_size": 296,  # more rows than the tokenizer has tokens, as in real models
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "torch_dtype": "bfloat16",
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": TURN_END,
    "pad_token_id": END_OF_TEXT,
}

GLM_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
}


def _family(model_type, architecture, **defaults):
    def config(**changes):
        keys = {"model_type": model_type, "architectures": [architecture], **COMMON, **defaults, **changes}
        return {key: value for key, value in keys.items() if value is not ABSENT}

    return config


llama = _family("llama", "LlamaForCausalLM")
qwen2 = _family("qwen2", "Qwen2ForCausalLM", hidden_size=256, head_dim=ABSENT)
qwen3 = _family("qwen3", "Qwen3ForCausalLM", head_dim=128, rms_norm_eps=1e-6)
qwen3_moe = _family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    moe_intermediate_size=128,
    num_experts=8,
    num_experts_per_tok=4,
    norm_topk_prob=True,
)
glm4_moe = _family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    head_dim=128,
    attention_bias=True,
    use_qk_norm=True,
    partial_rotary_factor=0.5,
    **GLM_EXPERTS,
)
glm4_moe_lite = _family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    num_attention_heads=2,
    head_dim=ABSENT,
    q_lora_rank=128,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    qk_nope_head_dim=192,
    v_head_dim=256,
    **GLM_EXPERTS,
)
cohere2 = _family(
    "cohere2",
    "Cohere2ForCausalLM",
    num_hidden_layers=4,
    num_attention_heads=2,
    num_key_value_heads=1,
    hidden_size=256,
    head_dim=128,
    rms_norm_eps=ABSENT,
    layer_norm_eps=1e-5,
    logit_scale=0.25,
    sliding_window=16,
    sliding_window_pattern=4,
)
cohere2_moe = _family(
    "cohere2_moe",
    "Cohere2MoeForCausalLM",
    num_hidden_layers=4,
    intermediate_size=128,
    first_k_dense_replace=1,
    prefix_dense_intermediate_size=256,
    num_experts=8,
    num_experts_per_tok=4,
    expert_selection_fn="sigmoid",
    norm_topk_prob=False,
    logit_scale=1.0,
    sliding_window=16,
    sliding_window_pattern=2,
)

QWEN3_5 = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 80,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": ABSENT,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
qwen3_5 = _family("qwen3_5", "Qwen3_5ForConditionalGeneration", **QWEN3_5)
qwen3_5_moe = _family(
    "qwen3_5_moe",
    "Qwen3_5MoeForConditionalGeneration",
    intermediate_size=ABSENT,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=256,
    num_experts=8,
    num_experts_per_tok=4,
    **QWEN3_5,
)
glm5_next = _family(
    "glm5_next",
    "Glm5NextForConditionalGeneration",
    **GLM_EXPERTS,
    num_hidden_layers=3,
    layer_types=["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    mlp_layer_types=["dense", "sparse", "sparse"],
    linear_attn_config={
        "num_heads": 4,
        "head_dim": 48,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -4.0,
    },
    num_key_value_heads=4,
    head_dim=0,
    rope_theta=ABSENT,
    q_lora_rank=128,
    kv_lora_rank=128,
    qk_rope_head_dim=0,
    qk_nope_head_dim=64,
    v_head_dim=64,
    index_n_heads=16,  # with few, scores often tie at 0, and transformers' choice among them is unspecified
    index_head_dim=32,
    index_topk=24,
    index_kpool=4,
    swiglu_limit=1.0,  # which small weights reach
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
)


def is_glm5_next(config):
    return config.get("model_type") in ("glm5_next", "glm5_next_text")


def is_qwen3_5(config):
    return config.get("model_type") in ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")


def has_vision_tower(config):
    return (is_qwen3_5(config) or is_glm5_next(config)) and not config["model_type"].endswith("_text")


def stem(config):
    return "model.language_model." if has_vision_tower(config) else "model."


def as_stored(config):
    """Beside a vision tower, the text model's keys have an object of their own."""
    if not has_vision_tower(config):
        return config
    outer = {
        key: config[key] for key in ("model_type", "architectures", "quantization_config") if key in config
    }
    inner = {key: value for key, value in config.items() if key not in outer}
    return outer | {"text_config": inner | {"model_type": config["model_type"] + "_text"}}


def mtp_names(config):
    """Of the MTP layer: its decoder layer's prefix, the matrix that joins its inputs, and its three norms."""
    if is_qwen3_5(config):
        return "mtp.layers.0.", *(
            f"mtp.{m}.weight" for m in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
    layer = f"{stem(config)}layers.{config['num_hidden_layers']}."
    return layer, *(f"{layer}{m}.weight" for m in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))


def is_tied(config):
    return config.get("tie_word_embeddings", config["model_type"].startswith("cohere2"))


def _linear(name, rows, columns, bias=False):
    yield f"{name}.weight", (rows, columns)
    if bias:
        yield f"{name}.bias", (rows,)


def _mlp(name, hidden, width, bias=False):
    yield from _linear(f"{name}.gate_proj", width, hidden, bias)
    yield from _linear(f"{name}.up_proj", width, hidden, bias)
    yield from _linear(f"{name}.down_proj", hidden, width, bias)


def _latent_attention(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    yield from _linear("q_a_proj", rank, hidden)
    yield "q_a_layernorm.weight", (rank,)
    yield from _linear("q_b_proj", heads * (plain + rotary), rank)
    yield from _linear("kv_a_proj_with_mqa", latent + rotary, hidden)
    yield "kv_a_layernorm.weight", (latent,)
    yield from _linear("kv_b_proj", heads * (plain + value), latent)
    yield from _linear("o_proj", hidden, heads * value)


def _grouped_attention(config):
    family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim", hidden // heads)
    bias = family == "qwen2" or config.get("attention_bias", False)
    yield from _linear("q_proj", heads * size * (2 if is_qwen3_5(config) else 1), hidden, bias)
    yield from _linear("k_proj", config["num_key_value_heads"] * size, hidden, bias)
    yield from _linear("v_proj", config["num_key_value_heads"] * size, hidden, bias)
    yield from _linear("o_proj", hidden, heads * size, bias and family not in ("qwen2", "glm4_moe"))
    if family.startswith("qwen3") or config.get("use_qk_norm"):
        yield "q_norm.weight", (size,)
        yield "k_norm.weight", (size,)


def _expert_count(config, layer):
    if config["model_type"] == "qwen3_moe":
        dense = layer in config.get("mlp_only_layers", []) or (layer + 1) % config.get(
            "decoder_sparse_step", 1
        )
        return 0 if dense else config.get("num_experts") or config["num_local_experts"]
    return config.get("n_routed_experts", 0) if layer >= config.get("first_k_dense_replace", 0) else 0


def _cohere_experts(config, layer):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    if layer < config["first_k_dense_replace"]:
        yield from _mlp("mlp", hidden, config["prefix_dense_intermediate_size"])
        return
    yield "mlp.gate.weight", (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        yield from _mlp(f"mlp.experts.{expert}", hidden, width)
    if config.get("num_shared_experts"):
        yield from _mlp("mlp.shared_experts", hidden, width * config["num_shared_experts"])


def _delta_rule(config):
    hidden, heads, size = (
        config["hidden_size"],
        config["linear_num_value_heads"],
        config["linear_value_head_dim"],
    )
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    for name, rows in (("qkv", channels), ("z", heads * size), ("a", heads), ("b", heads)):
        yield from _linear(f"in_proj_{name}", rows, hidden)
    yield "conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])
    yield "A_log", (heads,)
    yield "dt_bias", (heads,)
    yield "norm.weight", (size,)
    yield from _linear("out_proj", hidden, heads * size)


def _qwen3_5_layer(config, layer):
    hidden = config["hidden_size"]
    if layer < config["num_hidden_layers"] and (layer + 1) % config["full_attention_interval"]:
        yield from ((f"linear_attn.{name}", shape) for name, shape in _delta_rule(config))
    else:
        yield from ((f"self_attn.{name}", shape) for name, shape in _grouped_attention(config))
    yield "post_attention_layernorm.weight", (hidden,)
    if "num_experts" not in config:
        yield from _mlp("mlp", hidden, config["intermediate_size"])
        return
    yield "mlp.gate.weight", (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        yield from _mlp(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
    yield from _mlp("mlp.shared_expert", hidden, config["shared_expert_intermediate_size"])
    yield "mlp.shared_expert_gate.weight", (1, hidden)


def _glm_delta_rule(config):
    hidden, linear = config["hidden_size"], config["linear_attn_config"]
    heads, size = linear["num_heads"], linear["head_dim"]
    for part in "qkv":
        yield from _linear(f"{part}_proj", heads * size, hidden)
        yield f"{part}_conv1d.weight", (heads * size, 1, linear["short_conv_kernel_size"])
    for part in "fg":
        yield from _linear(f"{part}_a_proj", size, hidden)
        yield from _linear(f"{part}_b_proj", heads * size, size)
    yield from _linear("b_proj", heads, hidden)
    yield "A_log", (heads,)
    yield "dt_bias", (heads * size,)
    yield "o_norm.weight", (size,)
    yield from _linear("o_proj", hidden, heads * size)


def _sparse_attention(config):
    hidden, heads, size = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    yield from _latent_attention(config)
    yield from _linear("indexer.wq_b", heads * size, config["q_lora_rank"])
    yield from _linear("indexer.wk", size, hidden)
    yield from _linear("indexer.weights_proj", heads, hidden)
    yield "indexer.k_norm.weight", (size,)
    yield "indexer.k_norm.bias", (size,)
    yield "indexer.index_kpool_compress_gate", (size, hidden)
    yield "indexer.index_kpool_compress_ape", (config["index_kpool"], size)


def _stream_mixers(config):
    streams = config["hc_mult"]
    for half in ("attn", "ffn"):
        yield f"hc_{half}_fn", (streams * (2 + streams), streams * config["hidden_size"])
        yield f"hc_{half}_base", (streams * (2 + streams),)
        yield f"hc_{half}_scale", (3,)


def layer_shapes(config, layer):
    """(name within the layer, shape) of its unquantized tensors."""
    family, hidden = config["model_type"], config["hidden_size"]
    yield "input_layernorm.weight", (hidden,)
    if is_qwen3_5(config):
        yield from _qwen3_5_layer(config, layer)
        return
    attention = _latent_attention if family == "glm4_moe_lite" else _grouped_attention
    if is_glm5_next(config):
        is_mtp = layer == config["num_hidden_layers"]
        recurs = not is_mtp and config["layer_types"][layer] == "linear_attention"
        attention = _glm_delta_rule if recurs else _sparse_attention
        yield from () if is_mtp else _stream_mixers(config)
    yield from ((f"self_attn.{name}", shape) for name, shape in attention(config))
    if family == "cohere2_moe":
        yield from _cohere_experts(config, layer)
        return
    if family != "cohere2":
        yield "post_attention_layernorm.weight", (hidden,)
    experts = _expert_count(config, layer)
    if not experts:
        yield from _mlp("mlp", hidden, config["intermediate_size"], config.get("mlp_bias", False))
        return
    width = config["moe_intermediate_size"]
    yield "mlp.gate.weight", (experts, hidden)
    for expert in range(experts):
        yield from _mlp(f"mlp.experts.{expert}", hidden, width)
    if family != "qwen3_moe":
        yield "mlp.gate.e_score_correction_bias", (experts,)
        yield from _mlp("mlp.shared_experts", hidden, width * config["n_shared_experts"])


def model_shapes(config):
    """(name, shape) of every unquantized tensor. An MTP layer follows the others, as in GLM-4.7-Flash."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table = (config["vocab_size"], hidden)
    yield f"{stem(config)}embed_tokens.weight", table
    for layer in range(layers):
        yield from (
            (f"{stem(config)}layers.{layer}.{name}", shape) for name, shape in layer_shapes(config, layer)
        )
    if config.get("num_nextn_predict_layers"):
        prefix, join, *norms = mtp_names(config)
        yield from ((prefix + name, shape) for name, shape in layer_shapes(config, layers))
        yield from ((norm, (hidden,)) for norm in norms)
        if config["model_type"].startswith("glm4"):
            yield from ((f"{prefix}{copy}.weight", table) for copy in ("embed_tokens", "shared_head.head"))
        yield join, (hidden, 2 * hidden)
    yield f"{stem(config)}norm.weight", (hidden,)
    if not is_tied(config):
        yield "lm_head.weight", table
