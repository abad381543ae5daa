#include "model/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "checkpoint/slices.h"
#include "model/rope.h"

/* Dummy weights. Embeddings have unit size and all branches together add about as much, so the token stays
 * visible in the last layer and routing keeps following it. */
static const float DUMMY_BIAS = 0.02F, DUMMY_NORM_SPREAD = 0.1F, DUMMY_LOGITS = 2;

static const float LEAST_CACHE_SCALE = 1e-12F; /* below it, a scale was never calibrated */

Name model_name(const Builder *builder, const char *last) {
    Name name;
    snprintf(name.text, sizeof name.text, "%s%s", builder->stem, last);
    return name;
}

Name layer_name(const Builder *builder, int layer, const char *format, ...) {
    Name name;
    int used = snprintf(name.text, sizeof name.text, "%slayers.%d.", builder->stem, layer);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text + used, sizeof name.text - (size_t)used, format, arguments);
    va_end(arguments);
    return name;
}

static Name child(Name parent, const char *last) {
    size_t used = strlen(parent.text);
    snprintf(parent.text + used, sizeof parent.text - used, ".%s", last);
    return parent;
}

/* For dummy weights the config decides, since its rules of quantization name modules. */
void choose_stem(Builder *builder, Config config) {
    bool beside_vision = checkpoint_has_module(builder->checkpoint, "model.language_model.embed_tokens") ||
                         (config_find(config, "text_config") &&
                          !checkpoint_has_module(builder->checkpoint, "model.embed_tokens"));
    builder->stem = beside_vision ? "model.language_model." : "model.";
}

int read_width(Builder *builder, const char *key) {
    return config_int(builder->config, key, REQUIRED, 1, MAX_WIDTH);
}

void use_norm(Builder *builder, NormKind kind, const char *eps_key, double usual_eps) {
    builder->norm_kind = kind;
    builder->norm_eps = (float)config_number(builder->config, eps_key, usual_eps, 0, 1);
}

bool layer_is(Builder *builder, const char *key, int layer, const char *yes, const char *no, bool usual) {
    const json_t *list = config_array(builder->config, key);
    if (!list) return usual;
    const char *type = json_string_value(json_array_get(list, (size_t)layer));
    if (type && strcmp(type, yes) == 0) return true;
    if (!type || strcmp(type, no) != 0)
        config_fail(builder->config,
                    "\"%s\" has %.100s for layer %d of %d, expected \"%s\" or \"%s\"; correct the list", key,
                    type ? type : "no name", layer, builder->layers, yes, no);
    return false;
}

static Linear open_spec(Builder *builder, Name module, MatrixSpec spec, bool bias) {
    Linear linear = {checkpoint_matrix(builder->checkpoint, module.text, spec), NULL};
    if (bias)
        linear.bias =
            checkpoint_vector(builder->checkpoint, child(module, "bias").text, spec.rows, 0, DUMMY_BIAS);
    return linear;
}

Linear open_linear(Builder *builder, Name module, int rows, int cols, bool bias) {
    return open_spec(builder, module, (MatrixSpec){rows, cols, ROLE_LINEAR, 0}, bias);
}

Linear open_output(Builder *builder, Name module, int cols, bool bias) {
    float deviation = 1 / sqrtf((float)cols * (float)builder->layers);
    return open_spec(builder, module, (MatrixSpec){builder->hidden, cols, ROLE_LINEAR, deviation}, bias);
}

/* Most quantizers leave such a matrix alone, as they do a router. One that they packed follows their
 * settings. */
const Matrix *open_gating(Builder *builder, Name module, int rows) {
    const Tensor *weight = checkpoint_find(builder->checkpoint, child(module, "weight").text);
    bool packed =
        checkpoint_has_module(builder->checkpoint, module.text) && !(weight && tensor_is_float(weight));
    return open_spec(builder, module,
                     (MatrixSpec){rows, builder->hidden, packed ? ROLE_LINEAR : ROLE_ROUTER, 0}, false)
        .matrix;
}

