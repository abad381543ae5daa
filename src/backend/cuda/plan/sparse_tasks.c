#include "backend/cuda/plan/sparse_tasks.h"

/* A long context has a megabyte of scores for each row, so rows are scored in rounds. */
enum { ROUND_SCORES = 16 << 20 };

static int ring_rows(const GpuPlan *plan, const Indexer *indexer) {
    return indexer->block_tokens + plan->sizes.limits.drafts;
}

void place_unfinished_blocks(GpuPlan *plan) {
    const Program *program = plan->model.program;
    size_t slots = plan->sizes.limits.max_slots + 1;
    for (int i = 0; i < program->op_count + program->draft_op_count; i++) {
        GpuLayer *layer = &plan->model.layers[i];
        const Indexer *indexer = layer->op->kind == OP_MLA ? layer->op->mla.indexer : NULL;
        if (indexer)
            layer->mla.indexer.rings = allocator_take(&plan->allocator, slots * ring_rows(plan, indexer) * 2 *
                                                                            indexer->dim * sizeof(float));
    }
}

/* One layer's sparse attention, while its tasks are added. */
typedef struct {
    const Pass *pass;
    const Indexer *indexer;
    const AttentionOp *op;
    int blocks; /* no row has more complete ones */
    View q, choices;
} Sparse;

static SparseRows bind_rows(Task *task, const Sparse *sparse, int first, int count) {
    const Indexer *indexer = sparse->indexer;
    task->early_reads = BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_PAGE_TABLES);
    task->reads |= task->early_reads;
    return (SparseRows){.rows = sparse->pass->rows->rows + first,
                        .count = count,
                        .slots = sparse->op->slots,
                        .cache = sparse->op->cache,
                        .heads = indexer->heads,
                        .dim = indexer->dim,
                        .block_shift = __builtin_ctz(indexer->block_tokens),
                        .top_blocks = indexer->top_blocks};
}

void plan_pool_keys(const Pass *pass, const GpuLayer *layer, const AttentionOp *op,
                    const IndexerInputs *inputs) {
    enum { WARPS = 4 };
    const GpuIndexer *weights = &layer->mla.indexer;
    Sparse sparse = {.pass = pass, .indexer = layer->op->mla.indexer, .op = op};
    Task *task = planner_add(pass->planner, TASK_POOL_KEYS,
                             launch_for_each(pass->count * WARP_THREADS, WARPS * WARP_THREADS));
    task->reads = BUFFER_BIT(BUFFER_RECURRENT_STATE);
    task->writes = BUFFER_BIT(BUFFER_RECURRENT_STATE) | BUFFER_BIT(BUFFER_KV_CACHE);
    task->pool_keys = (PoolKeys){.rows = bind_rows(task, &sparse, 0, pass->count),
                                 .inputs = task_reads(task, inputs->values, inputs->values.elements),
                                 .input_stride = inputs->stride,
                                 .norm = weights->k_norm,
                                 .bias = weights->k_bias,
                                 .gate_bias = weights->gate_bias,
                                 .rings = weights->rings,
                                 .ring_rows = ring_rows(pass->plan, sparse.indexer)};
}

/* No row of the pass sees more positions. Where all entries are alike, the step may be a graph's, whose tasks
 * depend on its class alone. */
static int longest_context(const Pass *pass) {
    const GpuBatch *batch = pass->batch;
    int most = limits_positions(&pass->plan->sizes.limits);
    int longest = 0;
    bool alike = true;
    for (int i = 0; i < batch->step.entry_count; i++) {
        const Entry *entry = &batch->step.entries[i];
        longest = MAX(longest, entry->position + entry->rows);
        alike &= entry->rows == batch->class.depth + 1;
    }
    int context = alike ? batch->class.context : longest;
    if (!context) return most;
    return MIN(most, context + (pass->rows == &batch->further ? batch->class.mtp_drafts : 0));
}

/* A block takes about one sequence's rows, so that they share its keys. */
static Launch score_launch(const Sparse *sparse, int count, int *block_rows) {
    enum { BLOCKS_PER_SM = 2, BLOCKS_PER_ROW = 8 };
    const Pass *pass = sparse->pass;
    *block_rows = MIN(SCORE_MAX_ROWS, CEIL_DIV(pass->count, pass->batch->class.entries));
    int groups = CEIL_DIV(count, *block_rows);
    int wanted = MAX(BLOCKS_PER_SM * pass->planner->gpu->sms / groups, BLOCKS_PER_ROW * *block_rows);
    return (Launch){.grid = {.x = MIN(wanted, CEIL_DIV(sparse->blocks, SCORE_KEYS)), .y = groups},
                    .threads = SCORE_WARPS * WARP_THREADS};
}

