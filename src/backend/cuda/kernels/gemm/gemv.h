/* The two kernels for tiles of up to 8 tokens, on every GPU. Users see them as `held` and `matvec`. */
#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"

C_BEGIN

enum { GEMV_TOKENS = 8 };

/* The register GEMV keeps its weights in registers. Each warp of a team has REGISTER_GEMV_COLS columns of the
 * team's strip. It takes no experts. */
enum { REGISTER_GEMV_COLS = 2 * TILE_COLS, REGISTER_GEMV_WARPS = 8, REGISTER_GEMV_NORM_TOKENS = 4 };

/* Blocks count through splits of k, row blocks, and then token tiles. */
typedef struct {
    int team, warps; /* warps that share a strip, and warps in a block */
    int splits;      /* above 1 only without a norm */
    int row_blocks, blocks;
} RegisterGemvGrid;

typedef struct {
    Gemm gemm;
    RegisterGemvGrid grid;
} RegisterGemv;

/* The token tile of the instance that serves m rows. */
SHAPE_FUNCTION int register_gemv_tokens(int m) {
    if (m > REGISTER_GEMV_NORM_TOKENS) return GEMV_TOKENS;
    return m <= 2 ? m : REGISTER_GEMV_NORM_TOKENS;
}

SHAPE_FUNCTION int register_gemv_warp_bytes(int tokens) { return tokens * (REGISTER_GEMV_COLS + 8) * 2; }

void launch_register_gemv(const Launch *launch, const RegisterGemv *gemv);

/* In the streaming GEMV, each warp streams one strip through a ring of its own in shared memory. The staged
 * rows of x follow the rings. */
enum { STREAM_BLOCKS_PER_SM = 3 }; /* by their registers */
enum { STREAM_GEMV_WARPS = 8, STRIP_RING_BYTES = 4864, DEEP_STRIP_RING_BYTES = 8192 };
/* A block with more than STREAM_GEMV_ROWS rows gives each warp several strips. It has shallow rings, no norm
 * and no splits. */
enum { STREAM_GEMV_ROWS = STREAM_GEMV_WARPS * (int)STRIP_ROWS, MAX_WARP_STRIPS = 8 };
enum { STREAM_GEMV_NORM_TOKENS = 2, MAX_STREAM_GEMV_BYTES = PORTABLE_SHARED_BYTES - 1024 };

/* Values from one staged row of x to the next. The 16 bytes more spread ldmatrix over the banks. */
SHAPE_FUNCTION int staged_stride(int col_blocks) { return col_blocks * TILE_COLS + 8; }

/* Blocks count through row blocks, then splits of k, then token tiles. Any from `blocks` on are idle. */
typedef struct {
    int rows, row_blocks, splits, blocks;
    int first_wave;       /* about the blocks that start at once */
    int split_col_blocks; /* of each split */
    int col_shift;        /* 1 << col_shift warps share a strip */
    int ring_bytes;
    int first_output; /* in the split-K workspace */
    /* 2^32 over row_blocks and over splits, rounded up: a division would cost far more. */
    uint64_t row_blocks_reciprocal, splits_reciprocal;
} StreamGemvGrid;

typedef struct {
    Gemm gemm;
    StreamGemvGrid grid;
} StreamGemv;

void launch_stream_gemv(const Launch *launch, const StreamGemv *gemv);

/* Two GEMVs of one x in one launch, with equal rings and equal splits. */
typedef struct {
    StreamGemv parts[2];
} StreamGemvPair;

void launch_stream_gemv_pair(const Launch *launch, const StreamGemvPair *pair);
C_END
