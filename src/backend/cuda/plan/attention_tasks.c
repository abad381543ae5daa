#include "backend/cuda/plan/attention_tasks.h"

#include "backend/cuda/plan/gemm_tasks.h"

enum { INVARIANT_SPLITS = 32 };

/* The blocks whose partial results BUFFER_SPLIT_KV has room for. */
static int max_split_blocks(const Gpu *gpu) { return MAX_PAGED_BLOCKS_PER_SM * gpu->sms; }

static size_t split_kv_bytes(const Gpu *gpu) {
    int largest = 0;
    for (size_t i = 0; i < COUNT_OF(PAGED_TILES); i++)
        largest = MAX(largest, PAGED_TILES[i].queries * paged_partial_bytes(PAGED_TILES[i]));
    return (size_t)max_split_blocks(gpu) * largest;
}

static void reads_cache(Task *task) {
    task->reads |= BUFFER_BIT(BUFFER_KV_CACHE) | BUFFER_BIT(BUFFER_PAGE_TABLES);
}

static void add_merge(Planner *planner, PagedAttention attention, Grid grid, View partials, View out) {
    PagedTile tile = PAGED_TILES[attention.tile];
    int shift = 0;
    while (MERGE_SPLITS_PER_THREAD << shift < grid.z) shift++;
    Launch launch = launch_for_each((tile.queries * tile.value_dim / 8) << shift, MERGE_THREADS);
    launch.grid.y = grid.y;
    launch.grid.z = grid.x;
    Task *task = planner_add(planner, TASK_MERGE_SPLITS, launch);
    task->reads = task->early_reads = BUFFER_BIT(BUFFER_BATCH);
    attention.q = NULL;
    task_reads(task, partials, (size_t)grid.x * grid.y * grid.z * tile.queries * paged_partial_bytes(tile));
    attention.out = task_writes(task, out, out.elements);
    task->merge_splits = (MergeSplits){.attention = attention, .splits = grid.z, .shift = shift};
}

static void add_splits(Planner *planner, const AttentionOp *op, TileList list, PagedTileId id, int rows,
                       int splits) {
    const AttentionShape *shape = &op->shape;
    PagedTile tile = PAGED_TILES[id];
    View out = op->out;
    out.elements = (size_t)rows * shape->heads * shape->value_dim;
    CHECK(out.elements <= op->out.elements);
    View written =
        splits > 1 ? planner_buffer(planner, BUFFER_SPLIT_KV, 1, split_kv_bytes(planner->gpu)) : out;
    Launch launch = {.grid = {.x = list.count, .y = shape->kv_heads, .z = splits},
                     .threads = WARP_THREADS * tile.warps,
                     .shared_bytes = paged_shared_bytes(tile)};
    Task *task = planner_add(planner, TASK_PAGED_ATTENTION, launch);
    reads_cache(task);
    /* It also reads the records of earlier passes early. TASK_ROW_METADATA, which begins every pass, triggers
     * only once those are complete. */
    task->early_reads = BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_PAGE_TABLES);
    task->reads |= task->early_reads;
    void *results = task_writes(task, written, written.elements);
    task->paged_attention = (PagedAttention){
        .shape = *shape,
        .tiles = list.tiles,
        .tile = id,
        .read_once = !list.overlap,
        .q = task_reads(task, op->q,
                        (size_t)(rows - 1) * op->q_stride + (size_t)shape->heads * shape->key_dim),
        .q_stride = op->q_stride,
        .score_scale = op->score_scale,
        .window = op->window,
        .cache = op->cache,
        .slots = op->slots,
        .out = splits > 1 ? NULL : results,
        .partials = splits > 1 ? results : NULL};
    if (splits > 1) add_merge(planner, task->paged_attention, launch.grid, written, out);
}

void plan_paged_attention(Planner *planner, const AttentionOp *op, TileList list, TileKind kind, int rows,
                          int context) {
    const Gpu *gpu = planner->gpu;
    PagedTileId tile = choose_paged_tile(gpu, &op->shape, kind);
    if (gpu->invariant) {
        /* As many tiles at a time as there is room for their partial results. */
        int room = max_split_blocks(gpu) / op->shape.kv_heads;
        int splits = MAX(1, MIN(INVARIANT_SPLITS, room / 4));
        int at_once = MAX(1, room / splits);
        for (int first = 0; first < list.count; first += at_once) {
            TileList some = {.tiles = list.tiles + first,
                             .count = MIN(at_once, list.count - first),
                             .overlap = list.overlap};
            add_splits(planner, op, some, tile, rows, splits);
        }
        return;
    }
    /* One wave. Splits without a stage would take the room in which the next kernels load their weights
     * early. */
    int wave = gpu->sms * paged_blocks_per_sm(gpu, &op->shape, kind);
    int useful = context ? MIN(MAX_KV_SPLITS, CEIL_DIV(context, PAGED_TILES[tile].positions)) : MAX_KV_SPLITS;
    add_splits(planner, op, list, tile, rows, MAX(1, MIN(useful, wave / (list.count * op->shape.kv_heads))));
}

