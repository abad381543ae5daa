/* Integer and FP4 codes times activations rounded to 8 bits, with a scale for each block of 32. The sum of a
 * block is exact, so it does not matter which instructions make it, or how many inputs they take at once. */
#pragma once

#include "backend/cpu/simd/vectors.h"

/* The values of a block as whole numbers. Returns its scale. */
static inline float round_block(const float *x, Reals rounded[BLOCK_PARTS]) {
    Reals most = {0};
    for (int i = 0; i < BLOCK_PARTS; i++) most = larger(magnitude(load(x + i * LANES)), most);
    float peak = largest_lane(most), factor = peak > 0x1p-120F ? 127 / peak : 0;
    for (int i = 0; i < BLOCK_PARTS; i++) rounded[i] = nearest(load(x + i * LANES) * factor);
    return peak / 127;
}

/* Returns where the next block goes. */
static inline Block *quantize_block(CodeType code, const float *x, Block *block) {
    Reals rounded[BLOCK_PARTS], sums[2] = {0};
    block->scale = round_block(x, rounded);
    Ints values[BLOCK_PARTS];
    for (int i = 0; i < BLOCK_PARTS; i++) {
        values[i] = __builtin_convertvector(rounded[i], Ints);
        sums[2 * i / BLOCK_PARTS] += rounded[i]; /* in floats, so that a NaN reaches the result */
    }
    Bytes bytes[2];
    narrow(values, bytes);
    for (int i = 0; i < 2; i++) {
        Bytes b = bytes[i];
        if (code != CODE_INT8)
            b = __builtin_shufflevector(b, b, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
        memcpy(block->quads + 4 * i, &b, sizeof b);
    }
    if (code != CODE_FP4) {
        block->sum = sum_lanes(sums[0] + sums[1]);
        return block + 1;
    }
    block[0].sum = sum_lanes(sums[0]);
    block[1] = (Block){.scale = block->scale, .sum = sum_lanes(sums[1])};
    memcpy(block[1].quads, block[0].quads + QUADS / 2, sizeof(Bytes));
    return block + 2;
}

static void quantize(const Matrix *matrix, const float *x, Block *blocks) {
    const CodeType code = matrix->format.code;
    int k = 0;
    for (; k + BLOCK_COLS <= matrix->cols; k += BLOCK_COLS) blocks = quantize_block(code, x + k, blocks);
    if (k == matrix->cols) return;
    float padded[BLOCK_COLS] = {0};
    quantize_block(code, memcpy(padded, x + k, (matrix->cols - k) * sizeof *x), blocks);
}

static void quantize_remainder(const float *x, int count, float *out) {
    for (int first = 0; first < count; first += BLOCK_COLS) {
        size_t bytes = MIN(BLOCK_COLS, count - first) * sizeof *x;
        float block[BLOCK_COLS] = {0};
        Reals rounded[BLOCK_PARTS];
        float scale = round_block(memcpy(block, x + first, bytes), rounded);
        for (int i = 0; i < BLOCK_PARTS; i++)
            save(block + i * LANES, load(block + i * LANES) - rounded[i] * scale);
        memcpy(out + first, block, bytes);
    }
}

SPECIALIZED void multiply_codes(CodeType code, const Packed *packed, int panel, const uint8_t *inputs,
                                int rows, float out[][PANEL_ROWS]) {
    const MatrixFormat format = packed->matrix->format;
    const int cols = packed->matrix->cols, block_cols = 4 * block_quads(code);
    const int block_lines = block_cols * code_bits(code) / 32;
    const float fp4_factor = packed->matrix->tensor_scale / 2;
    const uint8_t *lines = panel_codes(packed, panel), *all_scales = packed->scales,
                  *all_zeros = packed->zeros;
    const size_t stride = input_bytes(cols);
    size_t at = panel_group(packed, panel, 0);
    for (int k = 0, group_end = format.group; k < cols; k += block_cols) {
        if (k == group_end) {
            group_end += format.group;
            at += PANEL_ROWS;
        }
        Codes codes = {.lines = lines};
        prefetch_groups(all_scales, at, scale_bytes(format.scale));
        if (format.has_zeros) prefetch_groups(all_zeros, at, 1);
        prefetch_lines(lines, block_lines);
        for (int s = 0; s < SLICES; s++) {
            codes.scales[s] = load_scales(all_scales, format.scale, at + s * LANES);
            if (code == CODE_FP4) {
                codes.scales[s] *= fp4_factor;
                codes.zeros[s] = splat(FP4_ZERO);
            } else if (format.has_zeros) {
                codes.zeros[s] = load_bytes(all_zeros + at + s * LANES);
            } else {
                codes.zeros[s] = splat(code == CODE_INT4 ? 8 : 128);
            }
        }
        add_block(code, &codes, (Blocks){inputs, stride, rows}, out);
        lines += block_lines * LINE_BYTES;
        inputs += sizeof(Block);
    }
}

/* With a constant number of rows and a local for the sums, these can stay in registers. */
SPECIALIZED void multiply_few(CodeType code, const Packed *packed, int panel, const uint8_t *inputs, int rows,
                              float out[][PANEL_ROWS]) {
    float sums[FEW_ROWS][PANEL_ROWS];
    for (int r = 0; r < rows; r++)
        for (int s = 0; s < SLICES; s++) save(sums[r] + s * LANES, splat(0));
    multiply_codes(code, packed, panel, inputs, rows, sums);
    for (int r = 0; r < rows; r++)
        for (int s = 0; s < SLICES; s++) save(out[r] + s * LANES, load(sums[r] + s * LANES));
}

SPECIALIZED void multiply_integers(CodeType code, const Packed *packed, int panel, const uint8_t *inputs,
                                   int rows, float out[][PANEL_ROWS]) {
    if (HOLDS_CODES && rows > 1) {
        multiply_codes(code, packed, panel, inputs, rows, out);
        return;
    }
    for (; rows >= FEW_ROWS; rows -= FEW_ROWS, out += FEW_ROWS) {
        multiply_few(code, packed, panel, inputs, FEW_ROWS, out);
        inputs += FEW_ROWS * input_bytes(packed->matrix->cols);
    }
    if (rows == 3) multiply_few(code, packed, panel, inputs, 3, out);
    if (rows == 2) multiply_few(code, packed, panel, inputs, 2, out);
    if (rows == 1) multiply_few(code, packed, panel, inputs, 1, out);
}
