/* GLM-5.3-Flash. Three layers of four keep a recurrent state by the gated delta rule, and the fourth has
 * sparse latent attention. The residual is four streams. The vision tower is not read. */
#include <string.h>

#include "model/glm_blocks.h"

enum { USUAL_DENSE_LAYERS = 3, ATTENTION_PERIOD = 4, MAX_ROUNDS = 1000 };
static const double USUAL_SCALE = 2.5; /* of the routed experts */
static const float INDEX_NORM_EPS = 1e-6F, DUMMY_DECAY_BIAS = -3;

static void require_true(Config config, const char *key) {
    if (!config_bool(config, key, true))
        config_fail(config, "\"%s\" is false, which is not supported; use a model in which it is true", key);
}

/* As in transformers, the nested keys outrank the flat ones. */
static Delta read_delta(Config config) {
    Config nested = config_object(config, "linear_attn_config");
    int heads = config_int(config, "linear_num_heads", 64, 1, MAX_HEADS);
    int dim = config_int(config, "linear_head_dim", 128, 1, MAX_HEAD_DIM);
    int taps = config_int(config, "linear_conv_kernel_dim", 4, 1, MAX_TAPS);
    double bound = config_number(config, "linear_lower_bound", -5, -1e6, -1e-6);
    Delta delta = {.taps = config_int(nested, "short_conv_kernel_size", taps, 1, MAX_TAPS),
                   .channel_decays = true,
                   .decay_bound = (float)config_number(nested, "gate_lower_bound", bound, -1e6, -1e-6),
                   .sigmoid_gate = true};
    delta.key_heads = delta.value_heads = config_int(nested, "num_heads", heads, 1, MAX_HEADS);
    delta.key_dim = delta.value_dim = config_int(nested, "head_dim", dim, 1, MAX_HEAD_DIM);
    if (delta.value_dim % DELTA_VALUE_UNIT)
        config_fail(config, "the recurrent layers' \"head_dim\" is %d; use a model with a multiple of %d",
                    delta.value_dim, DELTA_VALUE_UNIT);
    require_true(nested, "safe_gate");
    if (!nested.object && json_is_null(json_object_get(config.object, "linear_lower_bound")))
        config_fail(config,
                    "\"linear_lower_bound\" is null, which is not supported; use a model with a bound");
    return delta;
}

/* `name` is within the layer's self_attn. */
static const Matrix *open_part(Builder *builder, int layer, const char *name, int rows, int cols) {
    return open_linear(builder, layer_name(builder, layer, "self_attn.%s", name), rows, cols, false).matrix;
}

/* Those of q, k and v, side by side. */
static const float *open_convolutions(Builder *builder, int layer, int width, int taps) {
    if (!config_ok(builder->config)) return NULL;
    float *all = ARENA_NEW(builder->arena, float, (size_t)taps * 3 * width);
    for (int part = 0; part < 3; part++) {
        Name name = layer_name(builder, layer, "self_attn.%c_conv1d.weight", "qkv"[part]);
        const float *filters = checkpoint_filters(builder->checkpoint, name.text, width, taps);
        for (int tap = 0; filters && tap < taps; tap++)
            memcpy(all + (tap * 3 + part) * width, filters + tap * width, width * sizeof *all);
    }
    return all;
}

