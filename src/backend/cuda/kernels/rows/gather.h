/* Copies of activations in another order. */
#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"

C_BEGIN

/* For a matrix with its own column order: out[i][k] = x[i][order[k]]. The grid is (rows of a run, runs,
 * columns over four times the block's threads). */
typedef struct {
    const Bf16 *x;
    int rows, cols, x_stride;
    const ExpertRun *runs;        /* NULL for one run of all rows */
    const int32_t *x_rows;        /* as in Gemm */
    const int32_t *const *orders; /* one for each expert, or just one; a NULL order copies */
    Bf16 *out;                    /* [rows][cols] */
} PermuteColumns;

void launch_permute_columns(const Launch *launch, const PermuteColumns *permute);

/* out[i] = x[rows[i]]. GATHER_ROW_THREADS threads for each row. The grid must have no more. */
typedef struct {
    const void *x;
    int row_bytes; /* a multiple of 16 */
    const int32_t *rows;
    /* NULL, or the i of each copy; negative ones are skipped. Copies of one row should be neighbours in it,
     * so that the row is read from memory once. */
    const int32_t *order;
    void *out;
} GatherRows;

enum { GATHER_ROW_THREADS = 64 };

void launch_gather_rows(const Launch *launch, const GatherRows *gather);
C_END
