/* 16-bit and FP8 codes times FP32 activations. A span of a panel's columns is widened to FP32 once, into at
 * most 2 KB that stay in the nearest cache, and then serves every input. Scales apply to the span's sums. */
#pragma once

#include "backend/cpu/simd/vectors.h"

enum { FLOAT_ROWS = SLICES == 1 ? 8 : 6 }; /* enough sums to hide the latency of a multiplication */

/* A span's sum is one chain of dependent multiplications. FP8 has twice as many for each byte that is read,
 * so its chains are shorter, and more of them overlap. */
SPECIALIZED int span_cols(CodeType code) { return code == CODE_FP8 ? BLOCK_COLS / 2 : BLOCK_COLS; }
SPECIALIZED int line_cols(CodeType code) { return 32 / code_bits(code); }

/* Moves E4M3 codes, extended by their signs, to F16 values that are 256 times too small. */
static inline Halves fp8_as_f16(Halves codes) { return codes << 7 & 0xBF80; }

/* Gives line_cols columns, of SLICES registers each. */
SPECIALIZED void widen_line(CodeType code, const uint8_t *line, Reals *out) {
    if (code == CODE_BF16)
        for (int s = 0; s < SLICES; s++) {
            Words pairs = load_words(line, 0, s);
            out[s] = (Reals)(pairs << 16);
            out[SLICES + s] = (Reals)(pairs & 0xFFFF0000);
        }
    if (code == CODE_F16)
        for (int i = 0; i < 2 * SLICES; i++) out[i] = load_f16((const uint16_t *)line + i * LANES);
    if (code == CODE_FP8)
        for (int i = 0; i < 4 * SLICES; i += 2)
            widen_f16(fp8_as_f16(load_signed_bytes(line + i * LANES)), out + i);
}

SPECIALIZED void add_span(CodeType code, const Column sums, const Column scales, float *out) {
    for (int s = 0; s < SLICES; s++, out += LANES)
        save(out, code == CODE_FP8 ? fused(sums[s], scales[s], load(out)) : load(out) + sums[s]);
}

/* One input needs no widened copy of a whole span. The sums keep the order that add_columns gives them. */
SPECIALIZED void add_directly(CodeType code, const uint8_t *lines, const Column scales, const float *x,
                              float *out) {
    Column sums = {0};
#pragma GCC unroll 4
    for (int k = 0; k < span_cols(code); k += line_cols(code), lines += LINE_BYTES) {
        Reals weights[4 * SLICES];
        prefetch_lines(lines, 1);
        widen_line(code, lines, weights);
        for (int j = 0; j < line_cols(code); j++)
            for (int s = 0; s < SLICES; s++)
                sums[s] = fused(weights[j * SLICES + s], splat(x[k + j]), sums[s]);
    }
    add_span(code, sums, scales, out);
}

typedef struct {
    Reals weights[BLOCK_COLS * SLICES];
    Column scales;
    int cols;
} Widened;

SPECIALIZED void add_columns(CodeType code, int rows, const Widened *span, const float *x, size_t stride,
                             float out[][PANEL_ROWS]) {
    Column sums[FLOAT_ROWS];
    for (int r = 0; r < rows; r++)
        for (int s = 0; s < SLICES; s++) sums[r][s] = splat(0);
#pragma GCC unroll 4
    for (int k = 0; k < span->cols; k++)
        for (int r = 0; r < rows; r++) {
            Reals input = splat(x[r * stride + k]);
            for (int s = 0; s < SLICES; s++)
                sums[r][s] = fused(span->weights[k * SLICES + s], input, sums[r][s]);
        }
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) add_span(code, sums[r], span->scales, out[r]);
}

SPECIALIZED void add_widened(CodeType code, const Widened *span, const float *x, size_t stride, int rows,
                             float out[][PANEL_ROWS]) {
    int r = 0;
    for (; r + FLOAT_ROWS <= rows; r += FLOAT_ROWS)
        add_columns(code, FLOAT_ROWS, span, x + r * stride, stride, out + r);
    for (; r + 4 <= rows; r += 4) add_columns(code, 4, span, x + r * stride, stride, out + r);
    switch (rows - r) {
    case 1: add_columns(code, 1, span, x + r * stride, stride, out + r); break;
    case 2: add_columns(code, 2, span, x + r * stride, stride, out + r); break;
    case 3: add_columns(code, 3, span, x + r * stride, stride, out + r); break;
    }
}

SPECIALIZED void multiply_floats(CodeType code, const Packed *packed, int panel, const float *x, int rows,
                                 float out[][PANEL_ROWS]) {
    const MatrixFormat format = packed->matrix->format;
    const int cols = packed->matrix->cols, span_lines = span_cols(code) / line_cols(code);
    const uint8_t *lines = panel_codes(packed, panel);
    size_t at = panel_group(packed, panel, 0);
    Column scales = {0};
    for (int k = 0, group_end = 0; k < cols; k += span_cols(code), lines += span_lines * LINE_BYTES) {
        if (code == CODE_FP8 && k == group_end) {
            prefetch_groups(packed->scales, at, scale_bytes(format.scale));
            for (int s = 0; s < SLICES; s++)
                scales[s] = 256 * load_scales(packed->scales, format.scale, at + s * LANES);
            group_end += format.group;
            at += PANEL_ROWS;
        }
        if (rows == 1 && k + span_cols(code) <= cols) {
            add_directly(code, lines, scales, x + k, out[0]);
            continue;
        }
        Widened span;
        span.cols = MIN(span_cols(code), cols - k);
        for (int s = 0; s < SLICES; s++) span.scales[s] = scales[s];
        prefetch_lines(lines, span_lines);
        for (int i = 0; i < span_lines; i++)
            widen_line(code, lines + i * LINE_BYTES, span.weights + i * line_cols(code) * SLICES);
        add_widened(code, &span, x + k, input_bytes(cols) / sizeof *x, rows, out);
    }
}
