/* Finds each token's top-k experts, and sorts the (token, expert) pairs into runs for the grouped GEMM. The
 * order is that of the tokens, so the same step always gives the same runs. */
#pragma once

#include "backend/cuda/kernels/batch/slots.h"
#include "backend/cuda/kernels/gemm/gemm.h"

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
    int run_rows, max_runs;

    /* In the sort, rows that pad a step take the first token's experts, so that no more are read for them. */
    const BatchRow *rows; /* or NULL */
    int spare_slot;

    int32_t *top_k_ids;   /* out, [tokens][top_k] */
    int32_t *sorted_rows; /* out, [tokens][top_k]: the pair's row, or -1 if its expert is not resident */
    float *top_k_weights; /* out, [tokens][top_k] */
    int32_t *x_rows;      /* out: the token of each sorted row */
    ExpertRun *runs;      /* out, [max_runs] */
    int32_t *used_runs;   /* out */
} Route;

/* The expert's number among those that are resident on this GPU, or -1. */
PORTABLE int route_resident(const Route *route, int expert) {
    bool resident = expert >= route->experts_before && expert < route->expert_count - route->experts_after;
    return resident ? expert - route->experts_before : -1;
}

/* A block of the sort takes SORT_TOKENS tokens, and needs a thread for each expert. */
enum { SORT_WARPS = 32, SORT_TOKENS = 256, ONE_BLOCK_ROUTE_TOKENS = SORT_WARPS };

/* For each expert: two counts, and a bit for each of the block's tokens. */
SHAPE_FUNCTION int route_sort_words(int tokens) { return 2 + CEIL_DIV(MIN(tokens, (int)SORT_TOKENS), 32); }

/* A warp for each token. A grid of one block also sorts, and leaves top_k_ids unwritten. */
void launch_top_k(const Launch *launch, const Route *route);

void launch_sort_pairs(const Launch *launch, const Route *route);
C_END
