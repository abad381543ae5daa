/* Latent attention, absorbed: each query goes through its head's key half of kv_b into the latent's space,
 * all heads attend to the one cached vector, and the value halves are applied to the results. */
#include "backend/cpu/gemm.h"
#include "backend/cpu/ops.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

/* The work buffers. The last two take over from ones that are done with. */
enum { LOW_RANK, QUERIES, LATENTS, ABSORBED, ATTENDED, VALUES = QUERIES, GEMMS = LOW_RANK };
enum { ABSORB_ROWS = 48 };

typedef struct {
    const Context *context;
    const MlaLayer *layer;
    const Pass *pass;
    Floats low_rank, queries, latents, absorbed;
} Job;

MlaLayer mla_plan(Context *context, const Mla *op) {
    MlaLayer layer = {.op = op,
                      .value_halves = xcalloc(op->heads, sizeof(Packed *)),
                      .attention = {.cache = op->cache,
                                    .heads = op->heads,
                                    .kv_heads = 1,
                                    .key_dim = op->latent_dim + op->rope.dims,
                                    .value_dim = op->latent_dim,
                                    .score_scale = op->score_scale,
                                    .k_scale = op->kv_scale,
                                    .v_scale = op->kv_scale,
                                    .indexer = op->indexer}};
    layer.q_a = weights_add(&context->weights, op->q_a.matrix);
    layer.kv_a = weights_add(&context->weights, op->kv_a.matrix);
    layer.q_b = weights_add(&context->weights, op->q_b.matrix);
    for (int h = 0; h < op->heads; h++)
        layer.value_halves[h] = weights_add_rows(
            &context->weights, op->kv_b, h * (op->nope_dim + op->value_dim) + op->nope_dim, op->value_dim);
    layer.o = weights_add(&context->weights, op->o.matrix);
    if (op->indexer) layer.indexer = indexer_plan(context, op);
    need_work(context, LOW_RANK, layer.q_a->rows);
    need_work(context, QUERIES, layer.q_b->rows);
    need_work(context, LATENTS, layer.kv_a->rows);
    need_work(context, ABSORBED, op->heads * layer.attention.key_dim);
    need_work(context, ATTENDED, op->heads * op->latent_dim);
    need_work(context, VALUES, op->heads * op->value_dim);
    need_work_bytes(context, GEMMS, op->heads * sizeof(CpuGemm));
    attention_plan(context, &layer.attention);
    return layer;
}

size_t mla_key_bytes(const Context *context, const MlaLayer *layer) {
    return context->kernels->value_bytes * layer->op->heads * layer->op->nope_dim * layer->op->latent_dim;
}

static const void **head_pages(const MlaLayer *layer, int head) {
    return layer->key_pages + head * CEIL_DIV(layer->op->nope_dim, PAGE_TOKENS);
}

static void load_key_half(void *argument, int head, int worker) {
    (void)worker;
    const Job *job = argument;
    const Mla *op = job->layer->op;
    const Kernels *kernels = job->context->kernels;
    float *weights = xmalloc(sizeof(float) * op->nope_dim * op->latent_dim);
    matrix_dequantize(op->kv_b, head * (op->nope_dim + op->value_dim), op->nope_dim, weights);
    for (int d = 0; d < op->nope_dim; d++) {
        int index = head * op->nope_dim + d;
        uint8_t *row = job->layer->key_halves + kernels->value_bytes * index * op->latent_dim;
        kernels->store(weights + d * op->latent_dim, op->latent_dim, row);
        if (d % PAGE_TOKENS == 0) head_pages(job->layer, head)[d / PAGE_TOKENS] = row;
    }
    free(weights);
}

void mla_load(const Context *context, MlaLayer *layer) {
    layer->key_halves = xaligned(mla_key_bytes(context, layer));
    layer->key_pages = xcalloc(layer->op->heads * CEIL_DIV(layer->op->nope_dim, PAGE_TOKENS), sizeof(void *));
    pool_run(context->pool, layer->op->heads, load_key_half, &(Job){.context = context, .layer = layer});
}

void mla_close(MlaLayer *layer) {
    free(layer->value_halves);
    free(layer->key_halves);
    free(layer->key_pages);
}

static void norm_row(void *argument, int r) {
    const Job *job = argument;
    const Mla *op = job->layer->op;
    float *low_rank = floats_row(job->low_rank, r), *latent = floats_row(job->latents, r);
    norm_apply(&op->q_norm, low_rank, job->layer->q_a->rows, low_rank);
    norm_apply(&op->kv_norm, latent, op->latent_dim, latent);
}

