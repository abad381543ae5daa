/* The tasks that work on whole rows of the residual stream. */
#pragma once

#include "backend/cuda/plan/expert_tasks.h"

typedef struct {
    View x;
    int rows, width;
    int stride;            /* of x; 0 means `width` */
    const int32_t *picked; /* NULL, or in BUFFER_BATCH: the rows of x to take */
    Pending pending;       /* added to x first */
    Norm norm;             /* with NORM_NONE there is no `out` */
    View out;
    View fp8_out; /* for plan_norm: the same rows for the FP8 GEMMs, if it has data */
} NormOp;

void plan_norm(Planner *planner, NormOp op);

/* The first part of an all-reduce: out = x + the pending add, and x is emptied. */
void plan_all_reduce(Planner *planner, NormOp op, Collective collective);

/* residual += the sum over the ranks of x + the pending add, and x is emptied. With an RMS norm, `out` is the
 * normed residual, which is at most MAX_FUSED_NORM_WIDTH wide. */
Task *plan_fused_all_reduce(Planner *planner, NormOp op, View residual, const PeerSlots *slots);

/* x *= sigmoid(gates). BF16 gates are one for each value, and FP32 ones are one for each row. */
typedef struct {
    View x;
    int rows, width;
    View gates;
    int gate_stride;
} GateOp;

void plan_sigmoid_gate(Planner *planner, GateOp op);
