/* Float codes times FP32 activations. A block of a panel is widened to FP32 once, into 2 KB that stay in the
 * nearest cache, and then serves every input. */
#pragma once

#include "backend/cpu/simd/vectors.h"

enum {
    FLOAT_ROWS = SLICES == 1 ? 8 : 6, /* enough sums to hide the latency of a multiplication */
    HALF_COLS = BLOCK_COLS / 2,       /* the smallest group */
};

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

/* What the codes of a column are multiplied by. */
SPECIALIZED Reals column_scales(CodeType code, const Packed *packed, int panel, int column, int slice) {
    const Matrix *matrix = packed->matrix;
    Reals factor = splat(code == CODE_FP8 ? 256 * matrix->tensor_scale : matrix->tensor_scale);
    if (code_bits(code) == 16) return factor;
    size_t at = panel_group(packed, panel, column / matrix->format.group);
    prefetch_groups(packed->scales, at, scale_bytes(matrix->format.scale));
    return factor * load_scales(packed->scales, matrix->format.scale, at + slice * LANES);
}

/* `count` columns are real and the rest are padding. */
SPECIALIZED void widen_block(CodeType code, const Packed *packed, int panel, int first, int count,
                             Column *out) {
    const int bits = code_bits(code);
    const uint8_t *lines = panel_codes(packed, panel) + first / BLOCK_COLS * bits * LINE_BYTES;
    prefetch_lines(lines, bits);
    for (int k = 0; k < count; k += HALF_COLS, lines += bits / 2 * LINE_BYTES)
        for (int s = 0; s < SLICES; s++) {
            Reals scales = column_scales(code, packed, panel, first + k, s);
            for (int line = 0; line < bits / 2; line++)
                widen_words(code, load_words(lines, line, s), scales, out + k + line * 32 / bits, s);
        }
}

/* One input needs no widened copy of a whole block. The sums keep the order that add_columns gives them. */
SPECIALIZED void add_directly(CodeType code, const Packed *packed, int panel, int first, const float *x,
                              float *out) {
    const int bits = code_bits(code), word_cols = 32 / bits;
    const uint8_t *lines = panel_codes(packed, panel) + first / BLOCK_COLS * bits * LINE_BYTES;
    Column sums = {0}, scales, weights[8];
    for (int half = first; half < first + BLOCK_COLS; half += HALF_COLS) {
        for (int s = 0; s < SLICES; s++) scales[s] = column_scales(code, packed, panel, half, s);
        for (int k = half; k < half + HALF_COLS; k += word_cols, lines += LINE_BYTES) {
            prefetch_lines(lines, 1);
#pragma GCC unroll 4
            for (int s = 0; s < SLICES; s++) {
                widen_words(code, load_words(lines, 0, s), scales[s], weights, s);
                for (int j = 0; j < word_cols; j++) sums[s] = fused(weights[j][s], splat(x[k + j]), sums[s]);
            }
        }
    }
    for (int s = 0; s < SLICES; s++) save(out + s * LANES, load(out + s * LANES) + sums[s]);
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

static void add_widened(Column *weights, int count, const float *x, size_t stride, int rows,
                        float out[][PANEL_ROWS]) {
    int r = 0;
    for (; r + FLOAT_ROWS <= rows; r += FLOAT_ROWS)
        add_columns(FLOAT_ROWS, weights, count, x + r * stride, stride, out + r);
    for (; r + 4 <= rows; r += 4) add_columns(4, weights, count, x + r * stride, stride, out + r);
    switch (rows - r) {
    case 1: add_columns(1, weights, count, x + r * stride, stride, out + r); break;
    case 2: add_columns(2, weights, count, x + r * stride, stride, out + r); break;
    case 3: add_columns(3, weights, count, x + r * stride, stride, out + r); break;
    }
}

SPECIALIZED void multiply_floats(CodeType code, const Packed *packed, int panel, const float *x, int rows,
                                 float out[][PANEL_ROWS]) {
    int cols = packed->matrix->cols;
    for (int first = 0; first < cols; first += BLOCK_COLS) {
        int count = MIN(BLOCK_COLS, cols - first);
        if (rows == 1 && count == BLOCK_COLS) {
            add_directly(code, packed, panel, first, x, out[0]);
            continue;
        }
        Column weights[BLOCK_COLS];
        widen_block(code, packed, panel, first, count, weights);
        add_widened(weights, count, x + first, input_bytes(cols) / sizeof *x, rows, out);
    }
}
