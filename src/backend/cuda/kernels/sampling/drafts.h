/* Accepting drafts and making new ones, as backend/step.h defines them. */
#pragma once

#include "backend/cuda/kernels/attention/paged.h"
#include "backend/cuda/kernels/sampling/sample.h"

C_BEGIN
#include "backend/drafting.h"

/* The positions of a step's verifying entries count from their slots' lengths, which only the GPU knows. This
 * makes them absolute, with a thread for each row and tile. */
typedef struct {
    GpuSlots slots;
    BatchRow *rows;
    QueryTile *tiles;
    SampleRow *sample_rows;
    int row_count, tile_count; /* each row is sampled */
} AddLengths;

void launch_add_lengths(const Launch *launch, const AddLengths *add);

/* An entry that samples, with its last `samples` rows. */
typedef struct {
    int32_t slot, entry;
    int32_t row, sample, samples; /* `row` and `sample` are the step's numbers for the first */
    int32_t padding;              /* 1: it changes nothing that lasts */
    int32_t verifies;             /* 1: its slot has drafts */
    int32_t mtp_drafts;           /* as in Entry */
} Drafter;

typedef struct {
    GpuSlots slots;
    int drafts; /* k */
    DraftRules rules;
    const Drafter *drafters;
    TokenLogprob *scores; /* the step's */
    int32_t *last_rows;   /* from launch_accept_drafts: each drafter's last accepted row */
    Drafts *out;          /* by entry */
} Drafting;

/* Appends the accepted tokens, and marks the others' scores. A block of one warp for each drafter. */
void launch_accept_drafts(const Launch *launch, const Drafting *drafting);

/* Completes the drafts that the MTP layer has begun, if any, and reports them. A block for each drafter. */
void launch_look_up_drafts(const Launch *launch, const Drafting *drafting);

/* Draft number `index`, from 0, of the drafters from `first` on. */
typedef struct {
    Drafting drafting;
    int first, index;
    const float *logits; /* these as in Sampler */
    int stride, first_token, end_token;
    SliceSummary *summaries;

    /* One row and `tiles_each` tiles for each drafter, which are moved to the next draft's position. */
    BatchRow *rows;
    QueryTile *tiles;
    int tiles_each;
} DraftSampler;

/* Two halves, as in sampling. The second has VOCAB_SLICES threads. */
void launch_summarize_draft_logits(const Launch *launch, const DraftSampler *sampler);
void launch_sample_drafts(const Launch *launch, const DraftSampler *sampler);
C_END
