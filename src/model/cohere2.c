/* Command A and Command R7B (cohere2), and North Mini Code and Command A+ (cohere2_moe). Attention and the
 * MLP read the same norm. As a rule, only windowed layers rotate. */
#include "checkpoint/halved.h"
#include "model/families.h"

/* Cohere's own keys, which transformers passes over. Other values describe another architecture. */
static void check_architecture(Config config) {
    config_choice(config, "position_embedding_type", CHOICES("rope_gptj"));
    config_choice(config, "order_of_interleaved_layers", CHOICES("local_attn_first"));
    if (!config_bool(config, "use_parallel_block", true))
        config_fail(
            config,
            "\"use_parallel_block\" is false, which is not supported; use a model with parallel blocks");
}

/* Without a list of types, the layer has a window if `usually_windowed`. */
static void add_cohere_attention(Builder *builder, int layer, Gqa shape, bool usually_windowed,
                                 bool always_rotates) {
    bool bias = config_bool(builder->config, "attention_bias", false);
    Gqa gqa = open_gqa(builder, layer, shape, (GqaParts){.qkv_bias = bias, .o_bias = bias});
    int window = config_int(builder->config, "sliding_window", 4096, 1, MAX_POSITIONS);
    if (layer_is(builder, "layer_types", layer, "sliding_attention", "full_attention", usually_windowed))
        builder->windows[layer] = window;
    else if (!always_rotates)
        gqa.rope = (Rope){.scale = 1};
    add_attention(builder, layer, (Op){OP_GQA, .gqa = gqa});
}

static void add_parallel_mlp(Builder *builder, int layer, int width) {
    add_op(
        builder,
        (Op){OP_MLP, {NORM_NONE}, .mlp = open_mlp(builder, layer_name(builder, layer, "mlp"), width, false)});
}

static void add_scaled_head(Builder *builder) {
    add_head(builder, true, (float)config_number(builder->config, "logit_scale", 0.0625, 1e-6, 1e6));
}

static void cohere2_build(Builder *builder) {
    check_architecture(builder->config);
    choose_stem(builder, builder->config);
    use_norm(builder, NORM_LAYER, "layer_norm_eps", 1e-5);
    Gqa shape = read_gqa(builder, 0, 1, true);
    int period = config_int(builder->config, "sliding_window_pattern", 4, 1, INT_MAX);
    int width = read_width(builder, "intermediate_size");
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        add_cohere_attention(builder, layer, shape, (layer + 1) % period, false);
        add_parallel_mlp(builder, layer, width);
    }
    add_scaled_head(builder);
}

/* A softmax over the chosen logits is one over all of them, normalized again. */
static void add_parallel_experts(Builder *builder, int layer, int width) {
    Config config = builder->config;
    Moe moe = open_moe(builder, layer, read_expert_count(config, "num_experts"), width);
    bool sigmoid = config_choice(config, "expert_selection_fn", CHOICES("softmax", "sigmoid"));
    moe.route = sigmoid ? ROUTE_SIGMOID : ROUTE_SOFTMAX;
    moe.normalize = !sigmoid || config_bool(config, "norm_topk_prob", true);
    int shared_count = config_int(config, "num_shared_experts", 0, 0, MAX_WIDTH / width);
    if (shared_count > 0) {
        Mlp *shared = ARENA_NEW(builder->arena, Mlp, 1);
        *shared =
            open_mlp(builder, layer_name(builder, layer, "mlp.shared_experts"), shared_count * width, false);
        bool sums = config_choice(config, "shared_expert_combination_strategy", CHOICES("average", "sum"));
        if (!sums && config_ok(config)) {
            shared->down.matrix = arena_keep(builder->arena, halved_matrix(shared->down.matrix));
            moe.scale = 0.5F;
        }
        moe.shared = shared;
    }
    add_op(builder, (Op){OP_MOE, {NORM_NONE}, .moe = moe});
}

/* The leading dense layers have a pattern of windows of their own, and the others' starts after them. */
static void cohere2_moe_build(Builder *builder) {
    Config config = builder->config;
    check_architecture(config);
    choose_stem(builder, builder->config);
    if (config_find(config, "rms_norm_eps"))
        use_norm(builder, NORM_RMS, "rms_norm_eps", REQUIRED);
    else
        use_norm(builder, NORM_LAYER, "layer_norm_eps", 1e-5);
    Gqa shape = read_gqa(builder, 128, 1, true);
    int leading = config_int(config, "first_k_dense_replace", 0, 0, INT_MAX);
    int period = config_int(config, "sliding_window_pattern", 4, 1, INT_MAX);
    int dense_period = config_int(config, "prefix_dense_sliding_window_pattern", 1, 1, INT_MAX);
    int width = read_width(builder, "intermediate_size");
    int dense_width = config_int(config, "prefix_dense_intermediate_size", width, 1, MAX_WIDTH);
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        bool dense = layer_is(builder, "mlp_layer_types", layer, "dense", "sparse", layer < leading);
        bool windowed = layer < leading ? (layer + 1) % dense_period : (layer - leading + 1) % period;
        add_cohere_attention(builder, layer, shape, windowed, dense && dense_period == 1);
        if (dense)
            add_parallel_mlp(builder, layer, dense_width);
        else
            add_parallel_experts(builder, layer, width);
    }
    add_scaled_head(builder);
}

#define COHERE_KEYS "layer_norm_eps sliding_window sliding_window_pattern layer_types logit_scale "

const Family COHERE2_FAMILY = {"cohere2", COHERE_KEYS, cohere2_build, NULL};
const Family COHERE2_MOE_FAMILY = {
    "cohere2_moe",
    COHERE_KEYS
    "rms_norm_eps num_experts num_local_experts num_experts_per_tok norm_topk_prob expert_selection_fn "
    "num_shared_experts shared_expert_combination_strategy first_k_dense_replace mlp_layer_types "
    "prefix_dense_intermediate_size prefix_dense_sliding_window_pattern",
    cohere2_moe_build, NULL};
