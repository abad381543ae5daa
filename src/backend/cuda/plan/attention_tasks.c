#include "backend/cuda/plan/attention_tasks.h"

#include "backend/cuda/plan/gemm_tasks.h"

enum { INVARIANT_SPLITS = 32 };

/* As max_split_waves, for long chunks. */
enum { CONTIGUOUS_SPLIT_WAVES = 4 };

static void reads_cache(Task *task) {
    task->reads |= BUFFER_BIT(BUFFER_KV_CACHE) | BUFFER_BIT(BUFFER_PAGE_TABLES);
}

/* One launch over the paged KV cache, and the merge of its splits. */
typedef struct {
    TileChoice choice;
    const QueryTile *tiles;
    bool overlap;
    const TileSplit *work, *merges; /* as in PagedAttention and MergeSplits */
    Grid grid;                      /* without x */
    int merge_count, usual_splits;
} PagedLaunch;

static void add_merge(Planner *planner, PagedAttention attention, const PagedLaunch *paged, View partials,
                      View out, View lse) {
    PagedTile tile = PAGED_TILES[attention.tile];
    int warps = (tile.queries * tile.value_dim / MERGE_VALUES) << merge_team_shift(paged->usual_splits);
    Launch launch = launch_for_each(warps * WARP_THREADS, MERGE_WARPS * WARP_THREADS);
    launch.grid.y = attention.shape.kv_heads;
    launch.grid.z = paged->merge_count;
    /* Blocks beyond one wave would start late, and a block's later rounds cost less than that. */
    launch.grid.x =
        MIN(launch.grid.x, CEIL_DIV(MERGE_BLOCKS_PER_SM * planner->gpu->sms, launch.grid.y * launch.grid.z));
    int blocks = launch.grid.x * launch.grid.y * launch.grid.z;
    if (paged->merge_count > 1 && blocks > planner->gpu->sms && blocks <= 2 * planner->gpu->sms)
        gpu_limit_occupancy(planner->gpu, &launch, 2);
    Task *task = planner_add(planner, TASK_MERGE_SPLITS, launch);
    task->reads = task->early_reads = BUFFER_BIT(BUFFER_BATCH);
    attention.q = NULL;
    attention.work = paged->merges;
    task_reads(task, partials, partials.elements);
    attention.out = task_writes(task, out, out.elements);
    if (lse.data) task_writes(task, lse, lse.elements);
    task->merge_splits = (MergeSplits){.attention = attention, .splits = paged->usual_splits};
}

static TaskKind paged_task_kind(PagedTile tile) {
    if (!tile.wgmma) return TASK_PAGED_ATTENTION;
    return tile.key_dim == tile.value_dim ? TASK_PAGED_GQA_WGMMA : TASK_PAGED_LATENT_WGMMA;
}

/* The most that any launch writes. */
static size_t split_kv_bytes(const AttentionKind *attention) {
    size_t largest = 0;
    for (const TileChoice *choice = attention->tiles; choice < attention->tiles + TILE_KINDS; choice++) {
        PagedTile tile = PAGED_TILES[choice->id];
        largest = MAX(largest, (size_t)choice->wave * tile.queries * paged_partial_bytes(tile));
    }
    return largest * max_split_waves(&attention->shape) * attention->shape.kv_heads;
}

static void add_paged(Planner *planner, const AttentionOp *op, const PagedLaunch *paged, int rows) {
    const AttentionShape *shape = &op->kind->shape;
    PagedTile tile = PAGED_TILES[paged->choice.id];
    View out = op->out;
    out.elements = (size_t)rows * shape->heads * shape->value_dim;
    /* Any list of tiles may need a merge in another step, so all keep the room for it. */
    View partials = planner_buffer(planner, BUFFER_SPLIT_KV, 1, split_kv_bytes(op->kind));
    Launch launch = {.grid = paged->grid,
                     .threads = WARP_THREADS * tile.warps,
                     .shared_bytes = paged_shared_bytes(tile),
                     .cluster = tile.pair ? 2 : 0};
    launch.grid.x = tile.pair ? 2 : shape->kv_heads;
    Task *task = planner_add(planner, paged_task_kind(tile), launch);
    reads_cache(task);
    /* It also reads the records of earlier passes early. TASK_ROW_METADATA, which begins every pass, triggers
     * only once those are complete. */
    task->early_reads = BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_PAGE_TABLES);
    task->reads |= task->early_reads;
    task->paged_attention = (PagedAttention){
        .shape = *shape,
        .tiles = paged->tiles,
        .work = paged->work,
        .tile = paged->choice.id,
        .read_once = !paged->overlap,
        .q = task_reads(task, op->q,
                        (size_t)(rows - 1) * op->q_stride + (size_t)shape->heads * shape->key_dim),
        .q_stride = op->q_stride,
        .score_scale = op->score_scale,
        .window = op->window,
        .cache = op->cache,
        .slots = op->slots,
        .out = task_writes(task, op->out, out.elements),
        .lse = op->lse.data ? task_writes(task, op->lse, (size_t)rows * shape->heads) : NULL,
        .partials = task_writes(task, partials, partials.elements)};
    if (paged->merge_count) add_merge(planner, task->paged_attention, paged, partials, out, op->lse);
}

