/* Causal attention over the paged KV cache, for grouped heads and for latents alike.
 *
 * The query heads that share a KV head are lined up token by token, and a block takes a tile of that line, so
 * it reads each record once for all of them. Where tiles are too few to fill the GPU, the positions are split
 * among blocks as well (split-KV, or flash-decoding), and a second kernel merges the partial results by their
 * log-sum-exp. */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.h"

C_BEGIN

/* Queries first to first + count - 1 of the line that starts at the step's row `row`, which is at `position`.
 */
typedef struct {
    int32_t slot, row, position, first, count;
} QueryTile;

typedef struct {
    bool latent; /* the value is the start of the key */
    int heads, kv_heads;
    int key_dim, value_dim;
} AttentionShape;

/* A block's share. Smaller heads are padded with zeros. */
typedef struct {
    int key_dim, value_dim; /* they differ only for latents */
    int queries, warps;
    int positions, stages; /* of a stage, and stages in the ring */
    int team;              /* in the prefill kernel, warps that share 16 queries; 0 for the decode kernel */
} PagedTile;

typedef enum {
    PAGED_LATENT_24,
    PAGED_LATENT_24_DEEP,
    PAGED_LATENT_40,
    PAGED_LATENT_40_DEEP,
    PAGED_LATENT_64,
    PAGED_HEAD_128_16,
    PAGED_HEAD_128_16_DEEP,
    PAGED_HEAD_128_64,
    PAGED_HEAD_128_128,
    PAGED_HEAD_256_16,
    PAGED_HEAD_256_64,
} PagedTileId;

/* In the order of PagedTileId. */
SHAPE_TABLE PagedTile PAGED_TILES[] = {
    {.key_dim = 576, .value_dim = 512, .queries = 24, .warps = 8, .positions = 32, .stages = 2},
    {.key_dim = 576, .value_dim = 512, .queries = 24, .warps = 8, .positions = 32, .stages = 3},
    {.key_dim = 576, .value_dim = 512, .queries = 40, .warps = 8, .positions = 32, .stages = 2},
    {.key_dim = 576, .value_dim = 512, .queries = 40, .warps = 8, .positions = 32, .stages = 3},
    {.key_dim = 576, .value_dim = 512, .queries = 64, .warps = 8, .positions = 32, .stages = 2, .team = 2},
    {.key_dim = 128, .value_dim = 128, .queries = 16, .warps = 4, .positions = 64, .stages = 2},
    {.key_dim = 128, .value_dim = 128, .queries = 16, .warps = 4, .positions = 64, .stages = 3},
    {.key_dim = 128, .value_dim = 128, .queries = 64, .warps = 4, .positions = 64, .stages = 2, .team = 1},
    {.key_dim = 128, .value_dim = 128, .queries = 128, .warps = 8, .positions = 64, .stages = 2, .team = 1},
    {.key_dim = 256, .value_dim = 256, .queries = 16, .warps = 4, .positions = 32, .stages = 2},
    {.key_dim = 256, .value_dim = 256, .queries = 64, .warps = 8, .positions = 32, .stages = 2, .team = 2},
};

/* The ring, and then what the warps exchange. */
SHAPE_FUNCTION int paged_shared_bytes(PagedTile tile) {
    int record_values = tile.key_dim == tile.value_dim ? 2 * tile.key_dim : tile.key_dim;
    int ring = tile.stages * tile.positions * record_values * 2;
    if (tile.team) return ring + (tile.team > 1 ? tile.warps * 16 * tile.positions * 4 : 0);
    int key_slices = 16 * tile.warps / tile.positions;
    int scores = key_slices * (tile.positions + 4) * 4;
    int probabilities = (tile.positions + 8) * 2;
    return ring + tile.queries * (scores + probabilities + 8);
}

/* One split's result for one query: its values, and their log-sum-exp. */
SHAPE_FUNCTION int paged_partial_bytes(PagedTile tile) { return 2 * tile.value_dim + 32; }

/* The grid is (tiles, KV heads, splits). Before its PDL wait, it reads the tiles, the page tables, and the
 * records of positions before the step's own. */
typedef struct {
    AttentionShape shape;
    const QueryTile *tiles;
    PagedTileId tile;
    bool read_once; /* no two tiles see the same records */

    const Bf16 *q; /* [row][heads][key_dim] */
    int q_stride;
    float score_scale;
    int window; /* 0 for none */

    CacheView cache;
    GpuSlots slots;
    Bf16 *out;      /* [row][heads][value_dim]; with several splits, the merge writes it */
    void *partials; /* [tile][KV head][query][split], with several splits */
} PagedAttention;

void launch_paged_attention(const Launch *launch, const PagedAttention *attention);

enum { MERGE_THREADS = 256, MERGE_SPLITS_PER_THREAD = 9, MAX_KV_SPLITS = 16 * MERGE_SPLITS_PER_THREAD };

/* The grid is (blocks, KV heads, tiles). 1 << shift threads share out the splits of 8 of a query's values. */
typedef struct {
    PagedAttention attention;
    int splits, shift;
} MergeSplits;

void launch_merge_splits(const Launch *launch, const MergeSplits *merge);
C_END
