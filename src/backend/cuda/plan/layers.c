#include "backend/cuda/plan/layers.h"

#include <string.h>

#include "backend/cuda/kernels/attention/contiguous.h"
#include "backend/cuda/kernels/rows/norm.h"
#include "backend/cuda/kernels/sparse/sparse.h"
#include "backend/cuda/kernels/streams/streams.h"

typedef struct {
    GpuModel *model;
    const Gpu *gpu;
    const Limits *limits;
    Uploads *uploads;
    float rope_frequencies[MAX_ROPES][MAX_HEAD_DIM / 2]; /* of the model's ropes */
    DeltaWeights *delta_weights;                         /* with room for every operation */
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
    size_t bytes = rope.dims / 2 * sizeof(float);
    for (; *index < model->rope_count; ++*index) {
        const Rope *known = &model->ropes[*index];
        if (known->dims == rope.dims && known->scale == rope.scale &&
            memcmp(lowering->rope_frequencies[*index], rope.frequencies, bytes) == 0)
            return true;
    }
    if (*index == MAX_ROPES)
        return error_set(lowering->error, "it has more than %d rotary tables", MAX_ROPES);
    memcpy(lowering->rope_frequencies[model->rope_count++], rope.frequencies, bytes);
    rope.frequencies = place_vector(lowering->uploads, rope.frequencies, bytes);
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
    AttentionShape shape = {
        .heads = gqa->heads, .kv_heads = gqa->kv_heads, .key_dim = gqa->head_dim, .value_dim = gqa->head_dim};
    if (!set_attention(lowering, shape, gqa->head_dim)) return false;
    layer->qkv = place_projection(lowering->uploads, (Linear[]){gqa->q, gqa->k, gqa->v, gqa->gate},
                                  gqa->gate.matrix ? 4 : 3);
    layer->o = place_linear(lowering->uploads, gqa->o);
    layer->q_norm = lower_norm(lowering, gqa->q_norm, gqa->head_dim);
    layer->k_norm = lower_norm(lowering, gqa->k_norm, gqa->head_dim);
    return lower_rope(lowering, gqa->rope, &layer->rope);
}

static bool lower_indexer(Lowering *lowering, const Mla *mla, GpuIndexer *layer) {
    const Indexer *indexer = mla->indexer;
    if (indexer->dim % 16 || indexer->dim > INDEX_MAX_DIM || indexer->heads > INDEX_MAX_HEADS)
        return error_set(lowering->error,
                         "its indexer has %d heads of %d values, where up to %d heads of a multiple of 16 up "
                         "to %d are needed",
                         indexer->heads, indexer->dim, INDEX_MAX_HEADS, INDEX_MAX_DIM);
    CHECK(!mla->rope.dims);
    size_t key_bytes = indexer->dim * sizeof(float);
    layer->q = lower_matrix(lowering, indexer->q);
    layer->k_norm = lower_norm(lowering, indexer->k_norm, indexer->dim);
    layer->k_bias = place_vector(lowering->uploads, indexer->k_bias, key_bytes);
    layer->gate_bias = place_vector(lowering->uploads, indexer->gate_bias, indexer->block_tokens * key_bytes);
    return true;
}

static Projection place_latent_inputs(Uploads *uploads, const Mla *mla) {
    Indexer indexer = mla->indexer ? *mla->indexer : (Indexer){0};
    Linear linears[] = {mla->q_a,
                        mla->kv_a,
                        {.matrix = indexer.k},
                        {.matrix = indexer.gate},
                        {.matrix = indexer.head_weights}};
    return place_projection(uploads, linears, mla->indexer ? COUNT_OF(linears) : 2);
}