/* Also starts each absorbed query: zeros for the latent's part, then the rotated values. */
static void rotate_and_store(void *argument, int r) {
    const Job *job = argument;
    const Mla *op = job->layer->op;
    Row row = job->pass->rows[r];
    Turns turns;
    rope_turns(&op->rope, row.position, &turns);
    float *latent = floats_row(job->latents, r);
    rope_apply(&op->rope, &turns, latent + op->latent_dim);
    attention_transform(job->context, latent + op->latent_dim, op->rope.dims);
    attention_store(job->context, &job->layer->attention, row, 0, latent);
    for (int h = 0; h < op->heads; h++) {
        const float *query = floats_row(job->queries, r) + h * (op->nope_dim + op->rope.dims);
        float *absorbed = floats_row(job->absorbed, r) + h * job->layer->attention.key_dim;
        memset(absorbed, 0, op->latent_dim * sizeof(float));
        memcpy(absorbed + op->latent_dim, query + op->nope_dim, op->rope.dims * sizeof(float));
        rope_apply(&op->rope, &turns, absorbed + op->latent_dim);
        attention_transform(job->context, absorbed + op->latent_dim, op->rope.dims);
    }
}

static void absorb(void *argument, int task, int worker) {
    (void)worker;
    const Job *job = argument;
    const Mla *op = job->layer->op;
    int head = task % op->heads, first = task / op->heads * ABSORB_ROWS;
    int rows = MIN(ABSORB_ROWS, job->pass->count - first);
    float *query = floats_row(job->queries, first) + head * (op->nope_dim + op->rope.dims);
    float *absorbed = floats_row(job->absorbed, first) + head * job->layer->attention.key_dim;
    Stored key_half = {head_pages(job->layer, head), head_pages(job->layer, (head + 1) % op->heads),
                       op->nope_dim, op->latent_dim, op->latent_dim};
    job->context->kernels->mix((Floats){query, job->queries.stride, rows}, key_half,
                               (Floats){absorbed, job->absorbed.stride, rows});
}

static void apply_value_halves(const Context *context, const MlaLayer *layer, Floats attended,
                               Floats values) {
    const Mla *op = layer->op;
    CpuGemm *gemms = context->work[GEMMS];
    for (int h = 0; h < op->heads; h++)
        gemms[h] = (CpuGemm){.weights = layer->value_halves[h],
                             .no_fp8_inputs = true,
                             .x = {attended.data + h * op->latent_dim, attended.stride, attended.rows},
                             .y = {values.data + h * op->value_dim, values.stride, values.rows}};
    gemms_run(context, gemms, op->heads);
}

void mla_run(const Context *context, const MlaLayer *layer, const Pass *pass) {
    const Mla *op = layer->op;
    int hidden = context->program->hidden, rows = pass->count;
    Floats x = {pass->x, hidden, rows}, normed = {pass->normed, hidden, rows};
    Floats attended = work_floats(context, ATTENDED, op->heads * op->latent_dim, rows);
    Floats values = work_floats(context, VALUES, op->heads * op->value_dim, rows);
    Job job = {.context = context,
               .layer = layer,
               .pass = pass,
               .low_rank = work_floats(context, LOW_RANK, layer->q_a->rows, rows),
               .queries = work_floats(context, QUERIES, layer->q_b->rows, rows),
               .latents = work_floats(context, LATENTS, layer->kv_a->rows, rows),
               .absorbed = work_floats(context, ABSORBED, op->heads * layer->attention.key_dim, rows)};
    CpuGemm inputs[] = {{.weights = layer->q_a, .bias = op->q_a.bias, .x = normed, .y = job.low_rank},
                        {.weights = layer->kv_a, .bias = op->kv_a.bias, .x = normed, .y = job.latents}};
    gemms_run(context, inputs, COUNT_OF(inputs));
    for_each_row(context, rows, job.low_rank.stride + job.latents.stride, norm_row, &job);
    CpuGemm queries = {.weights = layer->q_b, .bias = op->q_b.bias, .x = job.low_rank, .y = job.queries};
    gemms_run(context, &queries, 1);
    for_each_row(context, rows, job.absorbed.stride, rotate_and_store, &job);
    if (op->indexer) indexer_store(context, &layer->indexer, pass);
    if (pass->only_stores) return;
    if (op->indexer) indexer_choose(context, &layer->indexer, pass, job.low_rank);
    pool_run_ranges(context->pool, op->heads * CEIL_DIV(rows, ABSORB_ROWS), absorb, &job);
    attention_run(context, &layer->attention, pass, job.absorbed, attended);
    apply_value_halves(context, layer, attended, values);
    CacheShare share = context->program->cache_share;
    if (share.shift) {
        attention_merge_shares(context, &layer->attention, values, op->value_dim);
        values = columns_from(values, share.rank * (op->heads >> share.shift) * op->value_dim);
    }
    CpuGemm output = {.weights = layer->o, .bias = op->o.bias, .x = values, .y = x, .accumulate = true};
    gemms_run(context, &output, 1);
}
