#include "backend/cpu/indexer.h"

#include "backend/cpu/cache_codes.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/vector.h"
#include "base/memory.h"

enum {
    SCORED_ROWS = 32,  /* whose scores are held at once */
    TASK_BLOCKS = 128, /* that a task scores, for one row */
};

_Static_assert(PAGE_TOKENS % MAX_BLOCK_TOKENS == 0, "no block lies in two pages");

typedef struct {
    const Context *context;
    const IndexerLayer *layer;
    const Pass *pass;
    Floats inputs; /* a row's key, its gates, and its heads' weights */
    Floats queries;
    const int *scored; /* the rows of the pass that `scores` is for */
    Floats scores;
    int row_tasks;
} Job;

static int input_width(const Indexer *op) { return 2 * op->dim + op->heads; }
static int ring_rows(const Context *context, const Indexer *op) {
    return op->block_tokens + context->limits.drafts;
}
static int most_blocks(const Context *context, const Indexer *op) {
    return limits_positions(&context->limits) / op->block_tokens;
}
static int choice_width(const Context *context, const Indexer *op) {
    return MIN(op->top_blocks, most_blocks(context, op)) + 1;
}
static int complete_blocks(const Indexer *op, Row row) { return (row.position + 1) / op->block_tokens; }

IndexerLayer indexer_plan(Context *context, const Mla *mla) {
    const Indexer *op = mla->indexer;
    IndexerLayer layer = {.op = op,
                          .cache = mla->cache,
                          .pooled_at = (size_t)PAGE_TOKENS * (mla->latent_dim + mla->rope.dims),
                          .recent_at = context->slots.recent_values};
    context->slots.recent_values += (size_t)ring_rows(context, op) * 2 * op->dim;
    layer.k = weights_add(&context->weights, op->k);
    layer.gate = weights_add(&context->weights, op->gate);
    layer.head_weights = weights_add(&context->weights, op->head_weights);
    layer.q = weights_add(&context->weights, op->q);
    need_work(context, INDEX_INPUTS, input_width(op));
    need_work(context, INDEX_QUERIES, layer.q->rows);
    need_work_bytes(context, INDEX_SCORES, sizeof(float) * SCORED_ROWS * most_blocks(context, op));
    need_work_bytes(context, INDEX_CHOICES, sizeof(int) * context->pass_rows * choice_width(context, op));
    need_worker_bytes(context, sizeof(float) * TASK_BLOCKS * (op->dim + op->heads));
    return layer;
}

int *indexer_blocks(const Context *context, const Indexer *op, int row) {
    return (int *)context->work[INDEX_CHOICES] + (size_t)row * choice_width(context, op);
}

static Job start_job(const Context *context, const IndexerLayer *layer, const Pass *pass) {
    return (Job){context, layer, pass,
                 .inputs = work_floats(context, INDEX_INPUTS, input_width(layer->op), pass->count)};
}

static uint8_t *pooled_key(const Job *job, int slot, int block) {
    const Indexer *op = job->layer->op;
    int position = block * op->block_tokens;
    size_t at = job->layer->pooled_at + (size_t)(position % PAGE_TOKENS / op->block_tokens) * op->dim;
    return slots_page(&job->context->slots, slot, job->layer->cache, position) +
           at * cache_value_bytes(job->context);
}

static float *ring_row(const Job *job, int slot, int position) {
    const Indexer *op = job->layer->op;
    return job->context->slots.slots[slot].recent_keys + job->layer->recent_at +
           (size_t)(position % ring_rows(job->context, op)) * 2 * op->dim;
}

/* The key and the gates of the token `back` positions before row r. */
static const float *token_before(const Job *job, int r, int back) {
    const Row *rows = job->pass->rows;
    if (r >= back && rows[r - back].slot == rows[r].slot) return floats_row(job->inputs, r - back);
    return ring_row(job, rows[r].slot, rows[r].position - back);
}

