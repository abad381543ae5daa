/* The one layout of weights on the GPU; docs/dev/kernels.md draws it.
 *
 * A matrix is [row block][column block] tiles of 64 x 128, padded with zeros. A tile holds its codes, then
 * its scales, then its zero points, so one linear copy brings all that is needed to dequantize it.
 *
 *   codes   [strip of 16 rows][half of 64 columns][bits / 4][lane] 16 bytes: four A operands of an mma
 *   scales  [group][row] BF16
 *   zeros   [group][row] as wide as a code
 *
 * An mma's rows g and g + 8 are the strip's rows 2g and 2g + 1, so that a lane's results are neighbours. */
#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN
#include "checkpoint/matrix.h"

enum { TILE_ROWS = 64, TILE_COLS = 128, STRIP_ROWS = 16, TILE_STRIPS = TILE_ROWS / STRIP_ROWS };

typedef struct {
    uint8_t *tiles;
    int32_t tile_bytes;
    uint8_t code;        /* a CodeType, never CODE_F16 */
    uint8_t group_shift; /* a scale covers 1 << group_shift columns: 16 to 128 */
    bool has_zeros;
} TiledMatrix;

SHAPE_FUNCTION int layout_bits(CodeType code) {
    return code == CODE_BF16 ? 16 : code == CODE_INT8 || code == CODE_FP8 ? 8 : 4;
}

/* The codes of one strip of one tile. */
SHAPE_FUNCTION int layout_strip_bytes(CodeType code) {
    return STRIP_ROWS * TILE_COLS * layout_bits(code) / 8;
}

/* The most quantization groups across a tile. */
SHAPE_FUNCTION int layout_max_groups(CodeType code) { return code == CODE_FP4 ? 8 : 4; }

/* One group's scales in a tile, and its zero points if the code can have them. */
SHAPE_FUNCTION int layout_scale_bytes(CodeType code) { return code == CODE_BF16 ? 0 : TILE_ROWS * 2; }

SHAPE_FUNCTION int layout_zero_bytes(CodeType code) {
    return code == CODE_INT4 || code == CODE_INT8 ? TILE_ROWS * layout_bits(code) / 8 : 0;
}

SHAPE_FUNCTION int layout_group_bytes(CodeType code) {
    return layout_scale_bytes(code) + layout_zero_bytes(code);
}

/* Rows as Matrix.read gave them, and the rows first_row + i * row_step of `to` that they become. The tiles
 * must have been cleared. Launches on one stream may share a tile. */
typedef struct {
    TiledMatrix to;
    int first_row, row_step; /* a step of 2 interleaves two matrices */
    MatrixRows from;
    MatrixFormat format;
    float tensor_scale;
    int rows, cols;
} PackRows;

/* The grid is (column blocks, row blocks from first_row's on). */
enum { PACK_THREADS = 2 * TILE_STRIPS * WARP_THREADS };
void launch_pack(const Launch *launch, const PackRows *pack);

/* out[i] = the table's row for tokens[i], or zeros if the table lacks it. A block for each token. */
typedef struct {
    TiledMatrix matrix;
    int first_token, rows, cols; /* it has the tokens first_token to first_token + rows - 1 */
    const int32_t *order;        /* the matrix's column k is column order[k] of a row; or NULL */
    const int32_t *tokens;
    float *out; /* [tokens][cols] */
} Embedding;

void launch_embed(const Launch *launch, const Embedding *embedding);
C_END
