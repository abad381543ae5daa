/* The two rounds of backend/shortlist.h. Here each segment of a rank's tokens has a block, and a shortlist
 * and masses of its own, which the ranks all-gather. */
#pragma once

#include "backend/cuda/kernels/sampling/sample.h"

C_BEGIN
#include "backend/shortlist.h"

/* One block also takes the shortlists of all ranks' segments. */
enum {
    SHORTLIST_THREADS = 1024,
    SEGMENT_TOKENS = 8 * 1024,
    MAX_SEGMENTS = SEGMENT_TOKENS / (int)MAX_SHORTLIST_TOP_K
};

typedef struct {
    Sampler sampler; /* without summaries */
    int rank, ranks, segments;
    Shortlist *lists;  /* [ranks][count][segments] */
    Shortlist *merged; /* [count] */
    Masses *masses;    /* [ranks][count][segments] */
} ShortlistSampler;

/* In this order. The grids are (segments, count) twice, and then (count) of two warps. */
void launch_make_shortlists(const Launch *launch, const ShortlistSampler *sampler);
void launch_weigh_contenders(const Launch *launch, const ShortlistSampler *sampler);
void launch_elect_contender(const Launch *launch, const ShortlistSampler *sampler);
C_END
