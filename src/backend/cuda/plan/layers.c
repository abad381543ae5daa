#include "backend/cuda/plan/layers.h"

#include "backend/cuda/kernels/attention/contiguous.h"
#include "backend/cuda/kernels/rows/norm.h"
#include "backend/cuda/plan/missing_kernels.h"

typedef struct {
    GpuModel *model;
    const Gpu *gpu;
    const Limits *limits;
    Uploads *uploads;
    const float *rope_sources[MAX_ROPES];
    Error *error;
} Lowering;

static GpuMatrix lower_matrix(Lowering *lowering, const Matrix *matrix) {
    return place_linear(lowering->uploads, (Linear){.matrix = matrix});
}

static Norm lower_norm(Lowering *lowering, Norm norm, int width) {
    if (norm.kind != NORM_NONE)
        norm.weight = place_vector(lowering->uploads, norm.weight, width * sizeof(float));
    return norm;
}

static bool lower_rope(Lowering *lowering, Rope rope, int *index) {
    GpuModel *model = lowering->model;
    *index = 0;
    if (!rope.dims) return true;
    for (; *index < model->rope_count; ++*index)
        if (lowering->rope_sources[*index] == rope.frequencies && model->ropes[*index].scale == rope.scale)
            return true;
    if (*index == MAX_ROPES)
        return error_set(lowering->error, "it has more than %d rotary tables", MAX_ROPES);
    lowering->rope_sources[model->rope_count++] = rope.frequencies;
    rope.frequencies = place_vector(lowering->uploads, rope.frequencies, rope.dims / 2 * sizeof(float));
    model->ropes[*index] = rope;
    return true;
}

/* `head_dim` is what contiguous attention would see, or 0 if it cannot serve. */
static bool set_attention(Lowering *lowering, AttentionShape shape, int head_dim) {
    AttentionKind *attention = &lowering->model->attention;
    AttentionShape known = attention->shape;
    if (known.heads && (known.latent != shape.latent || known.heads != shape.heads ||
                        known.kv_heads != shape.kv_heads || known.key_dim != shape.key_dim))
        return error_set(lowering->error, "its attention layers differ in shape");
    if (shape.key_dim % 8 || shape.value_dim % 8 || shape.key_dim > MAX_LATENT_KEY_DIM ||
        shape.value_dim > MAX_LATENT_DIM)
        return error_set(lowering->error,
                         "its keys have %d values and its values %d, where multiples of 8 up to %d and "
                         "%d are needed",
                         shape.key_dim, shape.value_dim, MAX_LATENT_KEY_DIM, MAX_LATENT_DIM);
    *attention = choose_attention(lowering->gpu, shape, head_dim, lowering->limits);
    return true;
}

static bool lower_gqa(Lowering *lowering, const Gqa *gqa, GpuGqa *layer) {
    if (gqa->gate.matrix) return error_set(lowering->error, "its gated attention has no GPU kernel yet");
    AttentionShape shape = {
        .heads = gqa->heads, .kv_heads = gqa->kv_heads, .key_dim = gqa->head_dim, .value_dim = gqa->head_dim};
    if (!set_attention(lowering, shape, gqa->head_dim)) return false;
    layer->qkv = place_projection(lowering->uploads, (Linear[]){gqa->q, gqa->k, gqa->v}, 3);
    layer->o = place_linear(lowering->uploads, gqa->o);
    layer->q_norm = lower_norm(lowering, gqa->q_norm, gqa->head_dim);
    layer->k_norm = lower_norm(lowering, gqa->k_norm, gqa->head_dim);
    return lower_rope(lowering, gqa->rope, &layer->rope);
}

static bool lower_mla(Lowering *lowering, const Mla *mla, GpuMla *layer) {
    AttentionShape shape = {.latent = true,
                            .heads = mla->heads,
                            .kv_heads = 1,
                            .key_dim = mla->latent_dim + mla->rope.dims,
                            .value_dim = mla->latent_dim};
    bool expands = mla->rope.dims == ROPE_KEY_DIM && mla->nope_dim + mla->rope.dims == mla->value_dim;
    if (!set_attention(lowering, shape, expands ? mla->value_dim : 0)) return false;
    if (mla->nope_dim % 8 || mla->value_dim % 8)
        return error_set(lowering->error,
                         "its heads have %d unrotated and %d output values, where multiples of 8 are needed",
                         mla->nope_dim, mla->value_dim);
    if (mla->rope.dims > MAX_LATENT_ROTARY_DIM)
        return error_set(lowering->error, "its heads have %d rotary values, and the limit is %d",
                         mla->rope.dims, MAX_LATENT_ROTARY_DIM);

    Uploads *uploads = lowering->uploads;
    int step = mla->nope_dim + mla->value_dim;
    HeadSlices keys = {.heads = mla->heads, .step = step, .rows = mla->nope_dim, .transposed = true};
    HeadSlices values = {.heads = mla->heads, .first = mla->nope_dim, .step = step, .rows = mla->value_dim};
    layer->down = place_projection(uploads, (Linear[]){mla->q_a, mla->kv_a}, 2);
    layer->q_b = place_linear(uploads, mla->q_b);
    layer->keys = place_heads(uploads, mla->kv_b, keys);
    layer->values = place_heads(uploads, mla->kv_b, values);
    if (lowering->model->attention.has_long_chunks) layer->kv_b = lower_matrix(lowering, mla->kv_b);
    layer->o = place_linear(uploads, mla->o);
    layer->q_norm = lower_norm(lowering, mla->q_norm, layer->q_b.k);
    layer->kv_norm = lower_norm(lowering, mla->kv_norm, mla->latent_dim);
    return lower_rope(lowering, mla->rope, &layer->rope);
}

