#include "checkpoint/rounding.h"

#include <float.h>

#include "base/half.h"
#include "base/memory.h"

/* Rows and groups are multiples of LANES long. Loops of this fixed length become vector code. */
enum { LANES = 8, MAX_GROUP = 128 };

typedef struct {
    Matrix matrix;
    const Matrix *source;
} Rounded;

MatrixFormat rounded_format(int bits, int cols) {
    CHECK(bits == 4 || bits == 8);
    if (bits == 4) return (MatrixFormat){CODE_INT4, SCALE_BF16, MIN(32, cols), true};
    return (MatrixFormat){CODE_INT8, SCALE_BF16, MIN(MAX_GROUP, cols), false};
}

static void widen(CodeType code, const uint16_t *halves, int count, float *out) {
    for (int i = 0; i < count; i += LANES) {
        if (code == CODE_BF16)
            for (int j = 0; j < LANES; j++) out[i + j] = bf16_to_float(halves[i + j]);
        else
            for (int j = 0; j < LANES; j++) out[i + j] = f16_to_float(halves[i + j]);
    }
}

/* The range always holds zero, so that a zero point exists. */
static void find_range(const float *values, int count, float *least, float *most) {
    float low[LANES] = {0}, high[LANES] = {0};
    for (int i = 0; i < count; i += LANES) {
        for (int j = 0; j < LANES; j++) {
            low[j] = MIN(values[i + j], low[j]);
            high[j] = MAX(values[i + j], high[j]);
        }
    }
    *least = *most = 0;
    for (int j = 0; j < LANES; j++) {
        *least = MIN(low[j], *least);
        *most = MAX(high[j], *most);
    }
}

/* Rounding the step up keeps the whole range within reach of the codes. */
static float scale_for(float step) {
    uint16_t half = bf16_from_float(MAX(step, FLT_MIN));
    return bf16_to_float(bf16_to_float(half) < step ? half + 1 : half);
}

static void round_values(const float *values, int count, float scale, int zero, int top, int32_t *codes) {
    float inverse = 1 / scale, offset = (float)zero + 0.5F, limit = (float)top;
    for (int i = 0; i < count; i += LANES) {
        for (int j = 0; j < LANES; j++) {
            float code = values[i + j] * inverse + offset;
            codes[i + j] = (int32_t)MIN(code, limit); /* a NaN takes the limit */
        }
    }
}

static void round_group(const float *values, int count, CodeType code, MatrixRows out) {
    float least, most;
    int32_t codes[MAX_GROUP];
    find_range(values, count, &least, &most);
    if (code == CODE_INT8) {
        *out.scales = scale_for(MAX(most, -least) / 127);
        round_values(values, count, *out.scales, 128, 255, codes);
        for (int i = 0; i < count; i++) out.codes[i] = (uint8_t)codes[i];
        return;
    }
    *out.scales = scale_for(most / 15 - least / 15);
    float zero = 0.5F - least / *out.scales;
    *out.zeros = (uint8_t)MIN(zero, 15);
    round_values(values, count, *out.scales, *out.zeros, 15, codes);
    for (int i = 0; i < count; i += 2) out.codes[i / 2] = (uint8_t)(codes[i] | codes[i + 1] << 4);
}

static void read_rows(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    const Matrix *source = ((const Rounded *)matrix)->source;
    MatrixFormat format = matrix->format;
    uint16_t *halves = xmalloc(matrix_row_bytes(source));
    for (int row = first_row; row < first_row + rows; row++) {
        source->read(source, row, 1, (MatrixRows){.codes = (uint8_t *)halves});
        for (int first = 0; first < matrix->cols; first += format.group) {
            int count = MIN(format.group, matrix->cols - first);
            float values[MAX_GROUP];
            widen(source->format.code, halves + first, count, values);
            round_group(values, count, format.code, out);
            out.codes += count * code_bits(format.code) / 8;
            out.scales++;
            if (format.has_zeros) out.zeros++;
        }
    }
    free(halves);
}

Matrix *rounded_matrix(const Matrix *source, int bits) {
    CHECK(code_bits(source->format.code) == 16);
    Rounded *rounded = xmalloc(sizeof *rounded);
    *rounded = (Rounded){*source, source};
    rounded->matrix.format = rounded_format(bits, source->cols);
    rounded->matrix.read = read_rows;
    rounded->matrix.read_block = NULL;
    return &rounded->matrix;
}