/* `mean` and `deviation` are those of dummy weights. */
static Norm read_norm(Builder *builder, Name module, int size, float mean, float deviation) {
    float *weight = checkpoint_vector(builder->checkpoint, child(module, "weight").text, size,
                                      mean - builder->norm_offset, deviation);
    for (int i = 0; weight && i < size; i++) weight[i] += builder->norm_offset;
    return (Norm){builder->norm_kind, weight, builder->norm_eps};
}

Norm open_norm(Builder *builder, Name module, int size) {
    return read_norm(builder, module, size, 1, DUMMY_NORM_SPREAD);
}

Mlp open_mlp(Builder *builder, Name module, int width, bool bias) {
    Mlp mlp = {.limit = builder->mlp_limit};
    mlp.gate = open_linear(builder, child(module, "gate_proj"), width, builder->hidden, bias);
    mlp.up = open_linear(builder, child(module, "up_proj"), width, builder->hidden, bias);
    mlp.down = open_output(builder, child(module, "down_proj"), width, bias);
    return mlp;
}

const float *open_decay_rates(Builder *builder, Name tensor, int heads) {
    float *rates = checkpoint_vector(builder->checkpoint, tensor.text, heads, 0, 1);
    for (int head = 0; rates && head < heads; head++) rates[head] = expf(rates[head]);
    return rates;
}

/* transformers can save a layer's experts as two stacked tensors, each expert's gate rows before its up rows.
 */
static Mlp open_stacked_expert(Builder *builder, int layer, int expert, int count, int width) {
    Name both = layer_name(builder, layer, "mlp.experts.gate_up_proj"),
         down = layer_name(builder, layer, "mlp.experts.down_proj");
    MatrixSpec in = {width, builder->hidden, ROLE_LINEAR, 0}, out = {builder->hidden, width, ROLE_LINEAR, 0};
    Mlp mlp = {.limit = builder->mlp_limit};
    mlp.gate.matrix = checkpoint_slice(builder->checkpoint, both.text, count, 2, 2 * expert, in);
    mlp.up.matrix = checkpoint_slice(builder->checkpoint, both.text, count, 2, 2 * expert + 1, in);
    mlp.down.matrix = checkpoint_slice(builder->checkpoint, down.text, count, 1, expert, out);
    return mlp;
}

static bool has_stacked_experts(Builder *builder, int layer) {
    const Tensor *stack =
        checkpoint_find(builder->checkpoint, layer_name(builder, layer, "mlp.experts.gate_up_proj").text);
    return stack && (stack->source != SOURCE_SPARE ||
                     !checkpoint_has_module(builder->checkpoint,
                                            layer_name(builder, layer, "mlp.experts.0.gate_proj").text));
}

int read_expert_count(Config config, const char *key) {
    return config_int(config, config_spelling(config, key, "num_local_experts"), REQUIRED, 1, MAX_EXPERTS);
}

Moe open_moe(Builder *builder, int layer, int count, int width) {
    int top_k = config_int(builder->config, "num_experts_per_tok", REQUIRED, 1, MIN(count, MAX_TOP_K));
    const Matrix *router = checkpoint_matrix(builder->checkpoint, layer_name(builder, layer, "mlp.gate").text,
                                             (MatrixSpec){count, builder->hidden, ROLE_ROUTER, 0});
    bool stacked = has_stacked_experts(builder, layer);
    Mlp *experts = ARENA_NEW(builder->arena, Mlp, count);
    for (int e = 0; e < count && config_ok(builder->config); e++)
        experts[e] = stacked
                         ? open_stacked_expert(builder, layer, e, count, width)
                         : open_mlp(builder, layer_name(builder, layer, "mlp.experts.%d", e), width, false);
    return (Moe){.router = router, .scale = 1, .expert_count = count, .top_k = top_k, .experts = experts};
}

