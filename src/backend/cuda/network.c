#include "backend/cuda/network.h"

#include "backend/cuda/kernels/flat_attention.h"
#include "backend/cuda/kernels/norm.h"
#include "backend/cuda/long_chunk.h"

typedef struct {
    Network *network;
    Uploader *uploader;
    const float *rope_sources[MAX_ROPES];
    Error *error;
} Lowering;

static void need(int *most, int values) { *most = MAX(*most, values); }

/* `uses` is how many rows of x one row of the step becomes. */
static Weights noted(Lowering *lowering, Weights weights, int uses) {
    if (weights.orders) need(&lowering->network->needs.reordered, uses * weights.k);
    return weights;
}

static Weights lower_linear(Lowering *lowering, Linear linear) {
    return noted(lowering, weights_of(lowering->uploader, linear), 1);
}

static Projection lower_projection(Lowering *lowering, const Linear *linears, int count) {
    Projection projection = projection_of(lowering->uploader, linears, count);
    int width = 0;
    for (int i = 0; i < projection.count; i++) width += noted(lowering, projection.parts[i], 1).n;
    need(&lowering->network->needs.work[0], width);
    return projection;
}

static MlpWeights lower_mlp(Lowering *lowering, const Mlp *mlps, int experts, int uses) {
    MlpWeights weights = mlp_weights_of(lowering->uploader, mlps, experts);
    noted(lowering, weights.gate, uses);
    noted(lowering, weights.up, uses);
    need(&lowering->network->needs.work[0], uses * noted(lowering, weights.down, uses).k);
    return weights;
}

static Norm lower_norm(Lowering *lowering, Norm norm, int width) {
    if (norm.kind != NORM_NONE)
        norm.weight = device_copy(lowering->uploader->device, norm.weight, width * sizeof(float));
    return norm;
}

static bool lower_rope(Lowering *lowering, Rope rope, int *index) {
    Network *network = lowering->network;
    *index = 0;
    if (!rope.dims) return true;
    for (; *index < network->rope_count; ++*index)
        if (lowering->rope_sources[*index] == rope.frequencies && network->ropes[*index].scale == rope.scale)
            return true;
    if (*index == MAX_ROPES)
        return error_set(lowering->error, "it has more than %d rotary tables", MAX_ROPES);
    lowering->rope_sources[network->rope_count++] = rope.frequencies;
    rope.frequencies =
        device_copy(lowering->uploader->device, rope.frequencies, rope.dims / 2 * sizeof(float));
    network->ropes[*index] = rope;
    return true;
}

static int most_tiled_rows(const Lowering *lowering, int head_dim) {
    const Gpu *gpu = &lowering->uploader->device->gpu;
    return !gpu->invariant && has_flat_attention(gpu, head_dim) ? LONG_CHUNK_ROWS - 1 : INT32_MAX;
}

static bool settle_attention(Lowering *lowering, AttentionShape shape) {
    AttentionShape *known = &lowering->network->attention;
    if (known->heads && (known->latent != shape.latent || known->heads != shape.heads ||
                         known->kv_heads != shape.kv_heads || known->key_dim != shape.key_dim))
        return error_set(lowering->error, "its attention layers differ in shape");
    if (shape.key_dim % 8 || shape.value_dim % 8 || shape.key_dim > MAX_LATENT_KEY_DIM ||
        shape.value_dim > MAX_LATENT_DIM)
        return error_set(lowering->error,
                         "its keys have %d values and its values %d, where multiples of 8 up to %d and "
                         "%d are needed",
                         shape.key_dim, shape.value_dim, MAX_LATENT_KEY_DIM, MAX_LATENT_DIM);
    *known = shape;
    known->one_kind = lowering->uploader->device->gpu.invariant;
    return true;
}

static bool lower_gqa(Lowering *lowering, const Gqa *gqa, GqaLayer *layer) {
    AttentionShape shape = {false,         gqa->heads,
                            gqa->kv_heads, gqa->head_dim,
                            gqa->head_dim, .most_tiled_rows = most_tiled_rows(lowering, gqa->head_dim)};
    if (!settle_attention(lowering, shape)) return false;
    layer->qkv = lower_projection(lowering, (Linear[]){gqa->q, gqa->k, gqa->v}, 3);
    layer->o = lower_linear(lowering, gqa->o);
    layer->q_norm = lower_norm(lowering, gqa->q_norm, gqa->head_dim);
    layer->k_norm = lower_norm(lowering, gqa->k_norm, gqa->head_dim);
    need(&lowering->network->needs.work[1], layer->o.k);
    return lower_rope(lowering, gqa->rope, &layer->rope);
}

