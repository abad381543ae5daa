/* Float codes times FP32 activations. A block of a panel is widened to FP32 once, into 2 KB that stay in the
 * nearest cache, and then serves every input. */
#include "backend/cpu/avx2/avx2.h"
#include "base/memory.h"

enum { TILE_ROWS = 6 }; /* twelve sums, two weights and an input fill the registers */

typedef __m256 Column[HALVES];

/* Each word holds two F16 values of one row. */
static inline void split_f16(__m256i words, __m256 *first, __m256 *second) {
    __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    __m256i sorted =
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(order)), 0xD8);
    *first = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    *second = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

/* Moves the E4M3 code in the upper byte of each 16 bits to an F16 that is 256 times too small. */
static inline __m256i fp8_as_f16(__m256i words) {
    return _mm256_and_si256(_mm256_srai_epi16(words, 1), _mm256_set1_epi16((short)0xBF80));
}

static inline __m256 fp4_values(__m256i low_codes) {
    __m256 sizes = _mm256_permutevar8x32_ps(_mm256_setr_ps(0, 0.5F, 1, 1.5F, 2, 3, 4, 6), low_codes);
    __m256 signs =
        _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32(low_codes, 28)), _mm256_set1_ps(-0.0F));
    return _mm256_or_ps(sizes, signs);
}

SPECIALIZED void widen_words(CodeType code, __m256i words, __m256 scales, Column *out, int half) {
    if (code == CODE_BF16) {
        out[0][half] = _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
        out[1][half] = _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(~0xFFFF)));
    } else if (code == CODE_F16) {
        split_f16(words, &out[0][half], &out[1][half]);
    } else if (code == CODE_FP8) {
        __m256 values[4];
        split_f16(fp8_as_f16(_mm256_slli_epi16(words, 8)), &values[0], &values[2]);
        split_f16(fp8_as_f16(words), &values[1], &values[3]);
        for (int k = 0; k < 4; k++) out[k][half] = _mm256_mul_ps(values[k], scales);
    } else {
        for (int k = 0; k < 8; k++)
            out[k][half] = _mm256_mul_ps(fp4_values(_mm256_srli_epi32(words, 4 * k)), scales);
    }
}

/* Works in halves of a block, the smallest group. `count` columns are real and the rest are padding. */
SPECIALIZED void widen_block(CodeType code, const Packed *packed, int panel, int first, int count,
                             Column *out) {
    const Matrix *matrix = packed->matrix;
    const int bits = code_bits(code), step = BLOCK_COLS / 2;
    const uint8_t *lines = panel_codes(packed, panel) + first / BLOCK_COLS * bits * LINE_BYTES;
    __m256 factor = _mm256_set1_ps(code == CODE_FP8 ? 256 * matrix->tensor_scale : matrix->tensor_scale);
    prefetch_lines(lines, bits);
    for (int k = 0; k < count; k += step, lines += bits / 2 * LINE_BYTES) {
        size_t at = bits == 16 ? 0 : panel_group(packed, panel, (first + k) / matrix->format.group);
        for (int half = 0; half < HALVES; half++) {
            __m256 scales = factor;
            if (bits < 16)
                scales = _mm256_mul_ps(load_scales(packed, matrix->format.scale, at + half * LANES), factor);
            for (int line = 0; line < bits / 2; line++)
                widen_words(code, load_words(lines, line, half), scales, out + k + line * 32 / bits, half);
        }
    }
}

SPECIALIZED void accumulate(int rows, Column *weights, int count, const float *x, size_t stride,
                            float out[][PANEL_ROWS]) {
    __m256 sums[TILE_ROWS][HALVES];
    for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = _mm256_setzero_ps();
#pragma GCC unroll 4
    for (int k = 0; k < count; k++)
        for (int r = 0; r < rows; r++) {
            __m256 input = _mm256_set1_ps(x[r * stride + k]);
            for (int half = 0; half < HALVES; half++)
                sums[r][half] = _mm256_fmadd_ps(weights[k][half], input, sums[r][half]);
        }
    for (int r = 0; r < rows; r++)
        for (int half = 0; half < HALVES; half++) {
            float *at = out[r] + half * LANES;
            _mm256_storeu_ps(at, _mm256_add_ps(_mm256_loadu_ps(at), sums[r][half]));
        }
}

void avx2_multiply_floats(const Packed *packed, int panel, const void *inputs, int rows,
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
        for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
            accumulate(TILE_ROWS, weights, count, x + r * stride, stride, out + r);
        switch (rows - r) {
        case 1: accumulate(1, weights, count, x + r * stride, stride, out + r); break;
        case 2: accumulate(2, weights, count, x + r * stride, stride, out + r); break;
        case 3: accumulate(3, weights, count, x + r * stride, stride, out + r); break;
        case 4: accumulate(4, weights, count, x + r * stride, stride, out + r); break;
        case 5: accumulate(5, weights, count, x + r * stride, stride, out + r); break;
        }
    }
}