Gqa read_gqa(Builder *builder, int usual_head_dim, double rotary_share, bool interleaved) {
    Config config = builder->config;
    Gqa gqa = {.heads = config_int(config, "num_attention_heads", REQUIRED, 1, MAX_HEADS)};
    gqa.kv_heads = config_int(config, "num_key_value_heads", gqa.heads, 1, gqa.heads);
    if (gqa.heads % gqa.kv_heads != 0)
        config_fail(config, "\"num_key_value_heads\" is %d, expected a divisor of the %d heads; correct it",
                    gqa.kv_heads, gqa.heads);
    int head_dim = usual_head_dim ? usual_head_dim : builder->hidden / gqa.heads;
    bool usable = head_dim >= 2 && head_dim <= MAX_HEAD_DIM;
    gqa.head_dim = config_int(config, "head_dim", usable ? head_dim : REQUIRED, 2, MAX_HEAD_DIM);
    gqa.score_scale = (float)(1 / sqrt(gqa.head_dim));
    gqa.rope = rope_read(builder, (int)(gqa.head_dim * rotary_share), interleaved);
    return gqa;
}

/* The names are those of llm-compressor, Model Optimizer, vLLM's own modules, and two older tools. */
static const Tensor *find_cache_scale(Builder *builder, int layer, char part) {
    const Name names[] = {layer_name(builder, layer, "self_attn.%c_scale", part),
                          layer_name(builder, layer, "self_attn.%c_proj.%c_scale", part, part),
                          layer_name(builder, layer, "self_attn.attn.%c_scale", part),
                          layer_name(builder, layer, "self_attn.%c_proj.output_scale", part),
                          layer_name(builder, layer, "self_attn.kv_scale")};
    const Tensor *tensor = NULL;
    for (size_t i = 0; i < COUNT_OF(names) && !tensor; i++)
        tensor = checkpoint_find(builder->checkpoint, names[i].text);
    return tensor;
}

/* Of one scale for each head, the largest cuts nothing off, and costs a floating-point cache little. An
 * unusable scale is no fault of a model that is served with a 16-bit cache. */
float open_cache_scale(Builder *builder, int layer, char part, float usual) {
    const Tensor *tensor = find_cache_scale(builder, layer, part);
    if (!tensor) return usual;
    float scale = 0;
    for (size_t i = 0; tensor_is_float(tensor) && i < tensor->count; i++)
        scale = fmaxf(scale, load_float(tensor->data, tensor->dtype, i));
    if (scale >= LEAST_CACHE_SCALE && scale <= 1 / LEAST_CACHE_SCALE) return scale;
    if (!builder->warned_of_scale)
        log_warning("%s in %s is no usable scale, so an FP8 cache does without it and any like it",
                    tensor->name, tensor->file);
    builder->warned_of_scale = true;
    return usual;
}

/* Of each head's two runs of rows, the first or the second. */
static Linear half_of_heads(Builder *builder, Linear both, const Gqa *gqa, int half) {
    int rows = gqa->heads * gqa->head_dim;
    int32_t *list = ARENA_NEW(builder->arena, int32_t, rows);
    float *bias = both.bias ? ARENA_NEW(builder->arena, float, rows) : NULL;
    for (int i = 0; i < rows; i++) {
        list[i] = i + (i / gqa->head_dim + half) * gqa->head_dim;
        if (bias) bias[i] = both.bias[list[i]];
    }
    return (Linear){arena_keep(builder->arena, slice_rows(both.matrix, (Picks){.count = rows, .list = list})),
                    bias};
}

