/* A tile is some queries that read the same keys: some rows of one slot, times some heads of one KV head. It
 * goes through each span of the cache with a running softmax, a chunk at a time, and the spans' results are
 * merged in order. When there are too few tiles for the threads, a task is a run of spans.
 *
 * Spans and chunks start at fixed positions, so a query sums in the same order however the work is divided.
 *
 * A row that an indexer has chosen blocks for is alone in its tiles. Those count positions among the chosen
 * ones, and gather each chunk's vectors.
 */
#include "backend/cpu/attention.h"

#include <math.h>

#include "backend/cpu/cache_codes.h"
#include "backend/cpu/indexer.h"
#include "base/memory.h"

enum {
    TILE_QUERIES = 48,
    CHUNK = 128,
    CHUNK_PAGES = CHUNK / PAGE_TOKENS,
    SPAN = 512,
    TILES_PER_THREAD = 4,   /* with so many, threads finish together without dividing any */
    RUNS_PER_THREAD = 8,    /* and no more, since nothing prefetches the start of a run */
    SPANS_BYTES = 16 << 20, /* for the results of spans in runs */
};

/* A query's softmax over some positions is a row of floats: the sum of values times exp(score - peak), and
 * then these. The padding keeps rows on cache lines. */
enum { PEAK, TOTAL, SOFTMAX_EXTRA = 16 };

/* A thread's scratch memory. Query q is row q / heads and head q % heads of the tile. */
typedef struct {
    float scores[TILE_QUERIES][CHUNK];
    float vectors[]; /* the queries [TILE_QUERIES][key_dim], two softmaxes for each, and gathered pages */
} ThreadScratch;

typedef struct {
    const Context *context;
    const Attention *attention;
    const Pass *pass;
    Floats queries, out;
    Floats lse;                 /* with a split cache */
    int tile_heads, head_tiles; /* the tiles that the heads of one KV head make */
    int row_tiles, starts[PASS_ROWS + 1];
    int spans, tile_queries; /* the most of any tile */
    int runs;                /* into which each tile's spans are divided */
} Job;

typedef struct {
    const Row *rows;
    int first_row, row_count, first_head, heads, kv_head;
    int first, end;    /* the positions that it reads; the first starts a page */
    const int *blocks; /* that its row attends to, or NULL for all */
    Floats queries;
} Tile;

static size_t softmax_floats(const Attention *attention) { return attention->value_dim + SOFTMAX_EXTRA; }

static size_t query_floats(const Attention *attention) {
    return TILE_QUERIES * (attention->key_dim + 2 * softmax_floats(attention));
}

void attention_plan(Context *context, const Attention *attention) {
    size_t copies = has_8_bit_cache(context) || attention->indexer ? CHUNK * attention->key_dim : 0;
    need_worker_bytes(context, sizeof(ThreadScratch) + sizeof(float) * (query_floats(attention) + copies));
    need_work_bytes(context, ATTENTION_BUFFER, SPANS_BYTES);
    if (context->program->cache_share.shift)
        need_work(context, SHARES_LSE, (size_t)context->program->ranks * attention->heads);
}

/* [rows][heads]: the log-sum-exp of the scores of a rank's positions. */
static Floats lse_of_rank(const Context *context, const Attention *attention, int rank, int rows) {
    float *all = context->work[SHARES_LSE];
    return (Floats){all + (size_t)rank * rows * attention->heads, attention->heads, rows};
}

static uint8_t *plane_at(const Context *context, const Attention *attention, int slot, int position,
                         int plane) {
    return slots_page(&context->slots, slot, attention->cache, position) +
           cache_value_bytes(context) * plane * PAGE_TOKENS * attention->key_dim;
}

static uint16_t *scale_at(const Context *context, const Attention *attention, int slot, int position,
                          int plane) {
    uint8_t *page = slots_page(&context->slots, slot, attention->cache, position);
    return (uint16_t *)(page + (size_t)PAGE_TOKENS * context->program->cache_width) + plane * PAGE_TOKENS +
           position % PAGE_TOKENS;
}

static float fp8_scale(const Context *context, float scale) {
    return context->limits.cache_type == CACHE_FP8 ? scale : 1;
}

void attention_transform(const Context *context, float *x, int count) {
    if (context->limits.cache_type == CACHE_INT8) hadamard_transform(x, count);
}