static bool lower_mla(Lowering *lowering, const Mla *mla, MlaLayer *layer) {
    AttentionShape shape = {
        true, mla->heads, 1, mla->latent_dim + mla->rope.dims, mla->latent_dim, .most_tiled_rows = INT32_MAX};
    if (mla->rope.dims == COMMON_KEY_DIM && mla->nope_dim + mla->rope.dims == mla->value_dim)
        shape.most_tiled_rows = most_tiled_rows(lowering, mla->value_dim);
    if (!settle_attention(lowering, shape)) return false;
    if (mla->nope_dim % 8 || mla->value_dim % 8)
        return error_set(lowering->error,
                         "its heads have %d plain and %d output values, where multiples of 8 are needed",
                         mla->nope_dim, mla->value_dim);
    if (mla->rope.dims > MAX_LATENT_ROTARY_DIM)
        return error_set(lowering->error, "its heads have %d rotary values, and the limit is %d",
                         mla->rope.dims, MAX_LATENT_ROTARY_DIM);
    int step = mla->nope_dim + mla->value_dim;
    layer->down = lower_projection(lowering, (Linear[]){mla->q_a, mla->kv_a}, 2);
    layer->q_b = lower_linear(lowering, mla->q_b);
    layer->keys = weights_per_head(lowering->uploader, mla->kv_b, mla->heads, 0, step, mla->nope_dim, true);
    layer->values = weights_per_head(lowering->uploader, mla->kv_b, mla->heads, mla->nope_dim, step,
                                     mla->value_dim, false);
    noted(lowering, layer->values, mla->heads);
    if (shape.most_tiled_rows < INT32_MAX)
        layer->expander = lower_linear(lowering, (Linear){.matrix = mla->kv_b});
    need(&lowering->network->needs.expanded, layer->expander.n);
    layer->o = lower_linear(lowering, mla->o);
    layer->q_norm = lower_norm(lowering, mla->q_norm, layer->q_b.k);
    layer->kv_norm = lower_norm(lowering, mla->kv_norm, mla->latent_dim);
    int *work = lowering->network->needs.work;
    need(&work[0],
         MAX(2 * (layer->q_b.k + mla->kv_a.matrix->rows), mla->heads * mla->latent_dim)); /* FP32 first */
    need(&work[1], layer->q_b.n);
    need(&work[2], MAX(layer->q_b.k, layer->o.k));
    need(&work[2], mla->heads * (mla->latent_dim + mla->rope.dims));
    return lower_rope(lowering, mla->rope, &layer->rope);
}

static void lower_moe(Lowering *lowering, const Moe *moe, MoeLayer *layer) {
    RowNeeds *needs = &lowering->network->needs;
    layer->router = lower_linear(lowering, (Linear){.matrix = moe->router});
    layer->choice_bias =
        device_copy(lowering->uploader->device, moe->choice_bias, moe->expert_count * sizeof(float));
    layer->experts = lower_mlp(lowering, moe->experts, moe_held(moe), moe->top_k);
    if (moe->shared) layer->shared = lower_mlp(lowering, moe->shared, 0, 1);
    need(&needs->work[1], moe->top_k * layer->experts.down.n);
    need(&needs->work[0], moe->top_k * layer->experts.down.k);
    need(&needs->work[2], layer->shared.down.k);
    need(&needs->experts, moe->expert_count);
    need(&needs->top_k, moe->top_k);
}

static bool lower_eh_proj(Lowering *lowering, const Op *op, EhProjLayer *layer) {
    Network *network = lowering->network;
    const Program *program = network->program;
    layer->matrix = lower_linear(lowering, (Linear){.matrix = op->eh_proj.matrix});
    layer->embed_norm = lower_norm(lowering, op->eh_proj.embed_norm, program->hidden);
    need(&network->needs.work[0], 2 * program->hidden); /* FP32 */
    need(&network->needs.work[1], 2 * program->hidden);
    return (op->norm.kind == NORM_RMS && op->eh_proj.embed_norm.kind == NORM_RMS &&
            program->ops[program->op_count - 1].norm.kind == NORM_RMS) ||
           error_set(lowering->error, "its MTP layer has norms other than RMS");
}

/* A tied head and a draft head share the weights of an earlier layer. */
static Weights lower_head(Lowering *lowering, const Layer *head) {
    const Matrix *matrix = head->op->head.matrix;
    for (const Layer *layer = lowering->network->layers; layer < head; layer++)
        if ((layer->op->kind == OP_EMBED && layer->op->embed == matrix) ||
            (layer->op->kind == OP_HEAD && layer->op->head.matrix == matrix))
            return layer->table;
    return lower_linear(lowering, (Linear){.matrix = matrix});
}

static bool lower_op(Lowering *lowering, const Op *op, Layer *layer) {
    int hidden = lowering->network->program->hidden;
    layer->op = op;
    if (op->kind != OP_EMBED) layer->norm = lower_norm(lowering, op->norm, hidden);
    switch (op->kind) {
    case OP_EMBED:
        layer->table = lower_linear(lowering, (Linear){.matrix = op->embed});
        layer->order = device_copy(lowering->uploader->device, op->embed->order, hidden * sizeof(int32_t));
        break;
    case OP_GQA: return lower_gqa(lowering, &op->gqa, &layer->gqa);
    case OP_MLA: return lower_mla(lowering, &op->mla, &layer->mla);
    case OP_MLP: layer->mlp = lower_mlp(lowering, &op->mlp, 0, 1); break;
    case OP_MOE: lower_moe(lowering, &op->moe, &layer->moe); break;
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

static bool reorders_input(const Layer *layer) {
    switch (layer->op->kind) {
    case OP_GQA: return any_order(&layer->gqa.qkv);
    case OP_MLA: return any_order(&layer->mla.down);
    case OP_MLP: return layer->mlp.gate.orders || layer->mlp.up.orders;
    case OP_MOE: return layer->moe.router.orders;
    default: return false;
    }
}

bool network_lower(Network *network, const Program *program, Uploader *uploader, Error *error) {
    int count = program->op_count + program->draft_op_count;
    *network = (Network){.program = program, .layers = xcalloc(count, sizeof(Layer))};
    Lowering lowering = {.network = network, .uploader = uploader, .error = error};
    bool ok = program->hidden <= MAX_HIDDEN ||
              error_set(error, "its hidden size is %d, and the limit is %d", program->hidden, MAX_HIDDEN);
    for (int i = 0; ok && i < count; i++) {
        const Op *op = i < program->op_count ? &program->ops[i] : &program->draft_ops[i - program->op_count];
        ok = lower_op(&lowering, op, &network->layers[i]);
        network->layers[i].reorders = reorders_input(&network->layers[i]);
    }
    return ok || error_wrap(error, "this model runs only with --device cpu");
}