static void finish_inputs(void *argument, int r) {
    const Job *job = argument;
    const Indexer *op = job->layer->op;
    float *key = floats_row(job->inputs, r), *gates = key + op->dim;
    const float *gate_bias = op->gate_bias + job->pass->rows[r].position % op->block_tokens * op->dim;
    norm_apply(&op->k_norm, key, op->dim, key);
    for (int c = 0; c < op->dim; c++) {
        key[c] += op->k_bias[c];
        gates[c] += gate_bias[c];
    }
}

static void pool_block(void *argument, int r) {
    const Job *job = argument;
    const Indexer *op = job->layer->op;
    Row row = job->pass->rows[r];
    int count = op->block_tokens, dim = op->dim;
    if ((row.position + 1) % count) return;
    const float *tokens[MAX_BLOCK_TOKENS];
    for (int j = 0; j < count; j++) tokens[j] = token_before(job, r, count - 1 - j);
    float pooled[MAX_HEAD_DIM];
    for (int c = 0; c < dim; c++) {
        float peak = -INFINITY, sum = 0, total = 0;
        for (int j = 0; j < count; j++) peak = fmaxf(peak, tokens[j][dim + c]);
        for (int j = 0; j < count; j++) {
            float weight = expf(tokens[j][dim + c] - peak);
            sum += weight * tokens[j][c];
            total += weight;
        }
        pooled[c] = sum / total;
    }
    uint8_t *stored = pooled_key(job, row.slot, row.position / count);
    if (has_8_bit_cache(job->context))
        fp8_store(pooled, 1, dim, stored, 1);
    else
        job->context->kernels->store(pooled, dim, stored);
}

void indexer_store(const Context *context, const IndexerLayer *layer, const Pass *pass) {
    int dim = layer->op->dim;
    Job job = start_job(context, layer, pass);
    Floats normed = {pass->normed, context->program->hidden, pass->count};
    CpuGemm gemms[] = {{.weights = layer->k, .x = normed, .y = job.inputs},
                       {.weights = layer->gate, .x = normed, .y = columns_from(job.inputs, dim)},
                       {.weights = layer->head_weights, .x = normed, .y = columns_from(job.inputs, 2 * dim)}};
    gemms_run(context, gemms, COUNT_OF(gemms));
    for_each_row(context, pass->count, job.inputs.stride, finish_inputs, &job);
    for_each_row(context, pass->count, job.inputs.stride, pool_block, &job);
    for (int r = 0; r < pass->count; r++)
        memcpy(ring_row(&job, pass->rows[r].slot, pass->rows[r].position), floats_row(job.inputs, r),
               2 * dim * sizeof(float));
}

/* Copies pooled keys to `copy`, where they lie as closely as the kernels need them. */
static Stored gather_keys(const Job *job, int slot, int first, int count, uint8_t *copy, const void **pages) {
    const Kernels *kernels = job->context->kernels;
    int dim = job->layer->op->dim, page_blocks = PAGE_TOKENS / job->layer->op->block_tokens;
    size_t key_bytes = kernels->value_bytes * dim;
    for (int i = 0; i < count; i += page_blocks) {
        const uint8_t *stored = pooled_key(job, slot, first + i);
        int keys = MIN(page_blocks, count - i);
        if (has_8_bit_cache(job->context))
            fp8_widen(kernels, stored, keys * dim, copy + i * key_bytes);
        else
            memcpy(copy + i * key_bytes, stored, keys * key_bytes);
    }
    for (int i = 0; i < TASK_BLOCKS / PAGE_TOKENS; i++) pages[i] = copy + i * PAGE_TOKENS * key_bytes;
    return (Stored){pages, pages, count, dim, dim};
}