static bool lower_mla(Lowering *lowering, const Mla *mla, GpuMla *layer) {
    AttentionShape shape = {.latent = true,
                            .heads = mla->heads,
                            .kv_heads = 1,
                            .key_dim = mla->latent_dim + mla->rope.dims,
                            .value_dim = mla->latent_dim,
                            .share = lowering->model->program->cache_share};
    bool expands = mla->rope.dims == ROPE_KEY_DIM && mla->nope_dim + mla->rope.dims == mla->value_dim;
    if (!set_attention(lowering, shape, expands ? mla->value_dim : 0)) return false;
    if (mla->nope_dim % 8 || mla->value_dim % 8)
        return error_set(lowering->error,
                         "its heads have %d unrotated and %d output values, where multiples of 8 are needed",
                         mla->nope_dim, mla->value_dim);
    if (mla->rope.dims > MAX_LATENT_ROTARY_DIM)
        return error_set(lowering->error, "its heads have %d rotary values, and the limit is %d",
                         mla->rope.dims, MAX_LATENT_ROTARY_DIM);
    if (!mla->rope.dims && !mla->indexer)
        return error_set(lowering->error, "its latent attention is dense, and has no rotary key");
    if (mla->indexer && !lower_indexer(lowering, mla, &layer->indexer)) return false;

    Uploads *uploads = lowering->uploads;
    int step = mla->nope_dim + mla->value_dim;
    HeadSlices keys = {.heads = mla->heads, .step = step, .rows = mla->nope_dim, .transposed = true};
    HeadSlices values = {.heads = mla->heads, .first = mla->nope_dim, .step = step, .rows = mla->value_dim};
    layer->down = place_latent_inputs(uploads, mla);
    layer->q_b = place_linear(uploads, mla->q_b);
    layer->keys = place_heads(uploads, mla->kv_b, keys);
    layer->values = place_heads(uploads, mla->kv_b, values);
    if (lowering->model->attention.has_long_chunks) layer->kv_b = lower_matrix(lowering, mla->kv_b);
    layer->kv_b.fp8_group = 0;
    layer->o = place_linear(uploads, mla->o);
    layer->q_norm = lower_norm(lowering, mla->q_norm, layer->q_b.k);
    layer->kv_norm = lower_norm(lowering, mla->kv_norm, mla->latent_dim);
    return lower_rope(lowering, mla->rope, &layer->rope);
}

/* Earlier taps that the model lacks are zeros. */
static const float *place_convolution(Lowering *lowering, const Delta *delta) {
    size_t channels = delta_channels(delta);
    float *taps = xcalloc(DELTA_TAPS * channels, sizeof *taps);
    memcpy(taps + (DELTA_TAPS - delta->taps) * channels, delta->conv, delta->taps * channels * sizeof *taps);
    const float *placed = place_vector(lowering->uploads, taps, DELTA_TAPS * channels * sizeof *taps);
    free(taps);
    return placed;
}

/* The kernels take the rule with none of its variants, or with all. */
static bool check_delta_variant(const Delta *delta, Error *error) {
    bool all = delta->channel_decays;
    CHECK(all == !delta->qkv && all == !!delta->decay_down && all == !!delta->gate_down &&
          all == (delta->decay_bound < 0) && (!all || delta->key_heads == delta->value_heads));
    return delta->decay_bound >= DELTA_LEAST_BOUND ||
           error_set(error, "its log decays are bounded by %g, and the limit is %d", delta->decay_bound,
                     DELTA_LEAST_BOUND);
}

static bool set_delta_shape(Lowering *lowering, const Delta *delta) {
    GpuDeltas *deltas = &lowering->model->deltas;
    DeltaShape shape = {.key_heads = delta->key_heads,
                        .value_heads = delta->value_heads,
                        .key_dim = delta->key_dim,
                        .value_dim = delta->value_dim,
                        .channel_decays = delta->channel_decays,
                        .sigmoid_gate = delta->sigmoid_gate,
                        .decay_bound = delta->decay_bound};
    if (deltas->count && (memcmp(&deltas->shape, &shape, offsetof(DeltaShape, decay_bound)) != 0 ||
                          deltas->shape.decay_bound != shape.decay_bound))
        return error_set(lowering->error, "its recurrent layers differ in shape");
    if (shape.key_dim % 8 || shape.key_dim > DELTA_DIM || shape.value_dim > DELTA_DIM ||
        delta->taps > DELTA_TAPS)
        return error_set(lowering->error,
                         "its recurrent layers have keys of %d, values of %d and %d taps, where multiples of "
                         "8 up to %d, and up to %d taps, are needed",
                         shape.key_dim, shape.value_dim, delta->taps, DELTA_DIM, DELTA_TAPS);
    if ((deltas->count + 1) * (size_t)shape.value_heads * sizeof(DeltaHeadState) > INT32_MAX)
        return error_set(lowering->error, "its recurrent state has more than 2 GiB for a sequence");
    if (!shape.channel_decays && shape.value_heads % 2 && !gpu_can_fuse(delta->decay, delta->beta))
        return error_set(
            lowering->error,
            "its in_proj_a and in_proj_b differ in format, and a rank has an odd number of their rows");
    deltas->shape = shape;
    return true;
}

