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
    CacheShare share; /* queries keep their positions, and all other positions number the rank's records */
} AttentionShape;

/* The work of a block, or of a cluster. The mma kernels pad smaller heads with zeros. */
typedef struct {
    int key_dim, value_dim; /* they differ only for latents */
    int queries, warps;
    int positions, stages; /* of a stage, and stages in the ring */
    int team;              /* in the prefill kernel, warps that share their queries; 0 for the others */
    bool specialized;      /* of the mma kernels, the one whose warps compute either scores or results */
    bool wgmma; /* it needs Hopper and exactly these dimensions, and without `codes` a BF16 cache */
    bool codes; /* it needs an 8-bit cache and exactly these dimensions */
    bool pair;  /* a cluster of two blocks shares each stage, and takes half of the queries each */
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
    PAGED_LATENT_24_CODES,
    PAGED_LATENT_40_CODES,
    PAGED_HEAD_128_16_CODES,
    PAGED_HEAD_128_32_CODES,
    PAGED_HEAD_256_16_CODES,
    PAGED_HEAD_256_32_CODES,
    PAGED_LATENT_64_WGMMA,
    PAGED_LATENT_128_WGMMA,
    PAGED_HEAD_128_WGMMA,
    PAGED_LATENT_24_WGMMA_CODES,
    PAGED_LATENT_40_WGMMA_CODES,
    PAGED_LATENT_64_WGMMA_CODES,
    PAGED_HEAD_128_WGMMA_CODES,
} PagedTileId;

/* In the order of PagedTileId. */
SHAPE_TABLE PagedTile PAGED_TILES[] = {
    {.key_dim = 576, .value_dim = 512, .queries = 24, .warps = 8, .positions = 32, .stages = 2},
    {.key_dim = 576, .value_dim = 512, .queries = 24, .warps = 8, .positions = 32, .stages = 3},
    {.key_dim = 576, .value_dim = 512, .queries = 40, .warps = 8, .positions = 32, .stages = 2},
    {.key_dim = 576, .value_dim = 512, .queries = 40, .warps = 8, .positions = 32, .stages = 3},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 64,
     .warps = 12,
     .positions = 16,
     .stages = 4,
     .specialized = true},
    {.key_dim = 128, .value_dim = 128, .queries = 16, .warps = 4, .positions = 64, .stages = 2},
    {.key_dim = 128, .value_dim = 128, .queries = 16, .warps = 4, .positions = 64, .stages = 3},
    {.key_dim = 128, .value_dim = 128, .queries = 64, .warps = 4, .positions = 64, .stages = 2, .team = 1},
    {.key_dim = 128, .value_dim = 128, .queries = 128, .warps = 4, .positions = 32, .stages = 3, .team = 1},
    {.key_dim = 256, .value_dim = 256, .queries = 16, .warps = 4, .positions = 32, .stages = 2},
    {.key_dim = 256, .value_dim = 256, .queries = 64, .warps = 8, .positions = 32, .stages = 2, .team = 2},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 24,
     .warps = 8,
     .positions = 32,
     .stages = 4,
     .codes = true},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 40,
     .warps = 8,
     .positions = 32,
     .stages = 3,
     .codes = true},
    {.key_dim = 128,
     .value_dim = 128,
     .queries = 16,
     .warps = 4,
     .positions = 64,
     .stages = 4,
     .codes = true},
    {.key_dim = 128,
     .value_dim = 128,
     .queries = 32,
     .warps = 4,
     .positions = 64,
     .stages = 4,
     .codes = true},
    {.key_dim = 256,
     .value_dim = 256,
     .queries = 16,
     .warps = 4,
     .positions = 32,
     .stages = 3,
     .codes = true},
    {.key_dim = 256,
     .value_dim = 256,
     .queries = 32,
     .warps = 4,
     .positions = 32,
     .stages = 4,
     .codes = true},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 64,
     .warps = 12,
     .positions = 64,
     .stages = 3,
     .wgmma = true},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 128,
     .warps = 12,
     .positions = 64,
     .stages = 3,
     .wgmma = true,
     .pair = true},
    {.key_dim = 128,
     .value_dim = 128,
     .queries = 128,
     .warps = 12,
     .positions = 128,
     .stages = 2,
     .wgmma = true},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 24,
     .warps = 12,
     .positions = 64,
     .stages = 3,
     .wgmma = true,
     .codes = true},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 40,
     .warps = 12,
     .positions = 64,
     .stages = 4,
     .wgmma = true,
     .codes = true},
    {.key_dim = 576,
     .value_dim = 512,
     .queries = 64,
     .warps = 12,
     .positions = 64,
     .stages = 3,
     .wgmma = true,
     .codes = true},
    {.key_dim = 128,
     .value_dim = 128,
     .queries = 128,
     .warps = 12,
     .positions = 128,
     .stages = 2,
     .wgmma = true,
     .codes = true},
};

