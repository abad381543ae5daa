/* A task takes a tile of queries that read the same keys (some rows of one slot, times some heads of one KV
 * head) through the cache with a running softmax. Chunks of the cache start at multiples of CHUNK, so a query
 * sums in the same order whatever tile it is in. */
#include "backend/cpu/attention.h"

#include <math.h>

#include "base/memory.h"

enum { TILE_QUERIES = 48, CHUNK = 64 };

/* A thread's scratch memory. Query q is row q / heads and head q % heads of the tile. */
typedef struct {
    float peak[TILE_QUERIES], total[TILE_QUERIES]; /* the largest score, and the sum of exp(score - peak) */
    float scores[TILE_QUERIES][CHUNK];
    const void *keys[CHUNK], *values[CHUNK];
    float vectors[]; /* the queries [TILE_QUERIES][key_dim], then the sums [TILE_QUERIES][value_dim] */
} Desk;

typedef struct {
    const Context *context;
    const Attention *attention;
    const Pass *pass;
    Floats queries, out;
    int tile_heads, head_tiles; /* the tiles that the heads of one KV head make */
    int row_tiles, starts[PASS_ROWS + 1];
} Job;

typedef struct {
    const Row *rows;
    int row_count, heads, kv_head;
    Floats queries, sums;
} Tile;

void attention_plan(Context *context, const Attention *attention) {
    need_worker_bytes(context, sizeof(Desk) + sizeof(float) * TILE_QUERIES *
                                                  (attention->key_dim + attention->value_dim));
}

static size_t vector_bytes(const Context *context, const Attention *attention) {
    return attention->key_dim * context->kernels->value_bytes;
}

void attention_store(const Context *context, const Attention *attention, Row row, int plane, const float *x) {
    uint8_t *page = slots_page(&context->slots, row.slot, attention->cache, row.position);
    int index = plane * PAGE_TOKENS + row.position % PAGE_TOKENS;
    context->kernels->store(x, attention->key_dim, page + index * vector_bytes(context, attention));
}

static int first_visible(const Job *job, int position) {
    int window = job->context->program->windows[job->attention->cache.group];
    return window > 0 ? MAX(position - window + 1, 0) : 0;
}

static void locate(const Job *job, const Tile *tile, int first, int end, Desk *desk) {
    const Attention *attention = job->attention;
    size_t stride = vector_bytes(job->context, attention), plane = PAGE_TOKENS * stride;
    for (int position = first; position < end;) {
        const uint8_t *keys = slots_page(&job->context->slots, tile->rows->slot, attention->cache, position) +
                              tile->kv_head * plane;
        do {
            const uint8_t *key = keys + position % PAGE_TOKENS * stride;
            desk->keys[position - first] = key;
            desk->values[position - first] = key + attention->value_plane * plane;
        } while (++position < end && position % PAGE_TOKENS != 0);
    }
}

/* Turns a query's scores from `low` to `high` into weights, and the rest of `count` into zeros. */
static void soften(const Kernels *kernels, const Tile *tile, int q, int low, int high, int count,
                   Desk *desk) {
    float *scores = desk->scores[q];
    for (int i = 0; i < MIN(low, count); i++) scores[i] = 0;
    for (int i = MAX(high, 0); i < count; i++) scores[i] = 0;
    if (low >= high) return;
    float peak = kernels->largest(scores + low, high - low);
    if (peak > desk->peak[q]) {
        float shrink = expf(desk->peak[q] - peak), *sums = floats_row(tile->sums, q);
        for (size_t d = 0; d < tile->sums.stride; d++) sums[d] *= shrink;
        desk->total[q] *= shrink;
        desk->peak[q] = peak;
    }
    desk->total[q] += kernels->exp_sum(scores + low, high - low, desk->peak[q], scores + low);
}

