/* Command A and Command R7B. Attention and the MLP read the same LayerNorm. Only windowed layers rotate. */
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

static void cohere2_build(Builder *builder) {
    Config config = builder->config;
    check_architecture(config);
    use_norm(builder, NORM_LAYER, "layer_norm_eps", 1e-5);
    Gqa shape = read_gqa(builder, 0, 1, true);
    bool bias = config_bool(config, "attention_bias", false);
    int window = config_int(config, "sliding_window", 4096, 1, MAX_POSITIONS);
    int period = config_int(config, "sliding_window_pattern", 4, 1, INT_MAX);
    int width = read_width(builder, "intermediate_size");
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        Gqa gqa = open_gqa(builder, layer, shape, (GqaParts){.qkv_bias = bias, .o_bias = bias});
        if (layer_is(builder, "layer_types", layer, "sliding_attention", "full_attention",
                     (layer + 1) % period))
            builder->windows[layer] = window;
        else
            gqa.rope = (Rope){.scale = 1};
        add_attention(builder, layer, (Op){OP_GQA, .gqa = gqa});
        add_op(builder,
               (Op){OP_MLP, {NORM_NONE}, .mlp = open_mlp(builder, layer_name(layer, "mlp"), width, false)});
    }
    add_head(builder, true, (float)config_number(config, "logit_scale", 0.0625, 1e-6, 1e6));
}

const Family COHERE2_FAMILY = {"cohere2",
                               "layer_norm_eps sliding_window sliding_window_pattern layer_types logit_scale",
                               cohere2_build, NULL};