static Op open_delta(Builder *builder, int layer, Delta shape) {
    Delta delta = shape;
    int hidden = builder->hidden, heads = delta.value_heads, dim = delta.key_dim, width = heads * dim;
    delta.q = open_part(builder, layer, "q_proj", width, hidden);
    delta.k = open_part(builder, layer, "k_proj", width, hidden);
    delta.v = open_part(builder, layer, "v_proj", width, hidden);
    delta.conv = open_convolutions(builder, layer, width, delta.taps);
    delta.decay_down = open_gating(builder, layer_name(builder, layer, "self_attn.f_a_proj"), dim);
    delta.decay = open_part(builder, layer, "f_b_proj", width, dim);
    delta.decay_rate = open_decay_rates(builder, layer_name(builder, layer, "self_attn.A_log"), heads);
    delta.decay_bias =
        checkpoint_vector(builder->checkpoint, layer_name(builder, layer, "self_attn.dt_bias").text, width,
                          DUMMY_DECAY_BIAS, 1);
    delta.beta = open_gating(builder, layer_name(builder, layer, "self_attn.b_proj"), heads);
    delta.gate_down = open_gating(builder, layer_name(builder, layer, "self_attn.g_a_proj"), dim);
    delta.gate = open_part(builder, layer, "g_b_proj", width, dim);
    delta.o_norm = open_norm(builder, layer_name(builder, layer, "self_attn.o_norm"), dim);
    delta.o = open_output(builder, layer_name(builder, layer, "self_attn.o_proj"), width, false).matrix;
    return (Op){OP_DELTA, .delta = delta};
}

static Indexer read_indexer(Config config) {
    Indexer indexer = {.heads = config_int(config, "index_n_heads", 32, 1, MAX_HEADS),
                       .dim = config_int(config, "index_head_dim", 128, 1, MAX_HEAD_DIM),
                       .block_tokens = config_int(config, "index_kpool", 16, 1, MAX_BLOCK_TOKENS)};
    int budget = config_int(config, "index_topk", 2048, 1, MAX_WIDTH), pool = indexer.block_tokens;
    if (MAX_BLOCK_TOKENS % pool || indexer.dim % pool || budget % pool)
        config_fail(config,
                    "\"index_kpool\" is %d, expected a divisor of %d, of \"index_head_dim\" and of "
                    "\"index_topk\"; correct it",
                    pool, MAX_BLOCK_TOKENS);
    require_true(config, "index_kpool_compress");
    require_true(config, "index_kpool_always_select_tail");
    indexer.top_blocks = budget / pool;
    indexer.score_scale = (float)(1 / sqrt(indexer.heads * indexer.dim));
    return indexer;
}

static const Indexer *open_indexer(Builder *builder, int layer) {
    Checkpoint *checkpoint = builder->checkpoint;
    Indexer *indexer = ARENA_NEW(builder->arena, Indexer, 1);
    *indexer = read_indexer(builder->config);
    int dim = indexer->dim;
    indexer->q =
        open_part(builder, layer, "indexer.wq_b", indexer->heads * dim, read_width(builder, "q_lora_rank"));
    indexer->k = open_gating(builder, layer_name(builder, layer, "self_attn.indexer.wk"), dim);
    indexer->head_weights =
        open_gating(builder, layer_name(builder, layer, "self_attn.indexer.weights_proj"), indexer->heads);
    Norm norm = open_norm(builder, layer_name(builder, layer, "self_attn.indexer.k_norm"), dim);
    indexer->k_norm = (Norm){NORM_LAYER, norm.weight, INDEX_NORM_EPS};
    indexer->k_bias = checkpoint_vector(
        checkpoint, layer_name(builder, layer, "self_attn.indexer.k_norm.bias").text, dim, 0, 0);

    Name gate = layer_name(builder, layer, "self_attn.indexer.index_kpool_compress_gate");
    Name bias = layer_name(builder, layer, "self_attn.indexer.index_kpool_compress_ape");
    indexer->gate = checkpoint_parameter(checkpoint, gate.text, dim, builder->hidden);
    const Matrix *stored_bias = checkpoint_parameter(checkpoint, bias.text, indexer->block_tokens, dim);
    float *gate_bias = ARENA_NEW(builder->arena, float, indexer->block_tokens *dim);
    if (stored_bias) matrix_dequantize(stored_bias, 0, stored_bias->rows, gate_bias);
    indexer->gate_bias = gate_bias;
    return indexer;
}

static Op open_attention(Builder *builder, int layer) {
    config_int(builder->config, "qk_rope_head_dim", 0, 0, 0); /* refuses any but 0 */
    Mla shape = glm_read_mla(builder, 0);
    shape.q_norm.eps = builder->norm_eps;
    Mla mla = glm_open_mla(builder, layer, shape);
    mla.indexer = open_indexer(builder, layer);
    return (Op){OP_MLA, .mla = mla};
}