static void store_codes(const Context *context, const Attention *attention, Row row, int plane,
                        const float *x) {
    bool transposed = plane < attention->value_plane;
    int step = transposed ? PAGE_TOKENS : 1;
    uint8_t *codes = plane_at(context, attention, row.slot, row.position, plane) +
                     (size_t)(row.position % PAGE_TOKENS) * (transposed ? 1 : attention->key_dim);
    if (context->limits.cache_type == CACHE_FP8) {
        fp8_store(x, transposed ? attention->k_scale : attention->v_scale, attention->key_dim, codes, step);
        return;
    }
    uint16_t *scale = scale_at(context, attention, row.slot, row.position, plane);
    int first = attention->value_dim, rotary = attention->key_dim - first;
    scale[0] = int8_store(x, first, codes, step);
    if (rotary) scale[PAGE_TOKENS] = int8_store(x + first, rotary, codes + first, step);
}

static inline void store_column(uint8_t *to, const void *from, int count, size_t value_bytes) {
    for (int d = 0; d < count; d++)
        memcpy(to + d * PAGE_TOKENS * value_bytes, (const uint8_t *)from + d * value_bytes, value_bytes);
}

void attention_store(const Context *context, const Attention *attention, Row row, int plane, const float *x) {
    const Kernels *kernels = context->kernels;
    if (!share_holds(context->program->cache_share, row.position)) return;
    int record = share_last(context->program->cache_share, row.position);
    if (has_8_bit_cache(context)) {
        store_codes(context, attention, (Row){row.slot, record}, plane, x);
        return;
    }
    uint8_t *page = plane_at(context, attention, row.slot, record, plane);
    size_t offset = record % PAGE_TOKENS * cache_value_bytes(context);
    if (plane >= attention->value_plane) {
        kernels->store(x, attention->key_dim, page + offset * attention->key_dim);
        return;
    }
    float stored[MAX_HEAD_DIM];
    CHECK(attention->key_dim <= MAX_HEAD_DIM);
    kernels->store(x, attention->key_dim, stored);
    if (kernels->value_bytes == sizeof(float))
        store_column(page + offset, stored, attention->key_dim, sizeof(float));
    else
        store_column(page + offset, stored, attention->key_dim, sizeof(uint16_t));
}

static int first_visible(const Job *job, int position) {
    int window = job->context->program->windows[job->attention->cache.group];
    return window > 0 ? MAX(position - window + 1, 0) : 0;
}

static int end_visible(const Job *job, int position) {
    if (job->attention->indexer) return indexer_visible(job->attention->indexer, position);
    return share_last(job->context->program->cache_share, position) + 1;
}

static bool is_sparse(const Job *job, int position) {
    return job->attention->indexer && end_visible(job, position) <= position;
}

static int spans_between(int first, int end) { return (end - 1) / SPAN - first / SPAN + 1; }

static Tile tile_at(const Job *job, int index) {
    int sharing = job->attention->heads / job->attention->kv_heads;
    /* Later rows see more, and the longest tasks should start first. */
    int row_tile = job->row_tiles - 1 - index % job->row_tiles, head_tile = index / job->row_tiles;
    int first_row = job->starts[row_tile], skipped = head_tile % job->head_tiles * job->tile_heads;
    Tile tile = {.rows = job->pass->rows + first_row,
                 .first_row = first_row,
                 .row_count = job->starts[row_tile + 1] - first_row,
                 .heads = MIN(job->tile_heads, sharing - skipped),
                 .kv_head = head_tile / job->head_tiles};
    tile.first_head = tile.kv_head * sharing + skipped;
    tile.first = first_visible(job, tile.rows->position) / PAGE_TOKENS * PAGE_TOKENS;
    tile.end = end_visible(job, tile.rows[tile.row_count - 1].position);
    if (is_sparse(job, tile.rows->position))
        tile.blocks = indexer_blocks(job->context, job->attention->indexer, first_row);
    tile.queries = (Floats){NULL, job->attention->key_dim, tile.row_count * tile.heads};
    return tile;
}

/* Query q's part of `all`, whose rows are [heads][width]. */
static float *head_of(const Tile *tile, Floats all, int q, int width) {
    return floats_row(all, tile->first_row + q / tile->heads) + (tile->first_head + q % tile->heads) * width;
}

static void scale_into(float *out, const float *x, float scale, int count) {
    for (int i = 0; i < count; i++) out[i] = x[i] * scale;
}

static void load_queries(const Job *job, Tile *tile, ThreadScratch *local) {
    int key_dim = job->attention->key_dim;
    float scale = job->attention->score_scale * fp8_scale(job->context, job->attention->k_scale);
    tile->queries.data = local->vectors;
    for (int q = 0; q < tile->queries.rows; q++)
        scale_into(floats_row(tile->queries, q), head_of(tile, job->queries, q, key_dim), scale, key_dim);
}

