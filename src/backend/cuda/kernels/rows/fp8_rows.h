/* Activations as the FP8 GEMMs read them, rounded as backend/fp8_inputs.h says.
 *
 * A row is its codes, padded with zeros to whole weight tiles, and then a line that starts with its FP32
 * scale. The tiles were laid out for BF16 operands, whose columns fall to other lanes than those of FP8
 * operands. The codes make up for that: of each 16 columns, the first 8 and the last 8 alternate. */
#pragma once

#include "backend/cuda/kernels/weights/layout.h"

C_BEGIN
#include "backend/fp8_inputs.h"

SHAPE_FUNCTION int fp8_scale_at(int cols) { return ROUND_UP(cols, TILE_COLS); }
SHAPE_FUNCTION int fp8_row_bytes(int cols) { return fp8_scale_at(cols) + 128; }

/* A thread takes up to so many columns. A row has a warp if that is enough, and else a block. The grid must
 * cover the rows exactly. */
enum { ROUND_THREAD_COLS = 64 };

typedef struct {
    const Bf16 *x;
    int cols, stride;
    uint8_t *out;
} RoundRows;

void launch_round_rows(const Launch *launch, const RoundRows *round);
C_END
