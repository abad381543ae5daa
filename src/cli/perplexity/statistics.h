/* What `nibble perplexity` says about scores. docs/benchmarks.md defines the figures. */
#pragma once

#include "cli/perplexity/scores.h"

typedef struct {
    double value;
    double error; /* the standard error, or NaN for too few tokens */
} Estimate;

typedef struct {
    Estimate ratio; /* of the perplexity to the reference's */
    double mean_distance, distance_p99;
    double same_top_share;
} Comparison;

/* There is at least one score. */
Estimate statistics_perplexity(const TokenScores *scores);

/* Both have the same tokens. */
Comparison statistics_compare(const TokenScores *scores, const TokenScores *reference);
