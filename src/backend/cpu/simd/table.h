/* The elementwise kernels, and the table of all. */
#pragma once

#include "backend/cpu/simd/delta_rule.h"
#include "backend/cpu/simd/floats.h"
#include "backend/cpu/simd/integers.h"
#include "backend/cpu/simd/stored.h"

static void prepare(const Matrix *matrix, const float *x, void *input) {
    if (takes_8_bit_inputs(matrix->format.code))
        quantize(matrix, x, input);
    else
        memcpy(input, x, matrix->cols * sizeof *x);
}

static void multiply(const Packed *packed, int panel, const void *inputs, int rows, float out[][PANEL_ROWS]) {
    memset(out, 0, rows * sizeof *out);
    switch (packed->matrix->format.code) {
    case CODE_INT4: multiply_integers(CODE_INT4, packed, panel, inputs, rows, out); break;
    case CODE_INT8: multiply_integers(CODE_INT8, packed, panel, inputs, rows, out); break;
    case CODE_BF16: multiply_floats(CODE_BF16, packed, panel, inputs, rows, out); break;
    case CODE_F16: multiply_floats(CODE_F16, packed, panel, inputs, rows, out); break;
    case CODE_FP8: multiply_floats(CODE_FP8, packed, panel, inputs, rows, out); break;
    case CODE_FP4: multiply_integers(CODE_FP4, packed, panel, inputs, rows, out); break;
    }
}

static float largest(const float *x, int count) {
    Reals most = splat(-INFINITY);
    int i = 0;
    for (; i + LANES <= count; i += LANES) most = larger(load(x + i), most);
    if (i < count) most = larger(load_some(x + i, count - i, -INFINITY), most);
    return largest_lane(most);
}

/* For x <= 0: exp(x) = 2^n exp(r) with |r| <= ln 2 / 2, where six Taylor terms past the first are within
 * 2e-7. Results below 1e-26 become 0, which keeps slow subnormal numbers out of later products. */
static inline Reals exp_lanes(Reals x) {
    static const float TERMS[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    Reals n = nearest(x * (float)M_LOG2E), r = fused(n, splat((float)-M_LN2), x), sum = splat(TERMS[0]);
    for (int i = 1; i < 7; i++) sum = fused(sum, r, splat(TERMS[i]));
    Reals power = (Reals)(((Words) __builtin_convertvector(n, Ints) + 127) << 23);
    return choose(x < -60, splat(0), sum * power);
}

static float exp_sum(const float *x, int count, float shift, float *out) {
    Reals sums = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        Reals values = exp_lanes(load(x + i) - shift);
        save(out + i, values);
        sums += values;
    }
    if (i < count) {
        Reals values = exp_lanes(load_some(x + i, count - i, -INFINITY) - shift);
        sums += values;
        memcpy(out + i, &values, (count - i) * sizeof *out);
    }
    return sum_lanes(sums);
}

static void swiglu(float *gate, const float *up, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        /* With e = exp(-|x|), the sigmoid is e / (1 + e) below zero and 1 / (1 + e) above. */
        Reals x = load(gate + i), e = exp_lanes(-magnitude(x));
        save(gate + i, x * (choose(x < 0, e, splat(1)) / (1 + e)) * load(up + i));
    }
    PLAIN_KERNELS.swiglu(gate + i, up + i, count - i);
}

#define VECTOR_KERNELS(isa)                                                                                  \
    {                                                                                                        \
        .name = (isa), .wide_vectors = LANES == 16, .prepare = prepare, .remainder = quantize_remainder,     \
        .multiply = multiply, .value_bytes = sizeof(uint16_t), .store = store, .dots = dots,                 \
        .dots_across = dots_across, .mix = mix, .largest = largest, .exp_sum = exp_sum, .swiglu = swiglu,    \
        .delta_rule = delta_rule                                                                             \
    }
