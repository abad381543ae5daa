/* The one layout of weights on the GPU; docs/kernels.md draws it.
 *
 * A matrix is [row block][column block] tiles of 64 x 128, padded with zeros. A tile holds its codes, then
 * its scales, then its zero points, so one linear copy brings all that is needed to decode it.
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
} Packed;

/* Rows as Matrix.read gave them, and the rows first_row + i * row_step of `to` that they become. */
typedef struct {
    Packed to;
    int first_row, row_step; /* a step of 2 interleaves two matrices */
    MatrixRows from;
    MatrixFormat format;
    float tensor_scale;
    int rows, cols;
} PackRows;

/* The tiles must have been cleared. Calls on one stream may share a tile. */
void launch_pack(const Gpu *gpu, const PackRows *pack);

/* The rows of the tokens first_token to first_token + rows - 1. */
typedef struct {
    Packed matrix;
    int first_token, rows, cols;
    const int32_t *order; /* the matrix's column k is column order[k] of a row; or NULL */
} Embedding;

/* out[i] = the row of tokens[i], or zeros if the table lacks it. */
void launch_embed(const Gpu *gpu, const Embedding *table, const int32_t *tokens, int count, float *out);
C_END