/* The pages of a chunk. Those past the tile's end repeat its last. */
static void locate(const Job *job, const Tile *tile, int first, int plane, const void *pages[CHUNK_PAGES]) {
    for (int i = 0; i < CHUNK_PAGES; i++)
        pages[i] = plane_at(job->context, job->attention, tile->rows->slot,
                            MIN(first + i * PAGE_TOKENS, tile->end - 1), plane + tile->kv_head);
}

/* Copies `count` vectors of a page's plane, from `position` on, in the kernels' own type. A transposed plane
 * is copied whole. */
static void copy_vectors(const Job *job, int slot, int position, int plane, int count, uint8_t *out) {
    const Context *context = job->context;
    const Attention *attention = job->attention;
    const Kernels *kernels = context->kernels;
    size_t dim = attention->key_dim, bytes = kernels->value_bytes;
    bool transposed = plane < attention->value_plane;
    int values = (transposed ? PAGE_TOKENS : count) * attention->key_dim;
    const uint8_t *from = plane_at(context, attention, slot, position, plane) +
                          position % PAGE_TOKENS * dim * cache_value_bytes(context);
    if (context->limits.cache_type == CACHE_WIDE) memcpy(out, from, values * bytes);
    if (context->limits.cache_type == CACHE_FP8) fp8_widen(kernels, from, values, out);
    if (context->limits.cache_type != CACHE_INT8) return;

    const uint16_t *scales = scale_at(context, attention, slot, position, plane);
    for (int at = 0; transposed && at < values; at += PAGE_TOKENS)
        int8_widen(kernels, from + at, PAGE_TOKENS, scales, 1, out + at * bytes);
    int first = attention->value_dim, rotary = attention->key_dim - first;
    for (int i = 0; !transposed && i < count; i++, from += dim, out += dim * bytes) {
        int8_widen(kernels, from, first, scales + i, 0, out);
        if (rotary)
            int8_widen(kernels, from + first, rotary, scales + PAGE_TOKENS + i, 0, out + first * bytes);
    }
}

/* Copies a chunk's vectors into pages of the thread's own: those that an indexer chose, or those of an 8-bit
 * cache, which the kernels cannot read. */
static void gather(const Job *job, const Tile *tile, int first, int end, int plane, ThreadScratch *local,
                   const void *pages[CHUNK_PAGES]) {
    const Attention *attention = job->attention;
    int run = tile->blocks ? attention->indexer->block_tokens : PAGE_TOKENS;
    size_t bytes = job->context->kernels->value_bytes * attention->key_dim;
    uint8_t *copy = (uint8_t *)(local->vectors + query_floats(attention));
    for (int i = first; i < end; i += run)
        copy_vectors(job, tile->rows->slot, tile->blocks ? tile->blocks[i / run] * run : i,
                     plane + tile->kv_head, MIN(run, end - i), copy + (i - first) * bytes);
    for (int i = 0; i < CHUNK_PAGES; i++) pages[i] = copy + i * PAGE_TOKENS * bytes;
}

/* Turns a query's scores from `low` to `high` into weights, and the rest of `count` into zeros. */
static void soften(const Job *job, float *scores, int low, int high, int count, float *softmax) {
    const Kernels *kernels = job->context->kernels;
    float *state = softmax + job->attention->value_dim;
    for (int i = 0; i < MIN(low, count); i++) scores[i] = 0;
    for (int i = MAX(high, 0); i < count; i++) scores[i] = 0;
    if (low >= high) return;
    float peak = kernels->largest(scores + low, high - low);
    if (peak > state[PEAK]) {
        if (state[TOTAL] != 0) {
            float shrink = expf(state[PEAK] - peak);
            scale_into(softmax, softmax, shrink, job->attention->value_dim);
            state[TOTAL] *= shrink;
        }
        state[PEAK] = peak;
    }
    state[TOTAL] += kernels->exp_sum(scores + low, high - low, state[PEAK], scores + low);
}

