/* The tiled GEMM for every GPU, on mma.sync: the tiles that it is built in, and their shared memory. */
#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"

C_BEGIN

/* A block computes `tokens` x `rows` results. Its warps divide the rows, and a stage has 64 columns for each
 * column warp. */
typedef struct {
    int tokens, rows;
    int row_warps, col_warps;
    int ring_kb; /* the most shared memory for its stages, where an SM has room for several such blocks */
    bool int4_only;
} MmaTile;

SHAPE_TABLE MmaTile MMA_TILES[] = {
    {.tokens = 8, .rows = 64, .row_warps = 2, .col_warps = 4, .ring_kb = 72},
    {.tokens = 16, .rows = 32, .row_warps = 2, .col_warps = 4, .ring_kb = 72},
    {.tokens = 16, .rows = 64, .row_warps = 2, .col_warps = 4, .ring_kb = 72},
    {.tokens = 32, .rows = 64, .row_warps = 2, .col_warps = 4, .ring_kb = 99},
    {.tokens = 64, .rows = 64, .row_warps = 4, .col_warps = 2, .ring_kb = 99},
    {.tokens = 64, .rows = 128, .row_warps = 4, .col_warps = 2, .ring_kb = 99},
    {.tokens = 128, .rows = 256, .row_warps = 8, .col_warps = 1, .ring_kb = 99},
    {.tokens = 16, .rows = 128, .row_warps = 2, .col_warps = 4, .ring_kb = 99, .int4_only = true},
    {.tokens = 32, .rows = 32, .row_warps = 2, .col_warps = 4, .ring_kb = 99, .int4_only = true},
    {.tokens = 32, .rows = 128, .row_warps = 4, .col_warps = 2, .ring_kb = 99, .int4_only = true},
    {.tokens = 32, .rows = 256, .row_warps = 4, .col_warps = 2, .ring_kb = 99, .int4_only = true},
    {.tokens = 64, .rows = 256, .row_warps = 4, .col_warps = 2, .ring_kb = 99, .int4_only = true},
};

/* Two blocks with so much fit an SM of 100 KB. */
enum { MMA_SHALLOW_RING_BYTES = 49 * 1024 };

/* A stage is high x wide pieces, each some strips of one weight tile with all its scales, and then x. */
typedef struct {
    int high, wide;
    int strip_bytes; /* of a piece; with one column warp, a piece has half of a tile's columns */
    int piece_code_bytes, piece_bytes;
    int x_at, x_row_bytes, stage_bytes;
    int stages, shallow_stages; /* in ring_kb, and in MMA_SHALLOW_RING_BYTES; at least 2 */
    int reduction_bytes;        /* for adding up the column warps' accumulators, in the ring's place */
    int blocks_per_sm;          /* that its registers allow */
} MmaLayout;

/* With `one_group`, a scale covers a whole weight tile: fewer instructions, and room for more stages. */
SHAPE_FUNCTION MmaLayout mma_layout(MmaTile tile, CodeType code, bool one_group) {
    int strips = tile.rows / STRIP_ROWS;
    MmaLayout layout = {.high = CEIL_DIV(strips, TILE_STRIPS), .wide = CEIL_DIV(tile.col_warps, 2)};
    layout.strip_bytes = layout_strip_bytes(code) / (tile.col_warps == 1 ? 2 : 1);
    layout.piece_code_bytes = MIN(strips, TILE_STRIPS) * layout.strip_bytes;
    layout.piece_bytes =
        layout.piece_code_bytes + (one_group ? 1 : layout_max_groups(code)) * layout_group_bytes(code);
    layout.x_at = ROUND_UP(layout.high * layout.wide * layout.piece_bytes, 128);
    layout.x_row_bytes = tile.col_warps * TILE_COLS / 2 * (int)sizeof(Bf16);
    layout.stage_bytes = layout.x_at + tile.tokens * layout.x_row_bytes;
    layout.stages = MAX(2, tile.ring_kb * 1024 / layout.stage_bytes);
    layout.shallow_stages = MAX(2, MMA_SHALLOW_RING_BYTES / layout.stage_bytes);
    layout.reduction_bytes = (tile.col_warps - 1) * tile.rows * tile.tokens * 4;

    int accumulators = tile.rows / tile.row_warps * tile.tokens / WARP_THREADS; /* of a thread */
    layout.blocks_per_sm = accumulators > 64 ? 1 : one_group && tile.ring_kb <= 72 ? 3 : 2;
    return layout;
}

SHAPE_FUNCTION int mma_shared_bytes(MmaLayout layout, int stages) {
    return MAX(stages * layout.stage_bytes, layout.reduction_bytes);
}

SHAPE_FUNCTION bool mma_is_built(MmaTile tile, CodeType code) {
    MmaLayout layout = mma_layout(tile, code, false);
    return (code == CODE_INT4 || !tile.int4_only) &&
           mma_shared_bytes(layout, layout.stages) <= PORTABLE_SHARED_BYTES;
}

static inline bool mma_has_one_group(const Gemm *gemm) {
    return gemm->weights.code == CODE_INT4 && !gemm->experts && 1 << gemm->weights.group_shift == TILE_COLS;
}

/* Output tiles count through row blocks, then token tiles. While they fill whole waves, each has a block. The
 * rest go by stream-K: their units, a column block of a tile each, are dealt out evenly. */
typedef struct {
    unsigned row_blocks, col_blocks, whole_tiles;
    unsigned stream_k_units, stream_k_blocks;
    int stages; /* the layout's `stages` or `shallow_stages` */
} MmaGrid;

typedef struct {
    Gemm gemm;
    MmaGrid grid;
    int tile; /* in MMA_TILES; it has at least run_rows tokens if there are experts */
} MmaGemm;

void launch_mma_gemm(const Launch *launch, const MmaGemm *gemm);
C_END