Gqa open_gqa(Builder *builder, int layer, Gqa shape, GqaParts parts) {
    Gqa gqa = shape;
    Name attention = layer_name(builder, layer, "self_attn");
    int hidden = builder->hidden, q_rows = gqa.heads * gqa.head_dim, kv_rows = gqa.kv_heads * gqa.head_dim;
    gqa.q =
        open_linear(builder, child(attention, "q_proj"), q_rows * (1 + parts.gated), hidden, parts.qkv_bias);
    if (parts.gated && gqa.q.matrix) {
        gqa.gate = half_of_heads(builder, gqa.q, &gqa, 1);
        gqa.q = half_of_heads(builder, gqa.q, &gqa, 0);
    }
    gqa.k = open_linear(builder, child(attention, "k_proj"), kv_rows, hidden, parts.qkv_bias);
    gqa.v = open_linear(builder, child(attention, "v_proj"), kv_rows, hidden, parts.qkv_bias);
    gqa.o = open_output(builder, child(attention, "o_proj"), q_rows, parts.o_bias);
    gqa.k_scale = open_cache_scale(builder, layer, 'k', 1);
    gqa.v_scale = open_cache_scale(builder, layer, 'v', 1);
    if (parts.qk_norm) {
        gqa.q_norm = open_norm(builder, child(attention, "q_norm"), gqa.head_dim);
        gqa.k_norm = open_norm(builder, child(attention, "k_norm"), gqa.head_dim);
    }
    return gqa;
}

void add_op(Builder *builder, Op op) {
    CHECK(builder->op_count < 2 * builder->layers + 2 + DRAFT_OPS);
    builder->ops[builder->op_count++] = op;
}

void add_embedding(Builder *builder) {
    MatrixSpec spec = {builder->vocab, builder->hidden, ROLE_EMBEDDING, 1};
    Name name = model_name(builder, "embed_tokens");
    add_op(builder, (Op){OP_EMBED, .embed = checkpoint_matrix(builder->checkpoint, name.text, spec)});
}

void add_attention(Builder *builder, int layer, Op op) {
    op.norm = open_norm(builder, layer_name(builder, layer, "input_layernorm"), builder->hidden);
    add_op(builder, op);
}

void add_feed_forward(Builder *builder, int layer, Op op) {
    op.norm = open_norm(builder, layer_name(builder, layer, "post_attention_layernorm"), builder->hidden);
    add_op(builder, op);
}

void add_dense_mlp(Builder *builder, int layer, bool bias) {
    Mlp mlp =
        open_mlp(builder, layer_name(builder, layer, "mlp"), read_width(builder, "intermediate_size"), bias);
    add_feed_forward(builder, layer, (Op){OP_MLP, .mlp = mlp});
}

Norm open_head_norm(Builder *builder, Name module, float logit_scale) {
    /* A dummy norm has random signs, or a tied head would only ever repeat its input token. */
    float deviation = DUMMY_LOGITS / (logit_scale * sqrtf((float)builder->hidden));
    return read_norm(builder, module, builder->hidden, 0, deviation);
}

void add_head(Builder *builder, bool usually_tied, float logit_scale) {
    Norm norm = open_head_norm(builder, model_name(builder, "norm"), logit_scale);
    MatrixSpec spec = {builder->vocab, builder->hidden, ROLE_HEAD, 1};
    bool tied = config_bool(builder->config, "tie_word_embeddings", usually_tied);
    if (tied && checkpoint_has_module(builder->checkpoint, "lm_head")) {
        tied = checkpoint_repeats(builder->checkpoint, "lm_head", spec,
                                  model_name(builder, "embed_tokens").text, ROLE_EMBEDDING);
        if (!tied && config_ok(builder->config))
            log_warning(
                "The config ties the head to the embedding, but the checkpoint's lm_head differs, so that is "
                "used; set \"tie_word_embeddings\" to false");
    }
    const Matrix *matrix =
        tied ? builder->ops[0].embed : checkpoint_matrix(builder->checkpoint, "lm_head", spec);
    add_op(builder, (Op){OP_HEAD, norm, .head = {matrix, logit_scale}});
}
