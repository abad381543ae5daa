#include "checkpoint/matrix.h"

#include <stdio.h>
#include <string.h>

#include "checkpoint/minifloat.h"
#include "checkpoint/rows.h"

size_t matrix_bytes(const Matrix *matrix) {
    MatrixFormat format = matrix->format;
    size_t groups = (size_t)matrix->rows * (size_t)matrix_groups(matrix);
    /* NVFP4 files hold their scales as E4M3. */
    size_t scale_bytes = format.code == CODE_FP4 ? 1 : format.scale == SCALE_F32 ? 4 : 2;
    size_t zero_bytes = format.has_zeros ? groups * (size_t)code_bits(format.code) / 8 : 0;
    return (size_t)matrix->rows * matrix_row_bytes(matrix) + groups * scale_bytes + zero_bytes;
}

MatrixLabel matrix_label(const Matrix *matrix) {
    static const char *const codes[] = {[CODE_BF16] = "BF16", [CODE_F16] = "F16", [CODE_INT4] = "int4",
                                        [CODE_INT8] = "int8", [CODE_FP8] = "FP8", [CODE_FP4] = "NVFP4"};
    MatrixFormat format = matrix->format;
    char group[24] = "";
    if (matrix_groups(matrix) == 1) strcpy(group, " per row");
    if (matrix_groups(matrix) > 1) snprintf(group, sizeof group, " group %d", format.group);
    MatrixLabel label;
    snprintf(label.text, sizeof label.text, "%s%s%s%s", codes[format.code], group,
             format.has_zeros ? " with zero points" : "", matrix->order ? ", reordered" : "");
    return label;
}

static float code_value(CodeType code, const uint8_t *codes, size_t k) {
    switch (code) {
    case CODE_BF16: return bf16_to_float((uint16_t)(codes[2 * k] | codes[2 * k + 1] << 8));
    case CODE_F16: return f16_to_float((uint16_t)(codes[2 * k] | codes[2 * k + 1] << 8));
    case CODE_INT4: return (float)(codes[k / 2] >> (k % 2 * 4) & 15);
    case CODE_INT8: return codes[k];
    case CODE_FP8: return fp8_to_float(codes[k]);
    case CODE_FP4: return fp4_to_float(codes[k / 2] >> (k % 2 * 4) & 15);
    }
    return 0;
}

static void dequantize_row(const Matrix *matrix, WeightRule *rule, MatrixRows row, float *out) {
    MatrixFormat format = matrix->format;
    bool scaled = matrix_groups(matrix) > 0;
    int group = scaled ? format.group : matrix->cols;
    float middle = format.code == CODE_INT4 ? 8.0F : format.code == CODE_INT8 ? 128.0F : 0.0F;
    for (int first = 0, g = 0; first < matrix->cols; first += group, g++) {
        float zero = format.has_zeros ? (float)row.zeros[g] : middle;
        float scale = scaled ? row.scales[g] : 1;
        for (int k = first; k < MIN(first + group, matrix->cols); k++) {
            float code = code_value(format.code, row.codes, (size_t)k) - zero;
            out[matrix->order ? matrix->order[k] : k] =
                rule ? rule(matrix, code, scale) : code * scale * matrix->tensor_scale;
        }
    }
}

void matrix_dequantize(const Matrix *matrix, int first_row, int rows, float *out) {
    matrix_dequantize_by(matrix, NULL, first_row, rows, out);
}

void matrix_dequantize_by(const Matrix *matrix, WeightRule *rule, int first_row, int rows, float *out) {
    enum { BLOCK_ROWS = 64 };
    MatrixRows block = rows_new(matrix, (size_t)MIN(rows, BLOCK_ROWS));
    for (int done = 0; done < rows; done += BLOCK_ROWS) {
        int count = MIN(BLOCK_ROWS, rows - done);
        matrix->read(matrix, first_row + done, count, block);
        for (size_t r = 0; r < (size_t)count; r++)
            dequantize_row(matrix, rule, rows_skip(matrix, block, r),
                           out + ((size_t)done + r) * (size_t)matrix->cols);
    }
    rows_free(block);
}

bool matrix_equal(const Matrix *a, const Matrix *b) {
    enum { BLOCK_ROWS = 64 };
    /* Two 16-bit tables may have billions of weights, so equal codes spare the conversion. */
    bool same_codes = a->format.code == b->format.code && code_bits(a->format.code) == 16;
    float *left = xmalloc(sizeof(float) * BLOCK_ROWS * (size_t)a->cols);
    float *right = xmalloc(sizeof(float) * BLOCK_ROWS * (size_t)a->cols);
    bool equal = true;
    for (int first = 0; equal && first < a->rows; first += BLOCK_ROWS) {
        int rows = MIN(BLOCK_ROWS, a->rows - first);
        if (same_codes) {
            a->read(a, first, rows, (MatrixRows){.codes = (uint8_t *)left});
            b->read(b, first, rows, (MatrixRows){.codes = (uint8_t *)right});
        } else {
            matrix_dequantize(a, first, rows, left);
            matrix_dequantize(b, first, rows, right);
        }
        equal =
            memcmp(left, right,
                   (size_t)rows * (same_codes ? matrix_row_bytes(a) : sizeof(float) * (size_t)a->cols)) == 0;
    }
    free(left);
    free(right);
    return equal;
}