/* For the latest operation. `half` is "attn" or "ffn". */
static void add_mixer(Builder *builder, int layer, const char *half) {
    Config config = builder->config;
    Checkpoint *checkpoint = builder->checkpoint;
    int streams = config_int(config, "hc_mult", 4, 1, MAX_STREAMS), rows = streams * (2 + streams);
    StreamMixer *mixer = ARENA_NEW(builder->arena, StreamMixer, 1);
    mixer->matrix = checkpoint_parameter(checkpoint, layer_name(builder, layer, "hc_%s_fn", half).text, rows,
                                         streams * builder->hidden);
    mixer->scales =
        checkpoint_vector(checkpoint, layer_name(builder, layer, "hc_%s_scale", half).text, 3, 1, 0);
    mixer->bias =
        checkpoint_vector(checkpoint, layer_name(builder, layer, "hc_%s_base", half).text, rows, 0, 1);
    mixer->streams = streams;
    mixer->rounds = config_int(config, "hc_sinkhorn_iters", 20, 1, MAX_ROUNDS);
    mixer->eps = (float)config_number(config, "hc_eps", 1e-6, 0, 1);
    mixer->norm_eps = builder->norm_eps;
    builder->ops[builder->op_count - 1].mixer = mixer;
}

/* A layer that attends goes by three names. */
static bool attends(Builder *builder, int layer) {
    const json_t *type = json_array_get(config_array(builder->config, "layer_types"), layer);
    if (json_is_word(type, "full_attention") || json_is_word(type, "indexed_attention")) return true;
    return layer_is(builder, "layer_types", layer, "deepseek_sparse_attention", "linear_attention",
                    (layer + 1) % ATTENTION_PERIOD == 0);
}

static void build(Builder *builder) {
    Config config = builder->config;
    choose_stem(builder, builder->config);
    use_norm(builder, NORM_RMS, "rms_norm_eps", 1e-5);
    require_true(config, "mhc");
    builder->mlp_limit = (float)config_number(config, "swiglu_limit", 10, 1e-6, 1e30);
    Delta shape = read_delta(config);
    add_embedding(builder);
    for (int layer = 0; layer < builder->layers; layer++) {
        if (attends(builder, layer) && !layer_is(builder, "indexer_types", layer, "full", "shared", true))
            config_fail(config,
                        "\"indexer_types\" has \"shared\" for layer %d, which is not supported; use a model "
                        "in which each layer has its own indexer",
                        layer);
        add_attention(builder, layer,
                      attends(builder, layer) ? open_attention(builder, layer)
                                              : open_delta(builder, layer, shape));
        add_mixer(builder, layer, "attn");
        glm_add_mlp_or_experts(builder, layer, USUAL_DENSE_LAYERS, USUAL_SCALE);
        add_mixer(builder, layer, "ffn");
    }
    add_head(builder, false, 1);
}

/* It has one stream. Each draft chooses its own blocks, whatever index_share_for_mtp_iteration allows. */
static void add_mtp(Builder *builder, int layer) {
    glm_add_mtp(builder, layer, open_attention(builder, layer), USUAL_SCALE);
}

static const MtpReader MTP = {add_mtp, glm_mtp_mark};

static const char KEYS[] = GLM_KEYS GLM_MLA_KEYS
    "layer_types swiglu_limit linear_attn_config linear_num_heads linear_head_dim linear_conv_kernel_dim "
    "linear_lower_bound index_n_heads index_head_dim index_topk index_kpool index_kpool_compress "
    "index_kpool_always_select_tail indexer_types mhc hc_mult hc_sinkhorn_iters hc_eps";

const Family GLM5_NEXT_FAMILY = {"glm5_next", KEYS, build, &MTP};
const Family GLM5_NEXT_TEXT_FAMILY = {"glm5_next_text", KEYS, build, &MTP};
