/* Qwen2 (and 2.5), Qwen3 and Qwen3-MoE. */
#include "model/families.h"

static int read_window(Builder *builder, int layer, bool has_experts) {
    Config config = builder->config;
    if (!config_bool(config, "use_sliding_window", false)) return 0;
    int first = has_experts ? 0 : config_int(config, "max_window_layers", 28, 0, INT_MAX);
    bool sliding =
        layer_is(builder, "layer_types", layer, "sliding_attention", "full_attention", layer >= first);
    bool unlimited = json_is_null(json_object_get(config.object, "sliding_window"));
    return sliding && !unlimited ? config_int(config, "sliding_window", 4096, 1, MAX_POSITIONS) : 0;
}

static bool is_sparse(Config config, int layer) {
    const json_t *dense = config_array(config, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(dense); i++) {
        const json_t *entry = json_array_get(dense, i);
        if (!json_is_integer(entry))
            config_fail(config, "\"mlp_only_layers\" holds %s, expected integers; correct it",
                        json_type_name(entry));
        if (json_integer_value(entry) == layer) return false;
    }
    return (layer + 1) % config_int(config, "decoder_sparse_step", 1, 1, INT_MAX) == 0;
}

static void add_experts(Builder *builder, int layer) {
    int count = read_expert_count(builder->config, "num_experts");
    Moe moe = open_moe(builder, layer, count, read_width(builder, "moe_intermediate_size"));
    moe.route = ROUTE_SOFTMAX;
    moe.normalize = config_bool(builder->config, "norm_topk_prob", false);
    add_feed_forward(builder, layer, (Op){OP_MOE, .moe = moe});
}

static void build(Builder *builder, int usual_head_dim, GqaParts parts, bool has_experts) {
    use_norm(builder, NORM_RMS, "rms_norm_eps", 1e-6);
    Gqa shape = read_gqa(builder, usual_head_dim, 1, false);
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        builder->windows[layer] = read_window(builder, layer, has_experts);
        add_attention(builder, layer, (Op){OP_GQA, .gqa = open_gqa(builder, layer, shape, parts)});
        if (has_experts && is_sparse(builder->config, layer))
            add_experts(builder, layer);
        else
            add_dense_mlp(builder, layer, false);
    }
    add_head(builder, false, 1);
}

static GqaParts qwen3_parts(const Builder *builder) {
    bool bias = config_bool(builder->config, "attention_bias", false);
    return (GqaParts){.qkv_bias = bias, .o_bias = bias, .qk_norm = true};
}

static void qwen2_build(Builder *builder) { build(builder, 0, (GqaParts){.qkv_bias = true}, false); }
static void qwen3_build(Builder *builder) { build(builder, 128, qwen3_parts(builder), false); }
static void qwen3_moe_build(Builder *builder) { build(builder, 0, qwen3_parts(builder), true); }

#define QWEN_KEYS "rms_norm_eps use_sliding_window sliding_window max_window_layers layer_types "

const Family QWEN2_FAMILY = {"qwen2", QWEN_KEYS, qwen2_build, NULL};
const Family QWEN3_FAMILY = {"qwen3", QWEN_KEYS, qwen3_build, NULL};
const Family QWEN3_MOE_FAMILY = {"qwen3_moe",
                                 QWEN_KEYS EXPERT_KEYS "num_experts mlp_only_layers decoder_sparse_step",
                                 qwen3_moe_build, NULL};
