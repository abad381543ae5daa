/* The one view of a weight matrix. Every checkpoint format, dummy weights and load-time rounding end here,
 * and nothing above asks which tool wrote the file.
 *
 *     W[n, column(k)] = (code[n, k] - zero[n, k / group]) * scale[n, k / group] * tensor_scale
 *
 * column(k) is order[k], or k without an order. So y = W x is a product with x gathered as x[order[k]].
 * In a padded matrix, which only slice_inputs makes, x is shorter than `cols`: the order repeats some of
 * its indices, for columns whose weights are all zero.
 * A Matrix holds no weights itself: a back end reads row ranges, from many threads, and packs its own copy.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    CODE_BF16, /* the two 16-bit types have no scales or zero points */
    CODE_F16,
    CODE_INT4, /* unsigned; without zero points, zero is 8 */
    CODE_INT8, /* unsigned; without zero points, zero is 128 */
    CODE_FP8,  /* E4M3; zero is 0 */
    CODE_FP4,  /* E2M1; zero is 0 */
} CodeType;

/* The narrowest type that holds every scale of the matrix exactly. */
typedef enum { SCALE_BF16, SCALE_F16, SCALE_F32 } ScaleType;

typedef struct {
    CodeType code;
    ScaleType scale;
    /* Columns that share a scale: the whole row (also for 16-bit codes), a multiple of 32, or 16 for
     * CODE_FP4. The last group of a row may be short. */
    int group;
    bool has_zeros;
} MatrixFormat;

/* Where a read puts its rows. Parts that the format lacks are left alone and may be NULL. */
typedef struct {
    uint8_t *codes; /* [rows][matrix_row_bytes]; 4-bit codes have even k in the low half of a byte */
    float *scales;  /* [rows][matrix_groups] */
    uint8_t *zeros; /* [rows][matrix_groups] */
} MatrixRows;

typedef struct {
    int first_row, rows;
    int first_col, cols; /* multiples of 8 */
} MatrixBlock;

typedef struct Matrix Matrix;
struct Matrix {
    const char *name; /* the module's name in the checkpoint, for messages */
    int rows, cols;   /* cols is a multiple of 8 */
    MatrixFormat format;
    float tensor_scale;   /* 1 for all but CODE_FP4 */
    const int32_t *order; /* [cols], or NULL */
    /* Any range of rows, from any thread. It cannot fail: all checks were made when the matrix was opened. */
    void (*read)(const Matrix *matrix, int first_row, int rows, MatrixRows out);
    /* NULL, or a cheaper `read` for one who needs only some columns. The rest of `out` may be left alone. */
    void (*read_block)(const Matrix *matrix, MatrixBlock block, MatrixRows out);
};

static inline int code_bits(CodeType code) {
    return code == CODE_BF16 || code == CODE_F16 ? 16 : code == CODE_INT8 || code == CODE_FP8 ? 8 : 4;
}

static inline size_t matrix_row_bytes(const Matrix *matrix) {
    return (size_t)matrix->cols * (size_t)code_bits(matrix->format.code) / 8;
}

/* Scales in a row; 0 for 16-bit codes. */
static inline int matrix_groups(const Matrix *matrix) {
    if (code_bits(matrix->format.code) == 16) return 0;
    return (matrix->cols + matrix->format.group - 1) / matrix->format.group;
}

/* The bytes that a checkpoint spends on it: codes, scales and zero points. */
size_t matrix_bytes(const Matrix *matrix);

typedef struct {
    char text[64];
} MatrixLabel;

/* The format in words, such as "int4 group 128 with zero points". */
MatrixLabel matrix_label(const Matrix *matrix);

/* Exact weights in the model's own column order: out is [rows][cols]. Not for a padded matrix. Any thread;
 * allocates. */
void matrix_dequantize(const Matrix *matrix, int first_row, int rows, float *out);

/* A weight as some GEMM sees it, from its code less the zero point, and its group's scale. */
typedef float WeightRule(const Matrix *matrix, float code, float scale);

/* As matrix_dequantize, which is the rule NULL. */
void matrix_dequantize_by(const Matrix *matrix, WeightRule *rule, int first_row, int rows, float *out);

/* Whether two matrices of one shape hold the same weights, whatever their formats. Allocates. */
bool matrix_equal(const Matrix *a, const Matrix *b);
