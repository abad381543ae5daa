/* From logits to tokens and logprobs, as backend/step.h defines them. */
#pragma once

#include "backend/cuda/kernels/slots.h"

C_BEGIN

enum { VOCAB_SLICES = 64 };

/* One row of logits. The token that it scores stands, or will stand, at `position` of the slot's history. */
typedef struct {
    int32_t slot, position;
    int32_t samples, top, mask; /* as in Entry */
    int32_t drafted;            /* so many tokens before it are drafts, which the marks do not count yet */
} Draw;

/* What one block found in its slice of a row. Totals are of exp(logit - largest). */
typedef struct {
    uint64_t best;
    float raw_largest, raw_total, largest, total;
} SliceSummary;

typedef struct {
    const Draw *draws;
    int count;
    const float *logits;        /* [count][stride] */
    int stride;                 /* a multiple of 4 */
    int first_token, end_token; /* the logits that are there; unless all are, no draw may need a whole row */
    const uint32_t *masks;
    Slots slots;
    bool appends; /* a drawn token goes to the history and the marks at once */

    float *adjusted;         /* scratch, like logits */
    SliceSummary *summaries; /* scratch, [count][VOCAB_SLICES] */
    Score *scores;           /* out, [count] */
    Alternative *top;        /* out, [count][max_top] */
    int max_top;
} Sample;

/* The two halves of sampling. Between them, ranks that lack logits keep the largest `best` of each summary.
 */
void launch_summarize(const Gpu *gpu, const Sample *sample);
void launch_finish_draws(const Gpu *gpu, const Sample *sample);

/* Rank r has the logits from first_tokens[r] up to the next rank's. */
typedef struct {
    const float *values; /* [ranks][count][stride] */
    int ranks, count, stride;
    int first_tokens[MAX_RANKS + 1];
} LogitShares;

/* Makes whole rows of them, in sample->logits. */
void launch_join_logits(const Gpu *gpu, const LogitShares *shares, const Sample *sample);
C_END