static void attend_chunk(const Job *job, const Tile *tile, int first, int end, ThreadScratch *local,
                         Floats softmaxes) {
    const Kernels *kernels = job->context->kernels;
    const Attention *attention = job->attention;
    const void *keys[CHUNK_PAGES], *values[CHUNK_PAGES], *next_keys[CHUNK_PAGES];
    bool gathers = tile->blocks || has_8_bit_cache(job->context);
    if (gathers) {
        gather(job, tile, first, end, 0, local, keys);
        for (int i = 0; i < CHUNK_PAGES; i++) values[i] = next_keys[i] = keys[i];
    } else {
        locate(job, tile, first, 0, keys);
        locate(job, tile, first, attention->value_plane, values);
        locate(job, tile, end, 0, next_keys);
    }
    Floats scores = {local->scores[0], CHUNK, tile->queries.rows};
    int count = end - first, key_dim = attention->key_dim;
    (attention->value_plane > 0 ? kernels->dots_across : kernels->dots)(
        tile->queries, (Stored){keys, values, count, key_dim, key_dim}, scores);
    for (int r = 0; r < tile->row_count; r++) {
        int position = tile->rows[r].position;
        int low = MAX(first_visible(job, position) - first, 0);
        int high = MIN(end_visible(job, position) - first, count);
        for (int q = r * tile->heads; q < (r + 1) * tile->heads; q++)
            soften(job, local->scores[q], low, high, count, floats_row(softmaxes, q));
    }
    if (gathers && attention->value_plane)
        gather(job, tile, first, end, attention->value_plane, local, values);
    kernels->mix(scores, (Stored){values, next_keys, count, attention->value_dim, key_dim}, softmaxes);
}

/* `span` counts from the tile's first. */
static void attend_span(const Job *job, const Tile *tile, int span, ThreadScratch *local, Floats softmaxes) {
    memset(softmaxes.data, 0, sizeof(float) * softmaxes.rows * softmaxes.stride);
    for (int q = 0; q < softmaxes.rows; q++)
        floats_row(softmaxes, q)[job->attention->value_dim + PEAK] = -INFINITY;
    int start = (tile->first / SPAN + span) * SPAN, end = MIN(start + SPAN, tile->end);
    for (int first = MAX(start, tile->first), next; first < end; first = next) {
        next = MIN(ROUND_UP(first + 1, CHUNK), end);
        attend_chunk(job, tile, first, next, local, softmaxes);
    }
}

/* A span of which a query saw nothing changes no bit, as it would be absent if the query were alone. */
static void merge(Floats into, Floats from, int value_dim) {
    for (int q = 0; q < into.rows; q++) {
        float *restrict sums = floats_row(into, q), *state = sums + value_dim;
        const float *more = floats_row(from, q), *other = more + value_dim;
        if (other[TOTAL] == 0) continue;
        float peak = MAX(state[PEAK], other[PEAK]);
        float kept = expf(state[PEAK] - peak), added = expf(other[PEAK] - peak);
        for (int d = 0; d < value_dim; d++) sums[d] = sums[d] * kept + more[d] * added;
        state[TOTAL] = state[TOTAL] * kept + other[TOTAL] * added;
        state[PEAK] = peak;
    }
}

static void finish(const Job *job, const Tile *tile, Floats softmaxes) {
    int value_dim = job->attention->value_dim;
    float scale = fp8_scale(job->context, job->attention->v_scale);
    for (int q = 0; q < softmaxes.rows; q++) {
        const float *sums = floats_row(softmaxes, q), *state = sums + value_dim;
        float factor = state[TOTAL] == 0 ? 0 : scale / state[TOTAL]; /* a rank may hold no position yet */
        scale_into(head_of(tile, job->out, q, value_dim), sums, factor, value_dim);
        if (job->lse.data) *head_of(tile, job->lse, q, 1) = state[PEAK] + logf(state[TOTAL]);
    }
}

static void run_tile(void *argument, int index, int worker) {
    const Job *job = argument;
    ThreadScratch *local = worker_memory(job->context, worker);
    Tile tile = tile_at(job, index);
    load_queries(job, &tile, local);
    Floats all = {floats_row(tile.queries, TILE_QUERIES), softmax_floats(job->attention), tile.queries.rows};
    Floats one = {floats_row(all, TILE_QUERIES), all.stride, all.rows};
    attend_span(job, &tile, 0, local, all);
    for (int span = 1; span < spans_between(tile.first, tile.end); span++) {
        attend_span(job, &tile, span, local, one);
        merge(all, one, job->attention->value_dim);
    }
    finish(job, &tile, all);
}

static Floats span_results(const Job *job, const Tile *tile, int index, int span) {
    Floats all = work_floats(job->context, ATTENTION_BUFFER, softmax_floats(job->attention), 0);
    return (Floats){floats_row(all, (index * job->spans + span) * job->tile_queries), all.stride,
                    tile->queries.rows};
}