static void place_delta_inputs(Lowering *lowering, const Delta *delta, GpuDelta *layer) {
    Uploads *uploads = lowering->uploads;
    if (!delta->channel_decays) {
        layer->inputs =
            place_projection(uploads, (Linear[]){{.matrix = delta->qkv}, {.matrix = delta->gate}}, 2);
        layer->logits =
            place_projection(uploads, (Linear[]){{.matrix = delta->decay}, {.matrix = delta->beta}}, 2);
        return;
    }
    Linear inputs[] = {{.matrix = delta->q},
                       {.matrix = delta->k},
                       {.matrix = delta->v},
                       {.matrix = delta->decay_down},
                       {.matrix = delta->gate_down}};
    layer->inputs = place_projection(uploads, inputs, COUNT_OF(inputs));
    layer->logits = place_projection(uploads, &(Linear){.matrix = delta->beta}, 1);
    layer->decay_up = lower_matrix(lowering, delta->decay);
    layer->gate_up = lower_matrix(lowering, delta->gate);
}

static bool lower_delta(Lowering *lowering, const Delta *delta, GpuDelta *layer) {
    if (!check_delta_variant(delta, lowering->error) || !set_delta_shape(lowering, delta)) return false;
    Uploads *uploads = lowering->uploads;
    size_t head_bytes = delta->value_heads * sizeof(float);
    layer->index = lowering->model->deltas.count++;
    place_delta_inputs(lowering, delta, layer);
    layer->o = lower_matrix(lowering, delta->o);
    layer->o_norm = lower_norm(lowering, delta->o_norm, delta->value_dim);
    DeltaWeights *weights = &lowering->delta_weights[layer->index];
    weights->conv = place_convolution(lowering, delta);
    weights->decay_rate = place_vector(uploads, delta->decay_rate, head_bytes);
    weights->decay_bias = place_vector(uploads, delta->decay_bias, head_bytes * delta_decays_per_head(delta));
    return true;
}