static void split_alike(PagedLaunch *paged, int tiles, int splits) {
    paged->grid = (Grid){.y = splits, .z = tiles};
    paged->merge_count = splits > 1 ? tiles : 0;
    paged->usual_splits = splits;
}

void plan_paged_attention(Planner *planner, const AttentionOp *op, const TileList *list, TileKind kind,
                          int rows, int context) {
    const SplitLists *lists = &list->splits[op->cache.group];
    PagedLaunch paged = {.choice = op->kind->tiles[kind], .tiles = list->tiles, .overlap = list->overlap};
    if (planner->gpu->invariant) {
        /* As many tiles at a time as there is room for their partial results. */
        int room = max_split_waves(&op->kind->shape) * paged.choice.wave;
        int splits = MAX(1, MIN(INVARIANT_SPLITS, paged.choice.wave / 4));
        for (int first = 0; first < list->count; first += room / splits) {
            paged.tiles = list->tiles + first;
            split_alike(&paged, MIN(room / splits, list->count - first), splits);
            add_paged(planner, op, &paged, rows);
        }
        return;
    }
    /* Splits without a stage would take the room in which the next kernels load their weights early. */
    int positions = PAGED_TILES[paged.choice.id].positions * share_ranks(op->kind->shape.share);
    int useful = context ? MIN(MAX_KV_SPLITS, CEIL_DIV(context, positions)) : MAX_KV_SPLITS;
    if (lists->work) {
        paged.work = lists->work;
        paged.merges = lists->merges;
        paged.grid.y = MIN(lists->work_count, useful * list->count);
        paged.merge_count = lists->merge_count;
        paged.usual_splits = MIN(lists->usual_splits, useful);
    } else {
        split_alike(&paged, list->count, MAX(1, MIN(useful, paged.choice.wave / list->count)));
    }
    add_paged(planner, op, &paged, rows);
}

static View gather_segment(Planner *planner, const AttentionOp *op, int slot, int first, int count) {
    View records = planner_buffer(planner, BUFFER_CONTEXT_KV, count,
                                  (size_t)op->kind->shape.kv_heads * op->cache.record_values);
    Task *task = planner_add(planner, TASK_GATHER_KV, launch_for_each((int)(records.elements / 8), 256));
    reads_cache(task);
    task->gather_kv = (GatherKv){.cache = op->cache,
                                 .slots = op->slots,
                                 .slot = slot,
                                 .kv_heads = op->kind->shape.kv_heads,
                                 .first = first,
                                 .count = count,
                                 .out = task_writes(task, records, records.elements)};
    return records;
}

/* Splits the tiles of the last wave where that shortens it, at a cost of so many positions for each round of
 * blocks. Tiles of very different lengths need no splits, since the shortest start last. */
static void split_last_wave(const Gpu *gpu, ContiguousAttention *attention) {
    enum { BLOCK_POSITIONS = 320, MAX_SPLITS = 8 };
    int tiles = attention->heads * CEIL_DIV(attention->rows, CONTIGUOUS_QUERIES);
    int left = tiles % gpu->sms;
    int positions = MIN(attention->count, (attention->position >> attention->share.shift) - attention->first);
    int least_cost = positions;
    attention->splits = 1;
    for (int splits = 2; splits <= MAX_SPLITS && left && positions >= attention->rows; splits++) {
        int rounds = CEIL_DIV(left * splits, gpu->sms);
        int cost = rounds * (positions / splits + BLOCK_POSITIONS);
        if (rounds > CONTIGUOUS_SPLIT_WAVES || cost >= least_cost) continue;
        least_cost = cost;
        attention->splits = splits;
    }
    attention->split_tiles = attention->splits > 1 ? left : 0;
    attention->whole_tiles = tiles - attention->split_tiles;
}

