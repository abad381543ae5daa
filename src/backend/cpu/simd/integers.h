/* Integer codes times activations rounded to 8 bits, with a scale for each block of 32. The sum of a block is
 * exact, so it does not matter which instructions make it, or how many inputs they take at once. */
#pragma once

#include "backend/cpu/simd/vectors.h"

static inline void quantize_block(const float *x, bool even_first, Block *block) {
    Reals most = {0}, sum = {0};
    for (int i = 0; i < BLOCK_PARTS; i++) most = larger(magnitude(load(x + i * LANES)), most);
    float peak = largest_lane(most), factor = peak > 0x1p-120F ? 127 / peak : 0;
    Ints values[BLOCK_PARTS];
    for (int i = 0; i < BLOCK_PARTS; i++) {
        Reals rounded = nearest(load(x + i * LANES) * factor);
        values[i] = __builtin_convertvector(rounded, Ints);
        sum += rounded; /* in floats, so that a NaN reaches the result */
    }
    Bytes bytes[2];
    narrow(values, bytes);
    for (int i = 0; i < 2; i++) {
        Bytes b = bytes[i];
        if (even_first)
            b = __builtin_shufflevector(b, b, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
        memcpy(block->quads + 4 * i, &b, sizeof b);
    }
    block->scale = peak / 127;
    block->sum = sum_lanes(sum);
}

static void quantize(const Matrix *matrix, const float *x, Block *blocks) {
    int whole = matrix->cols / BLOCK_COLS, rest = matrix->cols % BLOCK_COLS;
    bool even_first = matrix->format.code == CODE_INT4;
    for (int b = 0; b < whole; b++) quantize_block(x + b * BLOCK_COLS, even_first, blocks + b);
    if (rest == 0) return;
    float padded[BLOCK_COLS] = {0};
    quantize_block(memcpy(padded, x + whole * BLOCK_COLS, rest * sizeof *x), even_first, blocks + whole);
}

/* A block of LANES matrix rows, which stays in registers while all inputs pass by. */
typedef struct {
    Words codes[QUADS];
    Reals zeros, scales;
} Slice;

SPECIALIZED void add_blocks(int rows, const Slice *slice, const uint8_t *inputs, size_t stride, float *out) {
    const Block *blocks[DOT_ROWS];
    Ints sums[DOT_ROWS];
    for (int r = 0; r < rows; r++) blocks[r] = (const Block *)(inputs + r * stride);
    dot_blocks(rows, slice->codes, blocks, sums);
    for (int r = 0; r < rows; r++, out += PANEL_ROWS) {
        Reals dot = fused(-slice->zeros, splat(blocks[r]->sum), __builtin_convertvector(sums[r], Reals));
        save(out, fused(dot, slice->scales * blocks[r]->scale, load(out)));
    }
}

SPECIALIZED void add_slice(const Slice *slice, const uint8_t *inputs, size_t stride, int rows, float *out) {
    int r = 0;
    for (; r + DOT_ROWS <= rows; r += DOT_ROWS)
        add_blocks(DOT_ROWS, slice, inputs + r * stride, stride, out + r * PANEL_ROWS);
    for (; r < rows; r++) add_blocks(1, slice, inputs + r * stride, stride, out + r * PANEL_ROWS);
}

static inline Words low_nibbles(Words words) { return words & 0x0F0F0F0F; }
static inline Words high_nibbles(Words words) { return low_nibbles(words >> 4); }

SPECIALIZED void multiply_block(CodeType code, const uint8_t *lines, int index, Reals zeros, Reals scales,
                                const uint8_t *inputs, size_t stride, int rows, float *out) {
    Slice slice = {.zeros = zeros, .scales = scales};
    if (code == CODE_INT4) {
        for (int j = 0; j < QUADS; j += 2) {
            slice.codes[j] = low_nibbles(load_words(lines, j / 2, index));
            slice.codes[j + 1] = high_nibbles(load_words(lines, j / 2, index));
        }
    } else if (DOT_BITS == 8) {
        for (int j = 0; j < QUADS; j++)
            slice.codes[j] = load_words(lines, j, index) ^ (DOT_SIGNED ? 0x80808080 : 0);
        if (DOT_SIGNED) slice.zeros -= 128;
    } else {
        /* As two 4-bit codes. The zero point is split likewise, which keeps both sums small. */
        Reals high_zeros = nearest(zeros * 0.0625F);
        for (int j = 0; j < QUADS; j++) slice.codes[j] = low_nibbles(load_words(lines, j, index));
        slice.zeros = zeros - high_zeros * 16;
        add_slice(&slice, inputs, stride, rows, out);
        for (int j = 0; j < QUADS; j++) slice.codes[j] = high_nibbles(load_words(lines, j, index));
        slice.zeros = high_zeros;
        slice.scales = scales * 16;
    }
    add_slice(&slice, inputs, stride, rows, out);
}

SPECIALIZED void multiply_codes(CodeType code, const Packed *packed, int panel, const uint8_t *inputs,
                                int rows, float out[][PANEL_ROWS]) {
    enum { AHEAD = 16 * PANEL_ROWS };
    const MatrixFormat format = packed->matrix->format;
    const int cols = packed->matrix->cols, block_lines = code_bits(code);
    const uint8_t *lines = panel_codes(packed, panel), *all_scales = packed->scales,
                  *all_zeros = packed->zeros;
    size_t stride = input_bytes(cols), at = panel_group(packed, panel, 0);
    for (int k = 0; k < cols; at += PANEL_ROWS) {
        Reals scales[SLICES], zeros[SLICES];
        __builtin_prefetch(all_scales + (at + AHEAD) * scale_bytes(format.scale));
        if (format.has_zeros) __builtin_prefetch(all_zeros + at + AHEAD);
        for (int s = 0; s < SLICES; s++) {
            scales[s] = load_scales(all_scales, format.scale, at + s * LANES);
            zeros[s] = format.has_zeros ? load_bytes(all_zeros + at + s * LANES)
                                        : splat(code == CODE_INT4 ? 8 : 128);
        }
        for (int end = MIN(k + format.group, cols); k < end; k += BLOCK_COLS) {
            prefetch_lines(lines, block_lines);
#pragma GCC unroll 4
            for (int s = 0; s < SLICES; s++)
                multiply_block(code, lines, s, zeros[s], scales[s], inputs, stride, rows, out[0] + s * LANES);
            lines += block_lines * LINE_BYTES;
            inputs += sizeof(Block);
        }
    }
}

SPECIALIZED void multiply_integers(CodeType code, const Packed *packed, int panel, const void *inputs,
                                   int rows, float out[][PANEL_ROWS]) {
    if (rows > 1) {
        memset(out, 0, rows * sizeof *out);
        multiply_codes(code, packed, panel, inputs, rows, out);
        return;
    }
    float sums[1][PANEL_ROWS] = {{0}}; /* a local, which can stay in registers */
    multiply_codes(code, packed, panel, inputs, 1, sums);
    memcpy(out, sums, sizeof sums);
}