static void score_blocks(void *argument, int task, int worker) {
    const Job *job = argument;
    const Indexer *op = job->layer->op;
    int index = task / job->row_tasks, r = job->scored[index], first = task % job->row_tasks * TASK_BLOCKS;
    int count = MIN(TASK_BLOCKS, complete_blocks(op, job->pass->rows[r]) - first);
    if (count <= 0) return;
    Floats products = {worker_memory(job->context, worker), TASK_BLOCKS, op->heads};
    const void *pages[TASK_BLOCKS / PAGE_TOKENS];
    Stored keys = gather_keys(job, job->pass->rows[r].slot, first, count,
                              (uint8_t *)floats_row(products, op->heads), pages);
    job->context->kernels->dots((Floats){floats_row(job->queries, r), op->dim, op->heads}, keys, products);

    /* A sum that starts at +0 is never -0, so equal scores have equal bits. */
    float *restrict scores = memset(floats_row(job->scores, index) + first, 0, count * sizeof(float));
    for (int h = 0; h < op->heads; h++) {
        float weight = op->score_scale * floats_row(job->inputs, r)[2 * op->dim + h];
        const float *product = floats_row(products, h);
        for (int i = 0; i < count; i++) scores[i] += weight * (product[i] > 0 ? product[i] : 0);
    }
}

/* An integer that sorts as the score does. */
static uint32_t rank_of(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

/* The lowest of the best scores, and how many of those that equal it are among them. */
typedef struct {
    uint32_t rank;
    int ties;
} Cutoff;

/* A radix select, a byte at a time. */
static Cutoff find_cutoff(const float *scores, int count, int wanted) {
    Cutoff cutoff = {0, wanted};
    uint32_t known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int counts[256] = {0}, byte = 255;
        for (int i = 0; i < count; i++) {
            uint32_t rank = rank_of(scores[i]);
            if ((rank & known) == cutoff.rank) counts[rank >> shift & 255]++;
        }
        while (counts[byte] < cutoff.ties) cutoff.ties -= counts[byte--];
        cutoff.rank |= (uint32_t)byte << shift;
        known |= 255U << shift;
    }
    return cutoff;
}

static void choose_blocks(void *argument, int index, int worker) {
    (void)worker;
    const Job *job = argument;
    const Indexer *op = job->layer->op;
    int r = job->scored[index], count = complete_blocks(op, job->pass->rows[r]);
    const float *scores = floats_row(job->scores, index);
    Cutoff cutoff = find_cutoff(scores, count, op->top_blocks);
    int *blocks = indexer_blocks(job->context, op, r);
    for (int block = 0; block < count; block++) {
        uint32_t rank = rank_of(scores[block]);
        if (rank > cutoff.rank || (rank == cutoff.rank && cutoff.ties-- > 0)) *blocks++ = block;
    }
    *blocks = count;
}

void indexer_choose(const Context *context, const IndexerLayer *layer, const Pass *pass, Floats low_rank) {
    const Indexer *op = layer->op;
    int sparse[PASS_ROWS], count = 0;
    for (int r = 0; r < pass->count; r++)
        if (complete_blocks(op, pass->rows[r]) > op->top_blocks) sparse[count++] = r;
    if (!count) return;

    Job job = start_job(context, layer, pass);
    job.queries = work_floats(context, INDEX_QUERIES, layer->q->rows, pass->count);
    gemms_run(context, &(CpuGemm){.weights = layer->q, .x = low_rank, .y = job.queries}, 1);
    for (int first = 0; first < count; first += SCORED_ROWS) {
        int rows = MIN(SCORED_ROWS, count - first), longest = 0;
        job.scored = sparse + first;
        for (int i = 0; i < rows; i++) longest = MAX(longest, complete_blocks(op, pass->rows[job.scored[i]]));
        job.scores = work_floats(context, INDEX_SCORES, longest, rows);
        job.row_tasks = CEIL_DIV(longest, TASK_BLOCKS);
        pool_run_ranges(context->pool, rows * job.row_tasks, score_blocks, &job);
        pool_run(context->pool, rows, choose_blocks, &job);
    }
}
