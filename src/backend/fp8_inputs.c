#include "backend/fp8_inputs.h"

#include "checkpoint/minifloat.h"

void round_to_fp8_input(const float *x, int count, float *out) {
    float peak = FP8_INPUT_LEAST_PEAK;
    for (int i = 0; i < count; i++) peak = fmaxf(peak, fabsf(x[i]));
    float factor = FP8_LARGEST / peak;
    for (int i = 0; i < count; i++) out[i] = fp8_to_float(fp8_from_float(x[i] * factor)) / factor;
}

/* To E4M3's four significant bits. The GEMMs scale by powers of two to stay within its range. */
static float round_significand(float value) {
    int exponent;
    float significand = frexpf(value, &exponent);
    return ldexpf(rintf(16 * significand), exponent - 4);
}

/* FP4's groups are shorter than an mma, so their scales, which a GPU holds in BF16, are part of the operand.
 */
float round_weight_to_fp8(const Matrix *matrix, float code, float scale) {
    if (matrix->format.code == CODE_INT8) return round_significand(code) * scale;
    return round_significand(code * bf16_to_float(bf16_from_float(scale * matrix->tensor_scale)));
}

int matrix_fp8_group(const Matrix *matrix) {
    MatrixFormat format = matrix->format;
    if (code_bits(format.code) == 16 || matrix->cols > FP8_INPUT_MAX_COLS) return 0;
    if (format.code == CODE_FP4 || format.group >= matrix->cols ||
        format.group % FP8_INPUT_LONGEST_GROUP == 0)
        return FP8_INPUT_LONGEST_GROUP;

    /* More INT8 scales would cost the mma kernel a stage of its ring. */
    return format.code == CODE_INT8 ? 0 : FP8_INPUT_LEAST_GROUP;
}