static bool lower_moe(Lowering *lowering, const Moe *moe, GpuMoe *layer) {
    if (moe->shared_gate) return error_set(lowering->error, "its gated shared expert has no GPU kernel yet");
    layer->router = lower_matrix(lowering, moe->router);
    layer->choice_bias = place_vector(lowering->uploads, moe->choice_bias, moe->expert_count * sizeof(float));
    layer->experts = place_mlp(lowering->uploads, moe->experts, moe_local_experts(moe));
    if (moe->shared) layer->shared = place_mlp(lowering->uploads, moe->shared, 0);
    lowering->model->has_experts = true;
    return true;
}

static bool lower_eh_proj(Lowering *lowering, const Op *op, GpuEhProj *layer) {
    const Program *program = lowering->model->program;
    layer->matrix = lower_matrix(lowering, op->eh_proj.matrix);
    layer->embed_norm = lower_norm(lowering, op->eh_proj.embed_norm, program->hidden);
    return (op->norm.kind == NORM_RMS && op->eh_proj.embed_norm.kind == NORM_RMS &&
            program->ops[program->op_count - 1].norm.kind == NORM_RMS &&
            program->draft_ops[program->draft_op_count - 1].norm.kind == NORM_RMS) ||
           error_set(lowering->error, "its MTP layer has norms other than RMS");
}

/* A tied head and a draft head share the weights of an earlier layer. */
static GpuMatrix lower_head(Lowering *lowering, const GpuLayer *head) {
    const Matrix *matrix = head->op->head.matrix;
    for (const GpuLayer *layer = lowering->model->layers; layer < head; layer++)
        if ((layer->op->kind == OP_EMBED && layer->op->embed == matrix) ||
            (layer->op->kind == OP_HEAD && layer->op->head.matrix == matrix))
            return layer->table;
    return lower_matrix(lowering, matrix);
}

static bool lower_op(Lowering *lowering, const Op *op, GpuLayer *layer) {
    int hidden = lowering->model->program->hidden;
    layer->op = op;
    if (op->kind != OP_EMBED) layer->norm = lower_norm(lowering, op->norm, hidden);
    switch (op->kind) {
    case OP_EMBED:
        layer->table = lower_matrix(lowering, op->embed);
        layer->order = place_vector(lowering->uploads, op->embed->order, hidden * sizeof(int32_t));
        break;
    case OP_GQA: return lower_gqa(lowering, &op->gqa, &layer->gqa);
    case OP_MLA: return lower_mla(lowering, &op->mla, &layer->mla);
    case OP_DELTA:
        return error_set(lowering->error,
                         "its recurrent layers (the gated delta rule) have no GPU kernels yet");
    case OP_MLP: layer->mlp = place_mlp(lowering->uploads, &op->mlp, 0); break;
    case OP_MOE: return lower_moe(lowering, &op->moe, &layer->moe);
    case OP_HEAD: layer->table = lower_head(lowering, layer); break;
    case OP_EH_PROJ: return lower_eh_proj(lowering, op, &layer->eh_proj);
    }
    return true;
}

static bool any_order(const Projection *projection) {
    bool any = false;
    for (int i = 0; i < projection->count; i++) any |= projection->parts[i].orders != NULL;
    return any;
}

static bool permutes_input(const GpuLayer *layer) {
    switch (layer->op->kind) {
    case OP_GQA: return any_order(&layer->gqa.qkv);
    case OP_MLA: return any_order(&layer->mla.down);
    case OP_MLP: return layer->mlp.gate.orders || layer->mlp.up.orders;
    case OP_MOE: return layer->moe.router.orders;
    default: return false;
    }
}

bool gpu_model_lower(GpuModel *model, const Program *program, const Gpu *gpu, const Limits *limits,
                     Uploads *uploads, Error *error) {
    int count = program->op_count + program->draft_op_count;
    *model = (GpuModel){.program = program, .layers = xcalloc(count, sizeof(GpuLayer))};
    Lowering lowering = {.model = model, .gpu = gpu, .limits = limits, .uploads = uploads, .error = error};
    bool ok = program->hidden <= MAX_HIDDEN ||
              error_set(error, "its hidden size is %d, and the limit is %d", program->hidden, MAX_HIDDEN);
    ok = ok && gpu_has_kernels(program, error);
    for (int i = 0; ok && i < count; i++) {
        const Op *op = i < program->op_count ? &program->ops[i] : &program->draft_ops[i - program->op_count];
        GpuLayer *layer = &model->layers[i];
        ok = lower_op(&lowering, op, layer);
        layer->permutes_input = permutes_input(layer);
        if (i > 0) layer[-1].next_shares_input = op->norm.kind == NORM_NONE;
    }
    return ok || error_wrap(error, "this model runs only with --device cpu");
}
