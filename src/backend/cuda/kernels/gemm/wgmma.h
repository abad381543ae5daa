/* The tiled GEMM for Hopper: the tiles that it is built in, and their shared memory. */
#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"

C_BEGIN

/* Sets of codes, with a bit for each CodeType. */
enum {
    CODES_INT4 = 1 << CODE_INT4,
    CODES_INTEGER = CODES_INT4 | 1 << CODE_INT8,
    CODES_QUANTIZED = CODES_INTEGER | 1 << CODE_FP8 | 1 << CODE_FP4,
    CODES_BF16 = 1 << CODE_BF16,
    CODES_ALL = CODES_QUANTIZED | CODES_BF16,
};

/* A block computes `tokens` x `rows` results, with a consumer warpgroup for each 64 rows. */
typedef struct {
    int tokens, rows;
    int ring_kb, blocks_per_sm;
    unsigned codes;  /* that it is built for */
    bool long_batch; /* with int4, it issues four wgmma between waits instead of two */
} WgmmaTile;

/* Where half the shared memory is enough, the next kernel can start loading into the other half. */
SHAPE_TABLE WgmmaTile WGMMA_TILES[] = {
    {.tokens = 16, .rows = 128, .ring_kb = 112, .blocks_per_sm = 2, .codes = CODES_ALL, .long_batch = true},
    {.tokens = 32, .rows = 64, .ring_kb = 112, .blocks_per_sm = 2, .codes = CODES_ALL, .long_batch = true},
    {.tokens = 64, .rows = 64, .ring_kb = 112, .blocks_per_sm = 2, .codes = CODES_ALL},
    {.tokens = 64, .rows = 128, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_ALL, .long_batch = true},
    {.tokens = 128, .rows = 64, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_ALL},
    {.tokens = 128, .rows = 128, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_ALL},
    {.tokens = 192, .rows = 128, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_BF16},
    {.tokens = 32, .rows = 128, .ring_kb = 112, .blocks_per_sm = 2, .codes = CODES_QUANTIZED},
    {.tokens = 64, .rows = 192, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_INTEGER},
    {.tokens = 128, .rows = 192, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_INTEGER},
    {.tokens = 16, .rows = 64, .ring_kb = 72, .blocks_per_sm = 3, .codes = CODES_INT4},
    {.tokens = 32, .rows = 192, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_INT4, .long_batch = true},
    {.tokens = 48, .rows = 192, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_INT4},
    {.tokens = 256, .rows = 128, .ring_kb = 224, .blocks_per_sm = 1, .codes = CODES_INT4 | CODES_BF16},
};

/* Beside each stage: two mbarriers, and what the producer tells the consumers of a new tile. */
enum { WGMMA_STAGE_HEADER_BYTES = 16 + 32 };

/* A stage is x, and then a piece of weights for each consumer warpgroup. */
typedef struct {
    bool large; /* the consumers need registers from the producers */
    int producer_threads, threads;
    int halves;  /* of a column block in a stage: 1 where too few whole ones would fit */
    int cluster; /* 2: blocks take neighbouring rows, and each multicasts half of x, which spares L2 */
    int x_bytes, piece_bytes, stage_bytes, stages, shared_bytes;
} WgmmaLayout;

SHAPE_FUNCTION WgmmaLayout wgmma_layout(WgmmaTile tile, CodeType code) {
    int warpgroups = tile.rows / TILE_ROWS;
    WgmmaLayout layout = {.large = tile.tokens > 128};
    /* Registers move between whole warpgroups only. Blocks that share an SM have one producer warp. */
    layout.producer_threads = layout.large || tile.blocks_per_sm == 1 ? 128 : WARP_THREADS;
    layout.threads = 128 * warpgroups + layout.producer_threads;
    layout.halves = code == CODE_BF16 && layout.large ? 1 : 2;
    layout.cluster = layout.halves == 1 ? 2 : 1;
    layout.x_bytes = layout.halves * tile.tokens * 128;
    layout.piece_bytes = TILE_STRIPS * layout_strip_bytes(code) / 2 * layout.halves +
                         layout_max_groups(code) * layout_group_bytes(code);
    layout.stage_bytes = ROUND_UP(layout.x_bytes + warpgroups * layout.piece_bytes, 1024);
    layout.stages = tile.ring_kb * 1024 / layout.stage_bytes;
    layout.shared_bytes = layout.stages * (layout.stage_bytes + WGMMA_STAGE_HEADER_BYTES);
    return layout;
}

SHAPE_FUNCTION bool wgmma_is_built(WgmmaTile tile, CodeType code) { return (tile.codes >> code) & 1; }

/* Blocks are persistent, and find their own tiles. */
typedef struct {
    Gemm gemm;
    int splits; /* the most blocks that share one tile of the last wave */
    int tile;   /* in WGMMA_TILES; it has at least run_rows tokens if there are experts */
} WgmmaGemm;

void launch_wgmma_gemm(const Launch *launch, const WgmmaGemm *gemm);
C_END
