/* Float codes times FP32 activations. A block of a panel is widened to FP32 once, into 2 KB that stay in the
 * nearest cache, and then serves every input. */
#pragma once

#include "backend/cpu/simd/vectors.h"

enum { FLOAT_ROWS = SLICES == 1 ? 8 : 6 }; /* enough sums to hide the latency of a multiplication */

typedef Reals Column[SLICES];

/* Moves the E4M3 code in the upper byte of each 16 bits to an F16 that is 256 times too small. */
static inline Words fp8_as_f16(Words words) { return (Words)((Shorts)words >> 1) & 0xBF80BF80; }

SPECIALIZED void widen_words(CodeType code, Words words, Reals scales, Column *out, int slice) {
    if (code == CODE_BF16) {
        out[0][slice] = (Reals)(words << 16);
        out[1][slice] = (Reals)(words & 0xFFFF0000);
    } else if (code == CODE_F16) {
        split_f16(words, &out[0][slice], &out[1][slice]);
    } else if (code == CODE_FP8) {
        Reals values[4];
        split_f16(fp8_as_f16(words << 8 & 0xFF00FF00), &values[0], &values[2]);
        split_f16(fp8_as_f16(words), &values[1], &values[3]);
        for (int k = 0; k < 4; k++) out[k][slice] = values[k] * scales;
    } else {
        for (int k = 0; k < 8; k++) out[k][slice] = fp4_values(words >> 4 * k) * scales;
    }
}

/* Works in halves of a block, the smallest group. `count` columns are real and the rest are padding. */
SPECIALIZED void widen_block(CodeType code, const Packed *packed, int panel, int first, int count,
                             Column *out) {
    const Matrix *matrix = packed->matrix;
    const int bits = code_bits(code), step = BLOCK_COLS / 2;
    const uint8_t *lines = panel_codes(packed, panel) + first / BLOCK_COLS * bits * LINE_BYTES;
    Reals factor = splat(code == CODE_FP8 ? 256 * matrix->tensor_scale : matrix->tensor_scale);
    prefetch_lines(lines, bits);
    for (int k = 0; k < count; k += step, lines += bits / 2 * LINE_BYTES) {
        size_t at = bits == 16 ? 0 : panel_group(packed, panel, (first + k) / matrix->format.group);
        for (int s = 0; s < SLICES; s++) {
            Reals scales = factor;
            if (bits < 16) scales *= load_scales(packed->scales, matrix->format.scale, at + s * LANES);
            for (int line = 0; line < bits / 2; line++)
                widen_words(code, load_words(lines, line, s), scales, out + k + line * 32 / bits, s);
        }
    }
}

SPECIALIZED void add_columns(int rows, Column *weights, int count, const float *x, size_t stride,
                             float out[][PANEL_ROWS]) {
    Reals sums[FLOAT_ROWS][SLICES];
    for (int r = 0; r < rows; r++)
        for (int s = 0; s < SLICES; s++) sums[r][s] = splat(0);
#pragma GCC unroll 4
    for (int k = 0; k < count; k++)
        for (int r = 0; r < rows; r++) {
            Reals input = splat(x[r * stride + k]);
            for (int s = 0; s < SLICES; s++) sums[r][s] = fused(weights[k][s], input, sums[r][s]);
        }
    for (int r = 0; r < rows; r++)
        for (int s = 0; s < SLICES; s++) save(out[r] + s * LANES, load(out[r] + s * LANES) + sums[r][s]);
}

static void multiply_floats(const Packed *packed, int panel, const void *inputs, int rows,
                            float out[][PANEL_ROWS]) {
    int cols = packed->matrix->cols;
    size_t stride = input_bytes(cols) / sizeof(float);
    Column weights[BLOCK_COLS];
    memset(out, 0, rows * sizeof *out);
    for (int first = 0; first < cols; first += BLOCK_COLS) {
        int count = MIN(BLOCK_COLS, cols - first), r = 0;
        switch (packed->matrix->format.code) {
        case CODE_BF16: widen_block(CODE_BF16, packed, panel, first, count, weights); break;
        case CODE_F16: widen_block(CODE_F16, packed, panel, first, count, weights); break;
        case CODE_FP8: widen_block(CODE_FP8, packed, panel, first, count, weights); break;
        default: widen_block(CODE_FP4, packed, panel, first, count, weights); break;
        }
        const float *x = (const float *)inputs + first;
        for (; r + FLOAT_ROWS <= rows; r += FLOAT_ROWS)
            add_columns(FLOAT_ROWS, weights, count, x + r * stride, stride, out + r);
        for (; r + 4 <= rows; r += 4) add_columns(4, weights, count, x + r * stride, stride, out + r);
        switch (rows - r) {
        case 1: add_columns(1, weights, count, x + r * stride, stride, out + r); break;
        case 2: add_columns(2, weights, count, x + r * stride, stride, out + r); break;
        case 3: add_columns(3, weights, count, x + r * stride, stride, out + r); break;
        }
    }
}