enum {
    CODE_SLICE_DIMS = 128, /* of a key, that one warp takes in the decoding kernel for codes */
    CODE_BUFFERS = 4, /* for a stage's keys or values on their way to the wgmma kernel for heads of 128 */
};

/* The ring, and then what the warps exchange. */
SHAPE_FUNCTION int paged_shared_bytes(PagedTile tile) {
    int record_values = tile.key_dim == tile.value_dim ? 2 * tile.key_dim : tile.key_dim;
    int ring = tile.stages * tile.positions * record_values * 2;
    if (tile.wgmma && tile.codes && tile.key_dim != tile.value_dim)
        return tile.stages * (tile.positions * ROUND_UP(tile.key_dim, 128) + 1024) +
               tile.queries * (tile.key_dim * 2 + 32);
    if (tile.wgmma) {
        /* The queries, or for latents the part that registers have no room for. */
        int queries = tile.key_dim == tile.value_dim ? tile.queries * tile.key_dim * 2 : 64 * 80 * 2;
        int buffers = tile.codes ? CODE_BUFFERS : 0;
        return ring + queries + 1024 + buffers * tile.positions * (tile.key_dim + INT8_CACHE_SCALE_BYTES);
    }
    /* For each query: a quarter of its values, a stage's scores, two stages' probabilities, and three floats.
     */
    if (tile.specialized) return ring + tile.queries * (tile.key_dim / 2 + 8 * tile.positions + 12);
    if (tile.team) return ring + (tile.team > 1 ? tile.warps * 16 * tile.positions * 4 : 0);
    int key_slices = 16 * tile.warps / tile.positions;
    if (tile.codes) {
        int padding = tile.key_dim == tile.value_dim ? 16 : 8;
        ring = tile.stages * tile.positions * (record_values + padding + INT8_CACHE_SCALE_BYTES);
        key_slices = tile.value_dim / CODE_SLICE_DIMS;
    }
    int scores = key_slices * (tile.positions + 4) * 4;
    int probabilities = (tile.positions + 8) * 2;
    return ring + tile.queries * (scores + probabilities + 24);
}

/* One split's result for one query: its values, and their log-sum-exp. */
SHAPE_FUNCTION int paged_partial_bytes(PagedTile tile) { return 2 * tile.value_dim + 32; }

/* Split number `split` of a tile's `splits`. It takes every stage whose number leaves that remainder. */
typedef struct __attribute__((aligned(16))) {
    int32_t tile, split, splits; /* no splits: nothing to do */
    int32_t partial;             /* with several, where the first split's results go; the others' follow */
} TileSplit;

/* The grid is (KV heads, entries of `work`). Without that list all tiles are split alike, and it is (KV
 * heads, splits, tiles). Before its PDL wait, it reads the list, the tiles, the page tables, and the records
 * of positions before the step's own. */
typedef struct {
    AttentionShape shape;
    const QueryTile *tiles;
    const TileSplit *work; /* or NULL */
    PagedTileId tile;
    bool read_once; /* no two tiles see the same records */

    const Bf16 *q; /* [row][heads][key_dim] */
    int q_stride;
    float score_scale;
    int window; /* 0 for none */

    CacheView cache;
    GpuSlots slots;
    Bf16 *out;  /* [row][heads][value_dim]; the merge writes the rows of tiles with several splits */
    float *lse; /* NULL, or [row][heads]: the log-sum-exp, in base 2, of the scores that `out` stands for */
    void *partials; /* [partial][KV head][query] */
    SpinGuard guard;
} PagedAttention;

void launch_paged_attention(const Launch *launch, const PagedAttention *attention);
void launch_paged_decode_codes(const Launch *launch, const PagedAttention *attention);
void launch_paged_latent_mma(const Launch *launch, const PagedAttention *attention);
void launch_paged_latent_wgmma(const Launch *launch, const PagedAttention *attention);
void launch_paged_latent_codes(const Launch *launch, const PagedAttention *attention);
void launch_paged_gqa_wgmma(const Launch *launch, const PagedAttention *attention);

/* A team of warps merges MERGE_VALUES of a query's values at a time, and deals out the splits. */
enum { MERGE_WARPS = 8, MERGE_BLOCKS_PER_SM = 3, MERGE_VALUES = 128, MERGE_SPLITS_PER_WARP = 18 };
enum { MAX_KV_SPLITS = MERGE_WARPS * MERGE_SPLITS_PER_WARP };

/* The team has 1 << this many warps. */
SHAPE_FUNCTION int merge_team_shift(int splits) { return (splits > 8) + (splits > 16) + (splits > 32); }

/* The grid is (any number of blocks, KV heads, tiles). `attention.work` lists each tile's first split, or is
 * NULL if all have `splits`. */
typedef struct {
    PagedAttention attention;
    int splits;
} MergeSplits;

void launch_merge_splits(const Launch *launch, const MergeSplits *merge);
C_END