static void attend_chunk(const Job *job, const Tile *tile, int first, int end, Desk *desk) {
    const Kernels *kernels = job->context->kernels;
    Floats scores = {desk->scores[0], CHUNK, tile->queries.rows};
    int count = end - first;
    locate(job, tile, first, end, desk);
    kernels->dots(tile->queries, (Stored){desk->keys, count, job->attention->key_dim}, scores);
    for (int r = 0; r < tile->row_count; r++) {
        int position = tile->rows[r].position;
        int low = MAX(first_visible(job, position) - first, 0), high = MIN(position + 1 - first, count);
        for (int h = 0; h < tile->heads; h++)
            soften(kernels, tile, r * tile->heads + h, low, high, count, desk);
    }
    kernels->mix(scores, (Stored){desk->values, count, job->attention->value_dim}, tile->sums);
}

static void scale_into(float *restrict out, const float *x, float scale, int count) {
    for (int i = 0; i < count; i++) out[i] = x[i] * scale;
}

static void run_tile(void *argument, int task, int worker) {
    const Job *job = argument;
    const Attention *attention = job->attention;
    Desk *desk = worker_memory(job->context, worker);
    int key_dim = attention->key_dim, value_dim = attention->value_dim;
    int sharing = attention->heads / attention->kv_heads;
    /* Later rows see more, and the longest tasks should start first. */
    int row_tile = job->row_tiles - 1 - task % job->row_tiles, head_tile = task / job->row_tiles;
    int first_row = job->starts[row_tile], skipped = head_tile % job->head_tiles * job->tile_heads;
    Tile tile = {.rows = job->pass->rows + first_row,
                 .row_count = job->starts[row_tile + 1] - first_row,
                 .heads = MIN(job->tile_heads, sharing - skipped),
                 .kv_head = head_tile / job->head_tiles};
    int first_head = tile.kv_head * sharing + skipped, count = tile.row_count * tile.heads;
    tile.queries = (Floats){desk->vectors, key_dim, count};
    tile.sums = (Floats){desk->vectors + TILE_QUERIES * key_dim, value_dim, count};

    memset(tile.sums.data, 0, sizeof(float) * count * value_dim);
    for (int q = 0; q < count; q++) {
        const float *row = floats_row(job->queries, first_row + q / tile.heads);
        scale_into(floats_row(tile.queries, q), row + (first_head + q % tile.heads) * key_dim,
                   attention->score_scale, key_dim);
        desk->peak[q] = -INFINITY;
        desk->total[q] = 0;
    }
    int end = tile.rows[tile.row_count - 1].position + 1;
    for (int first = first_visible(job, tile.rows->position), next; first < end; first = next) {
        next = MIN(ROUND_UP(first + 1, CHUNK), end);
        attend_chunk(job, &tile, first, next, desk);
    }
    for (int q = 0; q < count; q++) {
        float *row = floats_row(job->out, first_row + q / tile.heads);
        scale_into(row + (first_head + q % tile.heads) * value_dim, floats_row(tile.sums, q),
                   1 / desk->total[q], value_dim);
    }
}

void attention_run(const Context *context, const Attention *attention, const Pass *pass, Floats queries,
                   Floats out) {
    Job job = {.context = context, .attention = attention, .pass = pass, .queries = queries, .out = out};
    int sharing = attention->heads / attention->kv_heads;
    /* Heads that share keys stay together, unless a tile cannot hold them or threads would go without. */
    int splits = MAX(CEIL_DIV(sharing, TILE_QUERIES),
                     CEIL_DIV(pool_threads(context->pool), pass->count * attention->kv_heads));
    job.tile_heads = CEIL_DIV(sharing, splits);
    job.head_tiles = CEIL_DIV(sharing, job.tile_heads);
    int tile_rows = TILE_QUERIES / job.tile_heads;
    for (int r = 0; r < pass->count; r++)
        if (r == 0 || pass->rows[r].slot != pass->rows[r - 1].slot ||
            r - job.starts[job.row_tiles - 1] == tile_rows)
            job.starts[job.row_tiles++] = r;
    job.starts[job.row_tiles] = pass->count;
    pool_run(context->pool, job.row_tiles * job.head_tiles * attention->kv_heads, run_tile, &job);
}
