#include "backend/fp8_inputs.h"

#include "checkpoint/minifloat.h"

void round_to_fp8_input(const float *x, int count, float *out) {
    float peak = FP8_INPUT_LEAST_PEAK;
    for (int i = 0; i < count; i++) peak = fmaxf(peak, fabsf(x[i]));
    float factor = FP8_LARGEST / peak;
    for (int i = 0; i < count; i++) out[i] = fp8_to_float(fp8_from_float(x[i] * factor)) / factor;
}