static View gather_segment(Planner *planner, const AttentionOp *op, int slot, int first, int count) {
    View records = planner_buffer(planner, BUFFER_CONTEXT_KV, count,
                                  (size_t)op->shape.kv_heads * op->cache.record_values);
    Task *task = planner_add(planner, TASK_GATHER_KV, launch_for_each((int)(records.elements / 8), 256));
    reads_cache(task);
    task->gather_kv = (GatherKv){.cache = op->cache,
                                 .slots = op->slots,
                                 .slot = slot,
                                 .kv_heads = op->shape.kv_heads,
                                 .first = first,
                                 .count = count,
                                 .out = task_writes(task, records, records.elements)};
    return records;
}

/* The blocks in flight share a band of few KV heads, whose keys and values then fit in L2. */
static Launch contiguous_launch(const Gpu *gpu, const ContiguousAttention *attention) {
    enum { BAND_KV_HEADS = 4 };
    int band = MIN(attention->heads, BAND_KV_HEADS * attention->heads / attention->kv_heads);
    while (attention->heads % band) band--;
    Grid grid = {.x = band, .y = CEIL_DIV(attention->rows, CONTIGUOUS_QUERIES), .z = attention->heads / band};
    if (gpu->wgmma)
        return (Launch){.grid = grid,
                        .threads = CONTIGUOUS_WGMMA_THREADS,
                        .shared_bytes = contiguous_wgmma_shared_bytes(attention->dim)};
    return (Launch){
        .grid = grid, .threads = CONTIGUOUS_MMA_THREADS, .shared_bytes = CONTIGUOUS_MMA_SHARED_BYTES};
}

static void attend_to_segment(Planner *planner, const AttentionOp *op, LongChunk chunk,
                              ContiguousAttention attention, View lse) {
    View records = gather_segment(planner, op, chunk.entry->slot, attention.first, attention.count);
    View kv = records;
    if (chunk.kv_b) {
        kv = planner_buffer(planner, BUFFER_EXPANDED_KV, attention.count, chunk.kv_b->n);
        plan_gemm(planner,
                  (GemmOp){.matrix = chunk.kv_b,
                           .input = {.x = records, .rows = attention.count, .stride = op->shape.key_dim},
                           .y = kv});
    }
    bool wgmma = planner->gpu->wgmma;
    Task *task = planner_add(planner, wgmma ? TASK_CONTIGUOUS_WGMMA : TASK_CONTIGUOUS_MMA,
                             contiguous_launch(planner->gpu, &attention));
    size_t width = (size_t)attention.heads * attention.dim;
    void *(*touch)(Task *, View, size_t) = attention.resumes ? task_updates : task_writes;
    attention.q = task_reads(task, view_from(op->q, (size_t)chunk.row * op->q_stride),
                             (size_t)(attention.rows - 1) * op->q_stride + width);
    attention.kv = task_reads(task, kv, kv.elements);
    attention.out = touch(task, view_from(op->out, chunk.row * width), attention.rows * width);
    attention.lse = touch(task, lse, lse.elements);
    if (chunk.kv_b) {
        attention.rope_key =
            task_reads(task, view_from(records, chunk.kv_b->k), records.elements - chunk.kv_b->k);
        attention.rope_key_stride = op->shape.key_dim;
    }
    *(wgmma ? &task->contiguous_wgmma : &task->contiguous_mma) = attention;
}

void plan_long_chunk(Planner *planner, const AttentionOp *op, LongChunk chunk) {
    const AttentionShape *shape = &op->shape;
    const Entry *entry = chunk.entry;
    ContiguousAttention attention = {.heads = shape->heads,
                                     .kv_heads = chunk.kv_b ? shape->heads : shape->kv_heads,
                                     .dim = chunk.kv_b ? op->q_stride / shape->heads : shape->key_dim,
                                     .score_scale = op->score_scale,
                                     .window = op->window,
                                     .q_stride = op->q_stride,
                                     .rows = entry->rows,
                                     .position = entry->position,
                                     .first = op->window ? MAX(0, entry->position - op->window + 1) : 0};
    View lse = planner_buffer(planner, BUFFER_LSE, entry->rows, shape->heads);
    for (int end = entry->position + entry->rows; attention.first < end; attention.first += attention.count) {
        attention.count = MIN(chunk.segment_positions, end - attention.first);
        attend_to_segment(planner, op, chunk, attention, lse);
        attention.resumes = true;
    }
}
