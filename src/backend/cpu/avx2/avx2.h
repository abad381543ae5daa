/* The kernels for AVX2 with FMA and F16C. Only this folder is compiled for them, and only it includes this.
 */
#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels.h"

/* For functions whose constant arguments must fold away, so that their arrays live in registers. */
#define SPECIALIZED static inline __attribute__((always_inline))

enum { LANES = 8, HALVES = PANEL_ROWS / LANES };

/* The two families of Kernels.multiply: INT4 and INT8 codes, and all others. */
void avx2_quantize(const Matrix *matrix, const float *x, void *input);
void avx2_multiply_integers(const Packed *packed, int panel, const void *inputs, int rows,
                            float out[][PANEL_ROWS]);
void avx2_multiply_floats(const Packed *packed, int panel, const void *inputs, int rows,
                          float out[][PANEL_ROWS]);

/* Stored values are F16. */
void avx2_store(const float *x, int count, void *out);
void avx2_dots(Floats x, Stored vectors, Floats out);
void avx2_mix(Floats weights, Stored vectors, Floats out);

static inline __m256 load_f16(const uint16_t *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves));
}

/* One half of a line: a word for each of eight rows. */
static inline __m256i load_words(const uint8_t *lines, int line, int half) {
    return _mm256_load_si256((const __m256i *)(lines + line * LINE_BYTES) + half);
}

/* `at` is as panel_group gives it. */
static inline __m256 load_scales(const Packed *packed, ScaleType type, size_t at) {
    const uint16_t *halves = (const uint16_t *)packed->scales + at;
    if (type == SCALE_F32) return _mm256_loadu_ps((const float *)packed->scales + at);
    if (type == SCALE_F16) return load_f16(halves);
    return _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)halves)), 16));
}

/* Panels follow each other in memory, so this also runs on into the next one. */
SPECIALIZED void prefetch_lines(const uint8_t *lines, int count) {
    enum { AHEAD_BYTES = 2048 };
    for (int i = 0; i < count; i++) __builtin_prefetch(lines + AHEAD_BYTES + i * LINE_BYTES);
}

static inline float sum_lanes(__m256 x) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

static inline float largest_lane(__m256 x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}
