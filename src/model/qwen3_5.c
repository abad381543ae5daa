/* Qwen3.5 to 3.8, dense (qwen3_5) and with experts (qwen3_5_moe). Three layers of four keep a recurrent state
 * by the gated delta rule, and the fourth has gated attention. The vision tower is not read. */
#include "model/families.h"
#include "model/rope.h"

enum { USUAL_HEAD_DIM = 256 };
static const float DUMMY_DECAY_BIAS = -3;

static Delta read_delta(Config config) {
    Delta delta = {.key_heads = config_int(config, "linear_num_key_heads", 16, 1, MAX_HEADS),
                   .value_heads = config_int(config, "linear_num_value_heads", 32, 1, MAX_HEADS),
                   .key_dim = config_int(config, "linear_key_head_dim", 128, 1, MAX_HEAD_DIM),
                   .value_dim = config_int(config, "linear_value_head_dim", 128, 1, MAX_HEAD_DIM),
                   .taps = config_int(config, "linear_conv_kernel_dim", 4, 1, MAX_TAPS)};
    if (delta.value_heads % delta.key_heads)
        config_fail(config,
                    "\"linear_num_value_heads\" is %d, expected a multiple of the %d key heads; correct it",
                    delta.value_heads, delta.key_heads);
    if (delta.value_dim % DELTA_VALUE_UNIT)
        config_fail(config, "\"linear_value_head_dim\" is %d; use a model with a multiple of %d",
                    delta.value_dim, DELTA_VALUE_UNIT);
    config_choice(config, "output_gate_type", CHOICES("silu", "swish"));
    return delta;
}

static Op open_delta(Builder *builder, int layer, Delta shape) {
    Delta delta = shape;
    int hidden = builder->hidden, heads = delta.value_heads, values = heads * delta.value_dim;
    delta.qkv = open_linear(builder, layer_name(builder, layer, "linear_attn.in_proj_qkv"),
                            delta_channels(&delta), hidden, false)
                    .matrix;
    delta.gate =
        open_linear(builder, layer_name(builder, layer, "linear_attn.in_proj_z"), values, hidden, false)
            .matrix;
    delta.decay = open_gating(builder, layer_name(builder, layer, "linear_attn.in_proj_a"), heads);
    delta.beta = open_gating(builder, layer_name(builder, layer, "linear_attn.in_proj_b"), heads);
    delta.o = open_output(builder, layer_name(builder, layer, "linear_attn.out_proj"), values, false).matrix;
    delta.conv =
        checkpoint_filters(builder->checkpoint, layer_name(builder, layer, "linear_attn.conv1d.weight").text,
                           delta_channels(&delta), delta.taps);
    delta.decay_rate = open_decay_rates(builder, layer_name(builder, layer, "linear_attn.A_log"), heads);
    delta.decay_bias =
        checkpoint_vector(builder->checkpoint, layer_name(builder, layer, "linear_attn.dt_bias").text, heads,
                          DUMMY_DECAY_BIAS, 1);
    /* Alone among the family's norms, it stores its weights as they are. */
    const float *weight =
        checkpoint_vector(builder->checkpoint, layer_name(builder, layer, "linear_attn.norm.weight").text,
                          delta.value_dim, 1, 0);
    delta.o_norm = (Norm){NORM_RMS, weight, builder->norm_eps};
    return (Op){OP_DELTA, .delta = delta};
}

static Op open_attention(Builder *builder, int layer) {
    Config config = builder->config;
    if (!config_bool(config, "attn_output_gate", true))
        config_fail(
            config,
            "\"attn_output_gate\" is false, which is not supported; use a model with gated attention");
    bool bias = config_bool(config, "attention_bias", false);
    Gqa shape = read_gqa(builder, USUAL_HEAD_DIM, rope_partial_factor(config, 0.25), false);
    GqaParts parts = {.qkv_bias = bias, .o_bias = bias, .qk_norm = true, .gated = true};
    return (Op){OP_GQA, .gqa = open_gqa(builder, layer, shape, parts)};
}

