/* GLM-4.5 to 4.7 (glm4_moe) and GLM-4.7-Flash (glm4_moe_lite), which differ in their attention. */
#include "model/families.h"
#include "model/rope.h"

/* transformers fixes the epsilon of the two norms inside latent attention, whatever rms_norm_eps says. */
static const float LATENT_EPS = 1e-6F;
static const float DUMMY_CHOICE_BIAS = 0.01F;
static const double USUAL_SCALE = 1, USUAL_LITE_SCALE = 1.8; /* of the routed experts */

static void check_routing(Config config) {
    config_choice(config, "scoring_func", CHOICES("sigmoid"));
    int groups = config_int(config, "n_group", 1, 1, MAX_EXPERTS);
    if (config_int(config, "topk_group", 1, 1, MAX_EXPERTS) < groups)
        config_fail(config, "\"n_group\" is %d, but routing by groups is not supported; use a model with 1",
                    groups);
}

static Moe open_experts(Builder *builder, int layer, double usual_scale) {
    Config config = builder->config;
    check_routing(config);
    Moe moe = open_moe(builder, layer, config_spelling(config, "n_routed_experts", "num_local_experts"));
    moe.route = ROUTE_SIGMOID;
    moe.normalize = config_bool(config, "norm_topk_prob", true);
    moe.scale = (float)config_number(config, "routed_scaling_factor", usual_scale, 0, 1e6);
    moe.choice_bias =
        checkpoint_vector(builder->checkpoint, layer_name(layer, "mlp.gate.e_score_correction_bias").text,
                          moe.expert_count, 0, DUMMY_CHOICE_BIAS);
    int width = read_width(builder, "moe_intermediate_size");
    int shared_count = config_int(config, "n_shared_experts", 1, 0, MAX_WIDTH / width);
    if (shared_count > 0) {
        Mlp *shared = ARENA_NEW(builder->arena, Mlp, 1);
        *shared = open_mlp(builder, layer_name(layer, "mlp.shared_experts"), shared_count * width, false);
        moe.shared = shared;
    }
    return moe;
}

static void add_mlp_or_experts(Builder *builder, int layer, double usual_scale) {
    int dense_layers = config_int(builder->config, "first_k_dense_replace", 1, 0, INT_MAX);
    if (layer_is(builder, "mlp_layer_types", layer, "sparse", "dense", layer >= dense_layers))
        add_feed_forward(builder, layer, (Op){OP_MOE, .moe = open_experts(builder, layer, usual_scale)});
    else
        add_dense_mlp(builder, layer, false);
}

/* The layer's own copies of the embedding and the head, which only some checkpoints have, are not read. */
static void add_mtp(Builder *builder, int layer, Op attention, double usual_scale) {
    int hidden = builder->hidden;
    Head head = builder->ops[builder->op_count - 1].head;
    EhProj eh_proj = {open_linear(builder, layer_name(layer, "eh_proj"), hidden, 2 * hidden, false).matrix,
                      open_norm(builder, layer_name(layer, "enorm"), hidden)};
    add_op(builder,
           (Op){OP_EH_PROJ, open_norm(builder, layer_name(layer, "hnorm"), hidden), .eh_proj = eh_proj});
    add_attention(builder, layer, attention);
    add_feed_forward(builder, layer, (Op){OP_MOE, .moe = open_experts(builder, layer, usual_scale)});
    add_op(builder, (Op){OP_HEAD, open_head_norm(builder, layer_name(layer, "shared_head.norm"), head.scale),
                         .head = head});
}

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
        add_mlp_or_experts(builder, layer, USUAL_SCALE);
    }
    add_head(builder, false, 1);
}

static void glm4_moe_add_mtp(Builder *builder, int layer) {
    add_mtp(builder, layer, open_grouped(builder, layer, builder->ops[1].gqa), USUAL_SCALE);
}

/* `head_dim` and `num_key_value_heads` describe nothing here. */
static Mla read_mla(Builder *builder) {
    Config config = builder->config;
    Mla mla = {.heads = config_int(config, "num_attention_heads", REQUIRED, 1, MAX_HEADS)};
    int rotary_dim = config_int(config, "qk_rope_head_dim", REQUIRED, 2, MAX_HEAD_DIM - 1);
    mla.latent_dim = read_width(builder, "kv_lora_rank");
    mla.nope_dim = config_int(config, "qk_nope_head_dim", REQUIRED, 1, MAX_HEAD_DIM - rotary_dim);
    mla.value_dim = config_int(config, "v_head_dim", REQUIRED, 1, MAX_HEAD_DIM);
    mla.score_scale = (float)(rope_latent_gain(config) / sqrt(mla.nope_dim + rotary_dim));
    mla.kv_scale = 1;
    mla.rope = rope_read(builder, rotary_dim, config_bool(config, "rope_interleave", true));
    return mla;
}

static Mla open_mla(Builder *builder, int layer, Mla shape) {
    Mla mla = shape;
    int hidden = builder->hidden, rank = read_width(builder, "q_lora_rank"), latent = mla.latent_dim;
    int q_rows = mla.heads * (mla.nope_dim + mla.rope.dims),
        kv_rows = mla.heads * (mla.nope_dim + mla.value_dim);
    bool bias = config_bool(builder->config, "attention_bias", false);
    mla.q_a = open_linear(builder, layer_name(layer, "self_attn.q_a_proj"), rank, hidden, bias);
    mla.q_b = open_linear(builder, layer_name(layer, "self_attn.q_b_proj"), q_rows, rank, false);
    mla.kv_a = open_linear(builder, layer_name(layer, "self_attn.kv_a_proj_with_mqa"), latent + mla.rope.dims,
                           hidden, bias);
    mla.kv_b = open_linear(builder, layer_name(layer, "self_attn.kv_b_proj"), kv_rows, latent, false).matrix;
    mla.o = open_output(builder, layer_name(layer, "self_attn.o_proj"), mla.heads * mla.value_dim, bias);
    mla.q_norm = open_norm(builder, layer_name(layer, "self_attn.q_a_layernorm"), rank);
    mla.kv_norm = open_norm(builder, layer_name(layer, "self_attn.kv_a_layernorm"), latent);
    mla.q_norm.eps = mla.kv_norm.eps = LATENT_EPS;
    return mla;
}

static void glm4_moe_lite_build(Builder *builder) {
    use_norm(builder, NORM_RMS, "rms_norm_eps", 1e-5);
    Mla shape = read_mla(builder);
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        add_attention(builder, layer, (Op){OP_MLA, .mla = open_mla(builder, layer, shape)});
        add_mlp_or_experts(builder, layer, USUAL_LITE_SCALE);
    }
    add_head(builder, false, 1);
}

static void glm4_moe_lite_add_mtp(Builder *builder, int layer) {
    add_mtp(builder, layer, (Op){OP_MLA, .mla = open_mla(builder, layer, builder->ops[1].mla)},
            USUAL_LITE_SCALE);
}

const Family GLM4_MOE_FAMILY = {"glm4_moe", glm4_moe_build, glm4_moe_add_mtp};
const Family GLM4_MOE_LITE_FAMILY = {"glm4_moe_lite", glm4_moe_lite_build, glm4_moe_lite_add_mtp};