/* The blocks in flight share a band of few KV heads, whose keys and values then fit in L2. */
static Launch contiguous_launch(const Gpu *gpu, ContiguousAttention *attention) {
    enum { BAND_KV_HEADS = 4 };
    attention->band = MIN(attention->heads, BAND_KV_HEADS * attention->heads / attention->kv_heads);
    while (attention->heads % attention->band) attention->band--;
    split_last_wave(gpu, attention);
    Grid grid = {.x = attention->whole_tiles + attention->split_tiles * attention->splits};
    if (gpu->wgmma)
        return (Launch){.grid = grid,
                        .threads = CONTIGUOUS_WGMMA_THREADS,
                        .shared_bytes = contiguous_wgmma_shared_bytes(attention->dim)};
    return (Launch){
        .grid = grid, .threads = CONTIGUOUS_MMA_THREADS, .shared_bytes = CONTIGUOUS_MMA_SHARED_BYTES};
}

static void add_contiguous_merge(Planner *planner, ContiguousAttention attention, BufferSet results) {
    int vectors = attention.split_tiles * CONTIGUOUS_QUERIES * attention.dim / 8;
    Task *task = planner_add(planner, TASK_CONTIGUOUS_MERGE, launch_for_each(vectors, 256));
    task->reads = results | BUFFER_BIT(BUFFER_SPLIT_KV);
    task->writes = results;
    attention.q = attention.kv = attention.rope_key = NULL;
    task->contiguous_merge = attention;
}

static void attend_to_segment(Planner *planner, const AttentionOp *op, LongChunk chunk,
                              ContiguousAttention attention, View lse) {
    View records = gather_segment(planner, op, chunk.entry->slot, attention.first, attention.count);
    View kv = records;
    if (chunk.kv_b) {
        kv = planner_buffer(planner, BUFFER_EXPANDED_KV, attention.count, chunk.kv_b->n);
        plan_gemm(
            planner,
            (GemmOp){.matrix = chunk.kv_b,
                     .input = {.x = records, .rows = attention.count, .stride = op->kind->shape.key_dim},
                     .y = kv});
    }
    bool wgmma = planner->gpu->wgmma;
    size_t partial_rows = (size_t)CONTIGUOUS_SPLIT_WAVES * planner->gpu->sms * CONTIGUOUS_QUERIES;
    View partials =
        planner_buffer(planner, BUFFER_SPLIT_KV, partial_rows, attention.dim * sizeof(Bf16) + sizeof(float));
    Task *task = planner_add(planner, wgmma ? TASK_CONTIGUOUS_WGMMA : TASK_CONTIGUOUS_MMA,
                             contiguous_launch(planner->gpu, &attention));
    size_t width = (size_t)attention.heads * attention.dim;
    void *(*touch)(Task *, View, size_t) = attention.resumes ? task_updates : task_writes;
    attention.q = task_reads(task, view_from(op->q, (size_t)chunk.row * op->q_stride),
                             (size_t)(attention.rows - 1) * op->q_stride + width);
    attention.kv = task_reads(task, kv, kv.elements);
    attention.out = touch(task, view_from(op->out, chunk.row * width), attention.rows * width);
    attention.lse = touch(task, lse, lse.elements);
    attention.partial_lse = task_writes(task, partials, partials.elements);
    attention.partials = (Bf16 *)view_from(partials, partial_rows * sizeof(float)).data;
    if (chunk.kv_b) {
        attention.rope_key =
            task_reads(task, view_from(records, chunk.kv_b->k), records.elements - chunk.kv_b->k);
        attention.rope_key_stride = op->kind->shape.key_dim;
    }
    *(wgmma ? &task->contiguous_wgmma : &task->contiguous_mma) = attention;
    if (attention.split_tiles)
        add_contiguous_merge(planner, attention, BUFFER_BIT(op->out.id) | BUFFER_BIT(lse.id));
}

void plan_long_chunk(Planner *planner, const AttentionOp *op, LongChunk chunk) {
    const AttentionShape *shape = &op->kind->shape;
    const Entry *entry = chunk.entry;
    ContiguousAttention attention = {.heads = shape->heads,
                                     .kv_heads = chunk.kv_b ? shape->heads : shape->kv_heads,
                                     .dim = chunk.kv_b ? op->q_stride / shape->heads : shape->key_dim,
                                     .score_scale = op->score_scale,
                                     .window = op->window,
                                     .q_stride = op->q_stride,
                                     .rows = entry->rows,
                                     .position = entry->position,
                                     .share = shape->share,
                                     .first = op->window ? MAX(0, entry->position - op->window + 1) : 0};
    View lse = op->lse.data ? view_from(op->lse, (size_t)chunk.row * shape->heads)
                            : planner_buffer(planner, BUFFER_LSE, entry->rows, shape->heads);
    int end = share_last(shape->share, entry->position + entry->rows - 1) + 1;
    for (; attention.first < end; attention.first += attention.count) {
        attention.count = MIN(chunk.segment_positions, end - attention.first);
        attend_to_segment(planner, op, chunk, attention, lse);
        attention.resumes = true;
    }
}
