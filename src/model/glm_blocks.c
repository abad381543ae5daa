#include "model/glm_blocks.h"

#include "model/rope.h"

static const float LARGEST_FP8 = 448;
static const float DUMMY_CHOICE_BIAS = 0.01F;

static void check_routing(Config config) {
    config_choice(config, "scoring_func", CHOICES("sigmoid"));
    config_choice(config, "topk_method", CHOICES("noaux_tc"));
    int groups = config_int(config, "n_group", 1, 1, MAX_EXPERTS);
    if (config_int(config, "topk_group", 1, 1, MAX_EXPERTS) < groups)
        config_fail(config, "\"n_group\" is %d, but routing by groups is not supported; use a model with 1",
                    groups);
}

static Moe open_experts(Builder *builder, int layer, int count, double usual_scale) {
    Config config = builder->config;
    check_routing(config);
    int width = read_width(builder, "moe_intermediate_size");
    Moe moe = open_moe(builder, layer, count, width);
    moe.route = ROUTE_SIGMOID;
    moe.normalize = config_bool(config, "norm_topk_prob", true);
    moe.scale = (float)config_number(config, "routed_scaling_factor", usual_scale, 0, 1e6);
    moe.choice_bias = checkpoint_vector(builder->checkpoint,
                                        layer_name(builder, layer, "mlp.gate.e_score_correction_bias").text,
                                        moe.expert_count, 0, DUMMY_CHOICE_BIAS);
    int shared_count = config_int(config, "n_shared_experts", 1, 0, MAX_WIDTH / width);
    if (shared_count > 0) {
        Mlp *shared = ARENA_NEW(builder->arena, Mlp, 1);
        *shared =
            open_mlp(builder, layer_name(builder, layer, "mlp.shared_experts"), shared_count * width, false);
        moe.shared = shared;
    }
    return moe;
}

void glm_add_mlp_or_experts(Builder *builder, int layer, int usual_dense_layers, double usual_scale) {
    int dense_layers = config_int(builder->config, "first_k_dense_replace", usual_dense_layers, 0, INT_MAX);
    if (!layer_is(builder, "mlp_layer_types", layer, "sparse", "dense", layer >= dense_layers)) {
        add_dense_mlp(builder, layer, false);
        return;
    }
    int count = read_expert_count(builder->config, "n_routed_experts");
    add_feed_forward(builder, layer, (Op){OP_MOE, .moe = open_experts(builder, layer, count, usual_scale)});
}

/* Pruning takes experts from the other layers and leaves this one whole, so its router knows better than the
 * config. The bias has an entry for each of the router's rows, whatever their format. */
static int count_mtp_experts(Builder *builder, int layer) {
    const Tensor *bias = checkpoint_find(builder->checkpoint,
                                         layer_name(builder, layer, "mlp.gate.e_score_correction_bias").text);
    if (bias && bias->count >= 1 && bias->count <= MAX_EXPERTS) return (int)bias->count;
    return read_expert_count(checkpoint_config(builder->checkpoint), "n_routed_experts");
}

/* The layer's own copies of the embedding and the head, which only some checkpoints have, are not read. */
void glm_add_mtp(Builder *builder, int layer, Op attention, double usual_scale) {
    int hidden = builder->hidden;
    Head head = builder->ops[builder->op_count - 1].head;
    EhProj eh_proj = {
        open_linear(builder, layer_name(builder, layer, "eh_proj"), hidden, 2 * hidden, false).matrix,
        open_norm(builder, layer_name(builder, layer, "enorm"), hidden)};
    add_op(builder, (Op){OP_EH_PROJ, open_norm(builder, layer_name(builder, layer, "hnorm"), hidden),
                         .eh_proj = eh_proj});
    add_attention(builder, layer, attention);
    Moe moe = open_experts(builder, layer, count_mtp_experts(builder, layer), usual_scale);
    add_feed_forward(builder, layer, (Op){OP_MOE, .moe = moe});
    add_op(builder,
           (Op){OP_HEAD, open_head_norm(builder, layer_name(builder, layer, "shared_head.norm"), head.scale),
                .head = head});
}

Name glm_mtp_mark(const Builder *builder, int layer) { return layer_name(builder, layer, "enorm.weight"); }

/* `head_dim` and `num_key_value_heads` describe nothing here. */
Mla glm_read_mla(Builder *builder, int rotary_dim) {
    Config config = builder->config;
    Mla mla = {.heads = config_int(config, "num_attention_heads", REQUIRED, 1, MAX_HEADS)};
    mla.latent_dim = read_width(builder, "kv_lora_rank");
    mla.nope_dim = config_int(config, "qk_nope_head_dim", REQUIRED, 1, MAX_HEAD_DIM - rotary_dim);
    mla.value_dim = config_int(config, "v_head_dim", REQUIRED, 1, MAX_HEAD_DIM);
    double gain = rotary_dim ? rope_latent_gain(config) : 1;
    mla.score_scale = (float)(gain / sqrt(mla.nope_dim + rotary_dim));
    if (rotary_dim) mla.rope = rope_read(builder, rotary_dim, config_bool(config, "rope_interleave", true));
    return mla;
}

/* The scale is the keys', as in vLLM. But tools may calibrate it on the expanded keys, so it is raised until
 * no normed latent can be cut off. */
static float open_latent_scale(Builder *builder, int layer, const Mla *mla) {
    float scale = open_cache_scale(builder, layer, 'k', 0);
    if (scale == 0 || !mla->kv_norm.weight) return 1;
    for (int i = 0; i < mla->latent_dim; i++)
        scale = fmaxf(scale, fabsf(mla->kv_norm.weight[i]) * sqrtf((float)mla->latent_dim) / LARGEST_FP8);
    return scale;
}

Mla glm_open_mla(Builder *builder, int layer, Mla shape) {
    Mla mla = shape;
    int hidden = builder->hidden, rank = read_width(builder, "q_lora_rank"), latent = mla.latent_dim;
    int q_rows = mla.heads * (mla.nope_dim + mla.rope.dims),
        kv_rows = mla.heads * (mla.nope_dim + mla.value_dim);
    bool bias = config_bool(builder->config, "attention_bias", false);
    mla.q_a = open_linear(builder, layer_name(builder, layer, "self_attn.q_a_proj"), rank, hidden, bias);
    mla.q_b = open_linear(builder, layer_name(builder, layer, "self_attn.q_b_proj"), q_rows, rank, false);
    mla.kv_a = open_linear(builder, layer_name(builder, layer, "self_attn.kv_a_proj_with_mqa"),
                           latent + mla.rope.dims, hidden, bias);
    mla.kv_b = open_linear(builder, layer_name(builder, layer, "self_attn.kv_b_proj"), kv_rows, latent, false)
                   .matrix;
    mla.o =
        open_output(builder, layer_name(builder, layer, "self_attn.o_proj"), mla.heads * mla.value_dim, bias);
    mla.q_norm = open_norm(builder, layer_name(builder, layer, "self_attn.q_a_layernorm"), rank);
    mla.kv_norm = open_norm(builder, layer_name(builder, layer, "self_attn.kv_a_layernorm"), latent);
    mla.q_norm.eps = mla.kv_norm.eps = shape.q_norm.eps;
    mla.kv_scale = open_latent_scale(builder, layer, &mla);
    return mla;
}
