/* The elementwise kernels, and the table. */
#include "backend/cpu/avx2/avx2.h"

#include <math.h>

static void prepare(const Matrix *matrix, const float *x, void *input) {
    if (code_is_integer(matrix->format.code))
        avx2_quantize(matrix, x, input);
    else
        memcpy(input, x, matrix->cols * sizeof *x);
}

static void multiply(const Packed *packed, int panel, const void *inputs, int rows, float out[][PANEL_ROWS]) {
    if (code_is_integer(packed->matrix->format.code))
        avx2_multiply_integers(packed, panel, inputs, rows, out);
    else
        avx2_multiply_floats(packed, panel, inputs, rows, out);
}

static float largest(const float *x, int count) {
    __m256 lanes = _mm256_set1_ps(-INFINITY);
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        lanes = _mm256_max_ps(_mm256_loadu_ps(x + i), lanes); /* NaN loses */
    float most = largest_lane(lanes);
    for (; i < count; i++) most = x[i] > most ? x[i] : most;
    return most;
}

/* For x <= 0: exp(x) = 2^n exp(r) with |r| <= ln 2 / 2, where six Taylor terms past the first are within
 * 2e-7. Results below 1e-26 become 0, which keeps slow subnormal numbers out of later products. */
static inline __m256 exp_lanes(__m256 x) {
    static const float TERMS[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    __m256 n = _mm256_round_ps(_mm256_mul_ps(x, _mm256_set1_ps((float)M_LOG2E)),
                               _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = _mm256_fnmadd_ps(n, _mm256_set1_ps((float)M_LN2), x), sum = _mm256_set1_ps(TERMS[0]);
    for (int i = 1; i < 7; i++) sum = _mm256_fmadd_ps(sum, r, _mm256_set1_ps(TERMS[i]));
    __m256i power = _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23);
    __m256 tiny = _mm256_cmp_ps(x, _mm256_set1_ps(-60), _CMP_LT_OQ);
    return _mm256_andnot_ps(tiny, _mm256_mul_ps(sum, _mm256_castsi256_ps(power)));
}

static float exp_sum(const float *x, int count, float shift, float *out) {
    __m256 lanes = _mm256_setzero_ps();
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        __m256 values = exp_lanes(_mm256_sub_ps(_mm256_loadu_ps(x + i), _mm256_set1_ps(shift)));
        _mm256_storeu_ps(out + i, values);
        lanes = _mm256_add_ps(lanes, values);
    }
    float sum = sum_lanes(lanes);
    for (; i < count; i++) sum += out[i] = expf(x[i] - shift);
    return sum;
}

static void swiglu(float *gate, const float *up, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        /* With e = exp(-|x|), the sigmoid is e / (1 + e) below zero and 1 / (1 + e) above. */
        __m256 x = _mm256_loadu_ps(gate + i), one = _mm256_set1_ps(1);
        __m256 e = exp_lanes(_mm256_or_ps(x, _mm256_set1_ps(-0.0F)));
        __m256 sigmoid = _mm256_div_ps(_mm256_blendv_ps(one, e, x), _mm256_add_ps(one, e));
        _mm256_storeu_ps(gate + i, _mm256_mul_ps(_mm256_mul_ps(x, sigmoid), _mm256_loadu_ps(up + i)));
    }
    PLAIN_KERNELS.swiglu(gate + i, up + i, count - i);
}

const Kernels AVX2_KERNELS = {.name = "avx2",
                              .prepare = prepare,
                              .multiply = multiply,
                              .value_bytes = sizeof(uint16_t),
                              .store = avx2_store,
                              .dots = avx2_dots,
                              .mix = avx2_mix,
                              .largest = largest,
                              .exp_sum = exp_sum,
                              .swiglu = swiglu};
