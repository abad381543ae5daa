/* GEMMs on all threads. Any number of them, of any shapes and formats, share one barrier. */
#pragma once

#include "backend/cpu/context.h"

/* y[r] = W x[r] + bias for each row of y. No GEMM of a run may write what another reads or writes. */
typedef struct {
    const Packed *weights;
    const float *bias; /* or NULL */
    Floats x;
    const int *picks; /* if not NULL, row r reads x[picks[r]] */
    Floats y;
    bool accumulate; /* y += instead */
    /* If not NULL, y = silu(W x + bias) * (up x + up_bias) instead. */
    const Packed *up;
    const float *up_bias;
    float limit; /* of the two, as in Mlp */
    /* Inputs that are rounded to 8 bits get a second pass for what that lost. Not with `up`. */
    bool precise;
    bool no_fp8_inputs; /* whatever the step and the matrix */

    int first_task, panels_per_task; /* gemms_run's own */
} CpuGemm;

/* Call it once all weights are listed. */
void gemms_plan(Context *context);
void gemms_run(const Context *context, CpuGemm *gemms, int count);
