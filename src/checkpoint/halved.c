#include "checkpoint/halved.h"

#include "base/half.h"
#include "base/memory.h"

typedef struct {
    Matrix matrix;
    const Matrix *source;
} Halved;

static void halve_codes(CodeType code, uint8_t *codes, size_t count) {
    for (uint8_t *at = codes; at < codes + 2 * count; at += 2) {
        uint16_t bits;
        memcpy(&bits, at, sizeof bits);
        bits = code == CODE_BF16 ? bf16_from_float(bf16_to_float(bits) / 2)
                                 : f16_from_float(f16_to_float(bits) / 2);
        memcpy(at, &bits, sizeof bits);
    }
}

static void read_halved(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    const Matrix *source = ((const Halved *)matrix)->source;
    source->read(source, first_row, rows, out);
    CodeType code = matrix->format.code;
    if (code_bits(code) == 16) halve_codes(code, out.codes, (size_t)rows * (size_t)matrix->cols);
    for (size_t i = 0; code != CODE_FP4 && i < (size_t)rows * (size_t)matrix_groups(matrix); i++)
        out.scales[i] /= 2;
}

Matrix *halved_matrix(const Matrix *source) {
    Halved *halved = xmalloc(sizeof *halved);
    *halved = (Halved){*source, source};
    Matrix *matrix = &halved->matrix;
    matrix->read = read_halved;
    matrix->read_block = NULL;
    if (matrix->format.code == CODE_FP4) matrix->tensor_scale /= 2;
    /* Small scales are subnormal in F16, where a half would not be exact. */
    if (matrix->format.scale == SCALE_F16) matrix->format.scale = SCALE_F32;
    return matrix;
}