static void run_spans(void *argument, int task, int worker) {
    const Job *job = argument;
    ThreadScratch *local = worker_memory(job->context, worker);
    int index = task / job->runs, run = task % job->runs;
    Tile tile = tile_at(job, index);
    int spans = spans_between(tile.first, tile.end);
    load_queries(job, &tile, local);
    for (int span = spans * run / job->runs; span < spans * (run + 1) / job->runs; span++)
        attend_span(job, &tile, span, local, span_results(job, &tile, index, span));
}

static void merge_spans(void *argument, int index) {
    const Job *job = argument;
    Tile tile = tile_at(job, index);
    Floats all = span_results(job, &tile, index, 0);
    for (int span = 1; span < spans_between(tile.first, tile.end); span++)
        merge(all, span_results(job, &tile, index, span), job->attention->value_dim);
    finish(job, &tile, all);
}

/* Returns the number of tiles. Heads that share keys stay together, unless a tile cannot hold them or threads
 * would go without. */
static int make_tiles(Job *job, int threads) {
    const Row *rows = job->pass->rows;
    int count = job->pass->count, kv_heads = job->attention->kv_heads,
        sharing = job->attention->heads / kv_heads;
    int spans = spans_between(first_visible(job, rows->position), end_visible(job, rows->position));
    int splits = MAX(CEIL_DIV(sharing, TILE_QUERIES), CEIL_DIV(threads, count * kv_heads * spans));
    job->tile_heads = CEIL_DIV(sharing, splits);
    job->head_tiles = CEIL_DIV(sharing, job->tile_heads);
    int tile_rows = TILE_QUERIES / job->tile_heads;
    for (int r = 0; r < count; r++)
        if (r == 0 || rows[r].slot != rows[r - 1].slot || r - job->starts[job->row_tiles - 1] == tile_rows ||
            is_sparse(job, rows[r].position))
            job->starts[job->row_tiles++] = r;
    job->starts[job->row_tiles] = count;
    for (int index = 0; index < job->row_tiles; index++) {
        Tile tile = tile_at(job, index);
        job->spans = MAX(job->spans, spans_between(tile.first, tile.end));
        job->tile_queries = MAX(job->tile_queries, tile.queries.rows);
    }
    return job->row_tiles * job->head_tiles * kv_heads;
}

void attention_run(const Context *context, const Attention *attention, const Pass *pass, Floats queries,
                   Floats out) {
    Job job = {.context = context, .attention = attention, .pass = pass, .queries = queries, .out = out};
    if (context->program->cache_share.shift)
        job.lse = lse_of_rank(context, attention, context->program->rank, pass->count);
    int threads = pool_threads(context->pool), tiles = make_tiles(&job, threads);
    size_t tile_floats = softmax_floats(attention) * job.tile_queries * job.spans;
    if (job.spans == 1 || threads == 1 || tiles >= TILES_PER_THREAD * threads ||
        tiles * tile_floats * sizeof(float) > SPANS_BYTES) {
        pool_run(context->pool, tiles, run_tile, &job);
        return;
    }
    job.runs = MIN(job.spans, CEIL_DIV(RUNS_PER_THREAD * threads, MAX(tiles, 1)));
    pool_run_ranges(context->pool, tiles * job.runs, run_spans, &job);
    for_each_row(context, tiles, tile_floats, merge_spans, &job);
}

/* Each rank weights its results by its share of the softmax, which leaves a plain sum. */
void attention_merge_shares(const Context *context, const Attention *attention, Floats results, int width) {
    int ranks = context->program->ranks, own = context->program->rank;
    size_t queries = (size_t)results.rows * attention->heads;
    float *lse = context->work[SHARES_LSE];
    for (int rank = 0; rank < ranks; rank++)
        if (rank != own) memset(lse + rank * queries, 0, queries * sizeof *lse);
    reducer_sum(context->reducer, lse, ranks * queries);
    for (size_t q = 0; q < queries; q++) {
        float peak = -INFINITY, total = 0;
        for (int rank = 0; rank < ranks; rank++) peak = MAX(peak, lse[rank * queries + q]);
        for (int rank = 0; rank < ranks; rank++) total += expf(lse[rank * queries + q] - peak);
        float *values = results.data + q * width;
        scale_into(values, values, expf(lse[own * queries + q] - peak) / total, width);
    }
    reducer_sum(context->reducer, results.data, queries * width);
}
