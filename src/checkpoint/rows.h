/* Room on the host for rows that a Matrix reads. */
#pragma once

#include "base/memory.h"
#include "checkpoint/matrix.h"

static inline MatrixRows rows_new(const Matrix *matrix, size_t count) {
    size_t groups = count * (size_t)matrix_groups(matrix);
    return (MatrixRows){xmalloc(count * matrix_row_bytes(matrix)), xmalloc(groups * sizeof(float)),
                        xmalloc(groups)};
}

static inline void rows_free(MatrixRows rows) {
    free(rows.codes);
    free(rows.scales);
    free(rows.zeros);
}

/* The rows after the first `count`. */
static inline MatrixRows rows_skip(const Matrix *matrix, MatrixRows rows, size_t count) {
    size_t groups = count * (size_t)matrix_groups(matrix);
    return (MatrixRows){rows.codes + count * matrix_row_bytes(matrix),
                        groups ? rows.scales + groups : rows.scales,
                        matrix->format.has_zeros ? rows.zeros + groups : rows.zeros};
}
