/* Chooses each token's experts, and sorts the (token, expert) pairs into runs for the matrix kernels. The
 * order is that of the tokens, so the same step always gives the same runs. */
#pragma once

#include "backend/cuda/kernels/matmul.h"

C_BEGIN
#include "model/program.h"

typedef struct {
    const float *logits; /* [tokens][logit_stride] */
    int tokens, logit_stride;
    const float *choice_bias; /* these as in Moe */
    RouteKind route;
    bool normalize;
    float scale;
    int expert_count, top_k, experts_before, experts_after;
    int run_rows;

    /* Out, [tokens][top_k]: the expert, and the pair's row among the sorted, or -1 if another rank has it.
     */
    int32_t *choices, *places;
    float *weights;     /* out, [tokens][top_k] */
    int32_t *x_rows;    /* out: the token of each sorted row */
    ExpertRun *runs;    /* out, [route_max_runs] */
    int32_t *used_runs; /* out */
} Route;

/* The expert's number among this rank's, or -1. */
PORTABLE int route_held(const Route *route, int expert) {
    bool held = expert >= route->experts_before && expert < route->expert_count - route->experts_after;
    return held ? expert - route->experts_before : -1;
}

PORTABLE int route_max_runs(const Route *route) {
    int pairs = route->tokens * route->top_k, experts = MIN(pairs, route->expert_count);
    return experts + (route->tokens > route->run_rows ? (pairs - experts) / route->run_rows : 0);
}

void launch_route(const Gpu *gpu, const Route *route);
C_END