static void score_and_choose(const Sparse *sparse, const IndexerInputs *inputs, View scores, int first,
                             int count) {
    enum { LEAST_THREADS = 256, MOST_THREADS = 1024 };
    Planner *planner = sparse->pass->planner;
    const Indexer *indexer = sparse->indexer;
    size_t q_width = (size_t)indexer->heads * indexer->dim;
    size_t choice_width = indexer->top_blocks + 1;
    size_t score_count = (size_t)count * sparse->blocks;
    View weights = view_from(inputs->values, (size_t)first * inputs->stride + 2 * (size_t)indexer->dim);

    int block_rows = 0;
    Task *task = planner_add(planner, TASK_SCORE_BLOCKS, score_launch(sparse, count, &block_rows));
    task->reads = BUFFER_BIT(BUFFER_KV_CACHE);
    task->score_blocks =
        (ScoreBlocks){.rows = bind_rows(task, sparse, first, count),
                      .block_rows = block_rows,
                      .q = task_reads(task, view_from(sparse->q, first * q_width), count * q_width),
                      .head_weights = task_reads(task, weights, weights.elements),
                      .weight_stride = inputs->stride,
                      .scale = indexer->score_scale,
                      .scores = task_writes(task, scores, score_count),
                      .score_stride = sparse->blocks};

    int threads = ROUND_UP(CEIL_DIV(sparse->blocks, CHOOSE_THREAD_SCORES), WARP_THREADS);
    task = planner_add(planner, TASK_CHOOSE_BLOCKS,
                       (Launch){.grid.x = count, .threads = MAX(LEAST_THREADS, MIN(threads, MOST_THREADS))});
    task->choose_blocks = (ChooseBlocks){
        .rows = bind_rows(task, sparse, first, count),
        .scores = task_reads(task, scores, score_count),
        .score_stride = sparse->blocks,
        .choices = task_writes(task, view_from(sparse->choices, first * choice_width), count * choice_width)};
}

static void choose(Sparse *sparse, const GpuMatrix *q, const IndexerInputs *inputs) {
    const Pass *pass = sparse->pass;
    Planner *planner = pass->planner;
    sparse->q = planner_buffer(planner, BUFFER_INDEX_Q, pass->count, q->n);
    plan_gemm(planner, (GemmOp){.matrix = q, .input = inputs->q_latent, .y = sparse->q});

    /* The room does not depend on the positions, so that scratch measured at one serves all. */
    size_t most_blocks = limits_positions(&pass->plan->sizes.limits) / sparse->indexer->block_tokens;
    size_t room = MIN(pass->count * most_blocks, MAX(most_blocks, ROUND_SCORES));
    View scores = planner_buffer(planner, BUFFER_BLOCK_SCORES, 1, room);
    sparse->choices =
        planner_buffer(planner, BUFFER_CHOSEN_BLOCKS, pass->count, sparse->indexer->top_blocks + 1);
    int rounds = CEIL_DIV(pass->count, (int)(room / sparse->blocks));
    int rows = CEIL_DIV(pass->count, rounds);
    for (int first = 0; first < pass->count; first += rows)
        score_and_choose(sparse, inputs, scores, first, MIN(rows, pass->count - first));
}

static void add_merge(const Sparse *sparse, SparseAttention attention, View partials) {
    View out = sparse->op->out;
    Task *task = planner_add(
        sparse->pass->planner, TASK_SPARSE_MERGE,
        (Launch){.grid.x = attention.rows.count * attention.heads, .threads = MAX_LATENT_DIM / 4});
    attention.q = NULL;
    attention.choices = NULL;
    task_reads(task, partials, partials.elements);
    task_writes(task, out, out.elements);
    task->sparse_merge = attention;
}

/* Splits fill one wave. An invariant Gpu has none, since their number would depend on the rows. */
static void attend(const Sparse *sparse) {
    enum { BLOCKS_PER_SM = 3 };
    const Pass *pass = sparse->pass;
    const AttentionOp *op = sparse->op;
    const Gpu *gpu = pass->planner->gpu;
    int heads = op->kind->shape.heads;
    int tiles = pass->count * CEIL_DIV(heads, SPARSE_QUERIES);
    int wave = gpu->sms * gpu_resident_blocks(gpu, SPARSE_SHARED_BYTES, BLOCKS_PER_SM);
    int splits = gpu->invariant ? 1 : MAX(1, MIN(wave / tiles, SPARSE_MAX_SPLITS));
    View partials =
        planner_buffer(pass->planner, BUFFER_SPLIT_KV, (size_t)wave * SPARSE_QUERIES, sizeof(SparsePartial));
    Task *task = planner_add(pass->planner, TASK_SPARSE_ATTENTION,
                             (Launch){.grid = {.x = tiles, .y = splits},
                                      .threads = SPARSE_WARPS * WARP_THREADS,
                                      .shared_bytes = SPARSE_SHARED_BYTES});
    task->reads = BUFFER_BIT(BUFFER_KV_CACHE);
    View choices = sparse->choices;
    task->sparse_attention =
        (SparseAttention){.rows = bind_rows(task, sparse, 0, pass->count),
                          .choices = choices.elements ? task_reads(task, choices, choices.elements) : NULL,
                          .heads = heads,
                          .splits = splits,
                          .q = task_reads(task, op->q, (size_t)pass->count * op->q_stride),
                          .score_scale = op->score_scale,
                          .out = task_writes(task, op->out, (size_t)pass->count * op->q_stride),
                          .partials = task_writes(task, partials, partials.elements)};
    if (splits > 1) add_merge(sparse, task->sparse_attention, partials);
}

void plan_sparse_attention(const Pass *pass, const GpuLayer *layer, const AttentionOp *op,
                           const IndexerInputs *inputs) {
    const Indexer *indexer = layer->op->mla.indexer;
    Sparse sparse = {
        .pass = pass, .indexer = indexer, .op = op, .blocks = longest_context(pass) / indexer->block_tokens};
    pass_enter(pass, PART_INDEX);
    if (sparse.blocks > indexer->top_blocks) choose(&sparse, &layer->mla.indexer.q, inputs);
    pass_enter(pass, PART_ATTEND);
    attend(&sparse);
}
