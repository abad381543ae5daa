/* Products with vectors stored in F16. Both work in tiles of three rows by four, so that a conversion serves
 * three multiplications and twelve sums stay in registers. */
#include <math.h>

#include "backend/cpu/avx2/avx2.h"
#include "base/memory.h"

enum { TILE_ROWS = 3, TILE_WIDTH = 4 };

#define LARGEST_F16 65504.0F

/* Values out of range saturate: an infinity would turn every later score into a NaN. */
void avx2_store(const float *x, int count, void *out) {
    uint16_t *halves = out;
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        __m256 low = _mm256_min_ps(_mm256_set1_ps(LARGEST_F16), _mm256_loadu_ps(x + i));
        __m256 bounded = _mm256_max_ps(_mm256_set1_ps(-LARGEST_F16), low);
        _mm_storeu_si128((void *)(halves + i), _mm256_cvtps_ph(bounded, _MM_FROUND_TO_NEAREST_INT));
    }
    for (; i < count; i++)
        halves[i] = f16_from_float(fabsf(x[i]) > LARGEST_F16 ? copysignf(LARGEST_F16, x[i]) : x[i]);
}

static inline __m128 sum_each(const __m256 sums[TILE_WIDTH]) {
    __m256 all = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    return _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
}

/* A tile at the end repeats the last vector, and keeps only `count` of its results. */
SPECIALIZED void dot_tile(int rows, const float *x, size_t x_stride, const uint16_t *const at[TILE_WIDTH],
                          int count, int width, float *out, size_t out_stride) {
    __m256 sums[TILE_ROWS][TILE_WIDTH];
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < TILE_WIDTH; i++) sums[r][i] = _mm256_setzero_ps();
    for (int d = 0; d + LANES <= width; d += LANES) {
        __m256 inputs[TILE_ROWS];
        for (int r = 0; r < rows; r++) inputs[r] = _mm256_loadu_ps(x + r * x_stride + d);
        for (int i = 0; i < TILE_WIDTH; i++) {
            __m256 vector = load_f16(at[i] + d);
            for (int r = 0; r < rows; r++) sums[r][i] = _mm256_fmadd_ps(inputs[r], vector, sums[r][i]);
        }
    }
    __m128i wanted = _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(0, 1, 2, 3));
    for (int r = 0; r < rows; r++) {
        __m128 dots = sum_each(sums[r]);
        if (count >= TILE_WIDTH)
            _mm_storeu_ps(out + r * out_stride, dots);
        else
            _mm_maskstore_ps(out + r * out_stride, wanted, dots);
    }
}

SPECIALIZED void dot_rows(int rows, Floats x, int first, Stored vectors, Floats out) {
    for (int i = 0; i < vectors.count; i += TILE_WIDTH) {
        const uint16_t *at[TILE_WIDTH];
        for (int j = 0; j < TILE_WIDTH; j++) at[j] = vectors.at[MIN(i + j, vectors.count - 1)];
        dot_tile(rows, floats_row(x, first), x.stride, at, vectors.count - i, vectors.width,
                 floats_row(out, first) + i, out.stride);
    }
}

void avx2_dots(Floats x, Stored vectors, Floats out) {
    int r = 0;
    for (; r + TILE_ROWS <= x.rows; r += TILE_ROWS) dot_rows(TILE_ROWS, x, r, vectors, out);
    if (x.rows - r == 2) dot_rows(2, x, r, vectors, out);
    if (x.rows - r == 1) dot_rows(1, x, r, vectors, out);
    for (int d = vectors.width / LANES * LANES; d < vectors.width; d++)
        for (r = 0; r < x.rows; r++)
            for (int i = 0; i < vectors.count; i++)
                floats_row(out, r)[i] +=
                    floats_row(x, r)[d] * f16_to_float(((const uint16_t *)vectors.at[i])[d]);
}

/* `parts` registers of each row, from value `d` on. */
SPECIALIZED void mix_tile(int rows, int parts, const float *weights, size_t stride, Stored vectors, int d,
                          float *out, size_t out_stride) {
    __m256 sums[TILE_ROWS][TILE_WIDTH];
    for (int r = 0; r < rows; r++)
        for (int p = 0; p < parts; p++) sums[r][p] = _mm256_loadu_ps(out + r * out_stride + d + p * LANES);
    for (int i = 0; i < vectors.count; i++) {
        const uint16_t *at = (const uint16_t *)vectors.at[i] + d;
        __m256 factors[TILE_ROWS];
        for (int r = 0; r < rows; r++) factors[r] = _mm256_set1_ps(weights[r * stride + i]);
        for (int p = 0; p < parts; p++) {
            __m256 vector = load_f16(at + p * LANES);
            for (int r = 0; r < rows; r++) sums[r][p] = _mm256_fmadd_ps(factors[r], vector, sums[r][p]);
        }
    }
    for (int r = 0; r < rows; r++)
        for (int p = 0; p < parts; p++) _mm256_storeu_ps(out + r * out_stride + d + p * LANES, sums[r][p]);
}

SPECIALIZED void mix_columns(int parts, Floats weights, Stored vectors, int d, Floats out) {
    for (int r = 0; r < weights.rows; r += TILE_ROWS) {
        const float *from = floats_row(weights, r);
        float *to = floats_row(out, r);
        switch (weights.rows - r) {
        case 1: mix_tile(1, parts, from, weights.stride, vectors, d, to, out.stride); break;
        case 2: mix_tile(2, parts, from, weights.stride, vectors, d, to, out.stride); break;
        default: mix_tile(TILE_ROWS, parts, from, weights.stride, vectors, d, to, out.stride); break;
        }
    }
}

void avx2_mix(Floats weights, Stored vectors, Floats out) {
    int d = 0;
    for (; d + TILE_WIDTH * LANES <= vectors.width; d += TILE_WIDTH * LANES)
        mix_columns(TILE_WIDTH, weights, vectors, d, out);
    for (; d + LANES <= vectors.width; d += LANES) mix_columns(1, weights, vectors, d, out);
    for (; d < vectors.width; d++)
        for (int r = 0; r < weights.rows; r++)
            for (int i = 0; i < vectors.count; i++)
                floats_row(out, r)[d] +=
                    floats_row(weights, r)[i] * f16_to_float(((const uint16_t *)vectors.at[i])[d]);
}
