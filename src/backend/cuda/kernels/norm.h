/* From the FP32 residual stream to a matrix's BF16 input. */
#pragma once

#include "backend/cuda/kernels/matmul.h"

C_BEGIN
#include "model/program.h"

enum { MAX_HIDDEN = 16384 };

/* Experts' results that the residual stream is still owed: x[row] += weights[row][j] *
 * values[places[row][j]], unless that place is negative. Without places, values is [top_k][count] rows, to
 * be added as they are. */
typedef struct {
    const Bf16 *values; /* NULL if nothing is owed */
    const int32_t *places;
    const float *weights;
    int top_k;
} ExpertSum;

typedef struct {
    float *x;
    int count, hidden;
    int stride;          /* of x; 0 means hidden */
    const int32_t *rows; /* out's row i comes from x's row rows[i]; or NULL */
    ExpertSum owed;      /* paid first */
    Norm norm;           /* NORM_NONE only pays */
    Bf16 *out;
} NormRows;

void launch_norm(const Gpu *gpu, const NormRows *norm);

/* out = x + what it is owed, without a norm. x is left as zeros. */
void launch_take_terms(const Gpu *gpu, const NormRows *terms);

/* For a matrix with its own column order: out[i][k] = x[i][order[k]]. x, its rows and its experts are those
 * of `matmul`, and `orders` has an entry for each expert, or just one. A NULL order copies. */
void launch_reorder(const Gpu *gpu, const Matmul *matmul, const int32_t *const *orders, Bf16 *out);

/* out[i] = x[rows[i]], for rows of a multiple of 16 bytes. `order`, unless NULL, lists the i; negative ones
 * are skipped. Copies of one row should be neighbours in it, so that the row is read from memory once. */
void launch_pick_rows(const Gpu *gpu, const void *x, size_t row_bytes, const int32_t *rows,
                      const int32_t *order, int count, void *out);
C_END
