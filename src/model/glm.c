/* GLM-4.5 to 4.7 (glm4_moe) and GLM-4.7-Flash (glm4_moe_lite), which differ in their attention. */
#include "model/glm_blocks.h"
#include "model/rope.h"

/* transformers fixes the epsilon of the two norms inside latent attention, whatever rms_norm_eps says.
 * vLLM does not, so a key of nibble's own can set it. */
static const double USUAL_LATENT_EPS = 1e-6;
static const double USUAL_SCALE = 1, USUAL_LITE_SCALE = 1.8; /* of the routed experts */

static Op open_grouped(Builder *builder, int layer, Gqa shape) {
    GqaParts parts = {.qkv_bias = config_bool(builder->config, "attention_bias", false),
                      .qk_norm = config_bool(builder->config, "use_qk_norm", false)};
    return (Op){OP_GQA, .gqa = open_gqa(builder, layer, shape, parts)};
}

static void glm4_moe_build(Builder *builder) {
    use_norm(builder, NORM_RMS, "rms_norm_eps", 1e-5);
    Gqa shape = read_gqa(builder, 0, rope_partial_factor(builder->config, 0.5), false);
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        add_attention(builder, layer, open_grouped(builder, layer, shape));
        glm_add_mlp_or_experts(builder, layer, 1, USUAL_SCALE);
    }
    add_head(builder, false, 1);
}

static void glm4_moe_add_mtp(Builder *builder, int layer) {
    glm_add_mtp(builder, layer, open_grouped(builder, layer, builder->ops[1].gqa), USUAL_SCALE);
}

static void glm4_moe_lite_build(Builder *builder) {
    use_norm(builder, NORM_RMS, "rms_norm_eps", 1e-5);
    Mla shape =
        glm_read_mla(builder, config_int(builder->config, "qk_rope_head_dim", REQUIRED, 2, MAX_HEAD_DIM - 1));
    shape.q_norm.eps = (float)config_number(builder->config, "latent_norm_eps", USUAL_LATENT_EPS, 0, 1);
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        add_attention(builder, layer, (Op){OP_MLA, .mla = glm_open_mla(builder, layer, shape)});
        glm_add_mlp_or_experts(builder, layer, 1, USUAL_LITE_SCALE);
    }
    add_head(builder, false, 1);
}

static void glm4_moe_lite_add_mtp(Builder *builder, int layer) {
    glm_add_mtp(builder, layer, (Op){OP_MLA, .mla = glm_open_mla(builder, layer, builder->ops[1].mla)},
                USUAL_LITE_SCALE);
}

static const MtpReader MTP = {glm4_moe_add_mtp, glm_mtp_mark},
                       LITE_MTP = {glm4_moe_lite_add_mtp, glm_mtp_mark};

const Family GLM4_MOE_FAMILY = {"glm4_moe", GLM_KEYS "partial_rotary_factor use_qk_norm", glm4_moe_build,
                                &MTP};
const Family GLM4_MOE_LITE_FAMILY = {"glm4_moe_lite", GLM_KEYS GLM_MLA_KEYS "rope_interleave latent_norm_eps",
                                     glm4_moe_lite_build, &LITE_MTP};
