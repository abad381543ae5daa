/* Llama 3, and other models of its type. */
#include "model/families.h"

static void llama_build(Builder *builder) {
    use_norm(builder, NORM_RMS, "rms_norm_eps", 1e-6);
    Gqa shape = read_gqa(builder, 0, 1, false);
    bool bias = config_bool(builder->config, "attention_bias", false);
    GqaParts parts = {.qkv_bias = bias, .o_bias = bias};
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        add_attention(builder, layer, (Op){OP_GQA, .gqa = open_gqa(builder, layer, shape, parts)});
        add_dense_mlp(builder, layer, config_bool(builder->config, "mlp_bias", false));
    }
    add_head(builder, false, 1);
}

const Family LLAMA_FAMILY = {"llama", "rms_norm_eps mlp_bias", llama_build, NULL};