static void lower_moe(Lowering *lowering, const Op *op, GpuMoe *layer) {
    const Moe *moe = &op->moe;
    GpuOffload *offload = &lowering->model->offload;
    OffloadedLayer *offloaded = offload_find_layer(offload, op);
    Linear linears[] = {{.matrix = moe->router}, {.matrix = moe->shared_gate}};
    Projection routers = place_projection(lowering->uploads, linears, moe->shared_gate ? 2 : 1);
    layer->router = routers.parts[0];
    layer->shared_gate = routers.parts[1];
    layer->router.fp8_group = layer->shared_gate.fp8_group = 0;
    layer->shared_gate_at = routers.count == 1 ? moe->expert_count : ROUND_UP(moe->expert_count, 2);
    layer->choice_bias = place_vector(lowering->uploads, moe->choice_bias, moe->expert_count * sizeof(float));
    layer->offloaded = offloaded;
    layer->experts = offloaded ? offload_place_experts(offload, offloaded, lowering->uploads)
                               : place_mlp(lowering->uploads, moe->experts, moe_local_experts(moe));
    if (moe->shared) layer->shared = place_mlp(lowering->uploads, moe->shared, 0);
    lowering->model->has_experts = true;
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

static bool lower_mixer(Lowering *lowering, const Op *op, GpuMixer *layer) {
    const StreamMixer *mixer = op->mixer;
    int hidden = lowering->model->program->hidden;
    if (mixer->streams > GPU_STREAMS || hidden > STREAMS_MAX_HIDDEN || hidden % STREAMS_HIDDEN_UNIT)
        return error_set(
            lowering->error,
            "it has %d residual streams of %d values, where up to %d of a multiple of %d up to %d "
            "are needed",
            mixer->streams, hidden, GPU_STREAMS, STREAMS_HIDDEN_UNIT, STREAMS_MAX_HIDDEN);
    layer->matrix = lower_matrix(lowering, mixer->matrix);
    CHECK(layer->matrix.tiled.code == CODE_BF16 && op->norm.kind == NORM_RMS);
    layer->rest = *mixer;
    layer->rest.matrix = NULL;
    layer->rest.scales = place_vector(lowering->uploads, mixer->scales, 3 * sizeof(float));
    layer->rest.bias = place_vector(lowering->uploads, mixer->bias, mixer->matrix->rows * sizeof(float));
    return true;
}

static bool lower_op(Lowering *lowering, const Op *op, GpuLayer *layer) {
    int hidden = lowering->model->program->hidden;
    layer->op = op;
    if (op->kind != OP_EMBED) layer->norm = lower_norm(lowering, op->norm, hidden);
    if (op->mixer && !lower_mixer(lowering, op, &layer->mixer)) return false;
    switch (op->kind) {
    case OP_EMBED:
        layer->table = lower_matrix(lowering, op->embed);
        layer->order = place_vector(lowering->uploads, op->embed->order, hidden * sizeof(int32_t));
        break;
    case OP_GQA: return lower_gqa(lowering, &op->gqa, &layer->gqa);
    case OP_MLA: return lower_mla(lowering, &op->mla, &layer->mla);
    case OP_DELTA: return lower_delta(lowering, &op->delta, &layer->delta);
    case OP_MLP: layer->mlp = place_mlp(lowering->uploads, &op->mlp, 0); break;
    case OP_MOE: lower_moe(lowering, op, &layer->moe); break;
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
    case OP_DELTA: return any_order(&layer->delta.inputs) || any_order(&layer->delta.logits);
    case OP_MLP: return layer->mlp.gate.orders || layer->mlp.up.orders;
    case OP_MOE: return layer->moe.router.orders || layer->moe.shared_gate.orders;
    default: return false;
    }
}

bool gpu_model_lower(GpuModel *model, const Program *program, const Gpu *gpu, const Limits *limits,
                     Uploads *uploads, void *host_block, Error *error) {
    int count = program->op_count + program->draft_op_count;
    *model = (GpuModel){.program = program, .layers = xcalloc(count, sizeof(GpuLayer))};
    offload_open(&model->offload, program, limits->offload.host_bytes, host_block);
    Lowering lowering = {.model = model,
                         .gpu = gpu,
                         .limits = limits,
                         .uploads = uploads,
                         .delta_weights = xcalloc(count, sizeof(DeltaWeights)),
                         .error = error};
    bool ok = program->hidden <= MAX_HIDDEN ||
              error_set(error, "its hidden size is %d, and the limit is %d", program->hidden, MAX_HIDDEN);
    for (int i = 0; ok && i < count; i++) {
        const Op *op = i < program->op_count ? &program->ops[i] : &program->draft_ops[i - program->op_count];
        GpuLayer *layer = &model->layers[i];
        ok = lower_op(&lowering, op, layer);
        layer->permutes_input = permutes_input(layer);
        if (i > 0) layer[-1].next_shares_input = op->norm.kind == NORM_NONE;
    }
    if (model->deltas.count)
        model->deltas.weights =
            place_vector(uploads, lowering.delta_weights, model->deltas.count * sizeof(DeltaWeights));
    free(lowering.delta_weights);

    /* Batches have tiles even for a model that was cut down to its recurrent layers. */
    if (ok && !model->attention.shape.heads)
        ok = set_attention(&lowering,
                           (AttentionShape){.heads = 1, .kv_heads = 1, .key_dim = 8, .value_dim = 8}, 0);
    return ok || error_wrap(error, "this model runs only with --device cpu");
}