static void add_experts(Builder *builder, int layer) {
    int count = read_expert_count(builder->config, "num_experts");
    Moe moe = open_moe(builder, layer, count, read_width(builder, "moe_intermediate_size"));
    moe.route = ROUTE_SOFTMAX;
    moe.normalize = true;
    Mlp *shared = ARENA_NEW(builder->arena, Mlp, 1);
    *shared = open_mlp(builder, layer_name(builder, layer, "mlp.shared_expert"),
                       read_width(builder, "shared_expert_intermediate_size"), false);
    moe.shared = shared;
    moe.shared_gate = open_gating(builder, layer_name(builder, layer, "mlp.shared_expert_gate"), 1);
    add_feed_forward(builder, layer, (Op){OP_MOE, .moe = moe});
}

static void add_mlp(Builder *builder, int layer, bool has_experts) {
    if (has_experts)
        add_experts(builder, layer);
    else
        add_dense_mlp(builder, layer, false);
}

static void build(Builder *builder, bool has_experts) {
    choose_stem(builder, builder->config);
    use_norm(builder, NORM_RMS, "rms_norm_eps", 1e-6);
    builder->norm_offset = 1;
    Delta shape = read_delta(builder->config);
    int period = config_int(builder->config, "full_attention_interval", 4, 1, INT_MAX);
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        bool recurs = layer_is(builder, "layer_types", layer, "linear_attention", "full_attention",
                               (layer + 1) % period);
        add_attention(builder, layer,
                      recurs ? open_delta(builder, layer, shape) : open_attention(builder, layer));
        add_mlp(builder, layer, has_experts);
    }
    add_head(builder, false, 1);
}

static void dense_build(Builder *builder) { build(builder, false); }
static void moe_build(Builder *builder) { build(builder, true); }

/* It is layer 0 of a model of its own, and attends. */
static void add_mtp(Builder *builder, int layer) {
    (void)layer;
    int hidden = builder->hidden;
    Head head = builder->ops[builder->op_count - 1].head;
    builder->stem = "mtp.";
    EhProj eh_proj = {open_linear(builder, model_name(builder, "fc"), hidden, 2 * hidden, false).matrix,
                      open_norm(builder, model_name(builder, "pre_fc_norm_embedding"), hidden)};
    add_op(builder, (Op){OP_EH_PROJ, open_norm(builder, model_name(builder, "pre_fc_norm_hidden"), hidden),
                         .eh_proj = eh_proj});
    add_attention(builder, 0, open_attention(builder, 0));
    add_mlp(builder, 0, builder->ops[2].kind == OP_MOE);
    add_op(builder,
           (Op){OP_HEAD, open_head_norm(builder, model_name(builder, "norm"), head.scale), .head = head});
}

static Name mtp_mark(const Builder *builder, int layer) {
    (void)builder, (void)layer;
    return (Name){"mtp.pre_fc_norm_hidden.weight"};
}

static const MtpReader MTP = {add_mtp, mtp_mark};

#define DENSE_KEYS                                                                                           \
    "rms_norm_eps partial_rotary_factor layer_types full_attention_interval linear_num_key_heads "           \
    "linear_num_value_heads linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim "               \
    "output_gate_type attn_output_gate "
#define MOE_KEYS                                                                                             \
    DENSE_KEYS "num_experts num_local_experts num_experts_per_tok moe_intermediate_size "                    \
               "shared_expert_intermediate_size"

/* A checkpoint that was saved without the vision tower has the type of its text model. */
const Family QWEN3_5_FAMILY = {"qwen3_5", DENSE_KEYS, dense_build, &MTP};
const Family QWEN3_5_TEXT_FAMILY = {"qwen3_5_text", DENSE_KEYS, dense_build, &MTP};
const Family QWEN3_5_MOE_FAMILY = {"qwen3_5_moe", MOE_KEYS, moe_build, &MTP};
const Family QWEN3_5_MOE_TEXT_FAMILY = {"qwen3_5_moe_text", MOE_KEYS, moe_build, &MTP};
