/* From logits to tokens and logprobs, as backend/step.h defines them. */
#pragma once

#include "backend/cuda/kernels/batch/slots.h"

C_BEGIN

enum { VOCAB_SLICES = 64 };

/* One row of logits. The token that it scores stands, or will stand, at `position` of the slot's history. */
typedef struct {
    int32_t slot, position;
    int32_t samples, top, mask; /* as in Entry */
    int32_t drafted; /* so many tokens before it are drafts, which token_states does not count yet */
} SampleRow;

/* What one block found in its slice of a row. Totals are of exp(logit - largest). */
typedef struct {
    uint64_t best;
    float raw_largest, raw_total, largest, total;
} SliceSummary;

typedef struct {
    const SampleRow *sample_rows;
    int count;
    const float *logits;        /* [count][stride] */
    int stride;                 /* a multiple of 4 */
    int first_token, end_token; /* the logits that are there; unless all are, no row may need them all */
    const uint32_t *masks;
    GpuSlots slots;
    bool appends; /* a sampled token goes to the history and token_states at once */

    float *adjusted;         /* like logits, from the first kernel to the second */
    SliceSummary *summaries; /* [count][VOCAB_SLICES], likewise */
    TokenLogprob *scores;    /* out, [count] */
    TopLogprob *top;         /* out, [count][max_top] */
    int max_top;
} Sampler;

/* The two halves of sampling, with grids of (VOCAB_SLICES, count) and (count). Between them, ranks that lack
 * logits all-reduce each summary's `best` by its maximum. */
enum { SUMMARIZE_THREADS = 256, SAMPLE_THREADS = 1024 };
void launch_summarize_logits(const Launch *launch, const Sampler *sampler);
void launch_sample(const Launch *launch, const Sampler *sampler);

/* Makes whole rows of the ranks' logits. The grid is (shard_stride over the threads, count, ranks). */
typedef struct {
    const float *shards; /* [ranks][count][shard_stride] */
    int count, shard_stride;
    int first_tokens[MAX_RANKS + 1]; /* rank r has the tokens from first_tokens[r] up to the next rank's */
    float *logits;                   /* out, [count][stride] */
    int stride;
} ConcatLogits;

void launch_concat_logits(const Launch *launch, const ConcatLogits *concat);
C_END
