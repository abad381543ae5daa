/* From the FP32 residual stream to a GEMM's BF16 input. */
#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN
#include "model/program.h"

enum { MAX_HIDDEN = 16384 };

/* A residual add that was left to the next norm: x[row] += weights[row][j] * values[rows[row][j]] for each j
 * below `terms`, unless that row is negative. Without `rows`, values is [terms][count] rows, which are added
 * as they are. */
typedef struct {
    const Bf16 *values; /* NULL if none is pending */
    const int32_t *rows;
    const float *weights;
    int terms;
} PendingAdd;

/* A block for each row. */
typedef struct {
    float *x;
    int count, hidden;
    int stride;          /* of x; 0 means hidden */
    const int32_t *rows; /* out's row i comes from x's row rows[i]; or NULL */
    PendingAdd pending;  /* added first; not with `rows` */
    Norm norm;           /* NORM_NONE only adds */
    Bf16 *out;
    uint8_t *fp8_out; /* the same rows as in fp8_rows.h; or NULL */
    int vectors;      /* of four values, that each thread keeps in registers: 2 or 4 */
} NormRows;

void launch_norm(const Launch *launch, const NormRows *norm);

/* An empty partial sum, to which nothing has been added yet: -0, which a GEMM all but never gives. */
#define UNTOUCHED_SUM (-0.0F)

/* A rank's partial sums for an all-reduce: out = x + the pending add, without a norm. x is left empty. */
void launch_take_partial_sums(const Launch *launch, const NormRows *sums);

/* The input of the MTP layer's eh_proj: out = concat(embed_norm(embedded), state_norm(final_norm(states))),
 * with RMS norms. The grid is (rows, 2). */
typedef struct {
    const float *embedded, *states;
    int count, hidden;
    Norm embed_norm, final_norm, state_norm;
    Bf16 *out;
} EhProjInput;

void launch_eh_proj_input(const Launch *launch, const EhProjInput *input);
C_END
