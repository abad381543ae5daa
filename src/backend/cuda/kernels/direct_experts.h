/* An MoE layer for a few tokens in two kernels. Nothing is sorted: each block of the first works out its
 * token's choice from the router's logits, and runs that one token through the expert. */
#pragma once

#include "backend/cuda/kernels/route.h"

C_BEGIN

/* Experts that are alike and evenly spaced are found without a read of the table. */
typedef struct {
    const Packed *table;
    Packed first;
    size_t step; /* bytes from one to the next; 0 if they differ */
} ExpertSet;

typedef struct {
    Route route;        /* its choices and weights are scratch */
    ExpertSet up, down; /* `up` has gate and up rows in turn; none has a column order */
    int hidden, inner;

    const Bf16 *x; /* [tokens][hidden], unless there is a norm */
    InputNorm norm;
    bool x_ready;    /* an earlier kernel with release_late has read it */
    Bf16 *between;   /* scratch, [tokens][top_k][inner] */
    float *residual; /* the weighted results are added to it */

    /* The down matrix of a shared expert, and its input [tokens][inner]; or NULL. */
    Packed shared;
    const Bf16 *shared_between;
} DirectExperts;

bool direct_experts_fit(int hidden, int inner, int top_k);
void launch_direct_experts(const Gpu *gpu, const DirectExperts *experts);
C_END
