/* A back end whose cache holds, for each position, a hash of the history up to it. Every row checks all that
 * it may see, so a wrong, stale or overwritten page aborts, as does any breach of backend.h and step.h.
 * Its drafts are right in spells. With draft operations, a position also keeps the token after it. With
 * Plan.snapshot_pages, every entry also checks the recurrent state that it starts from. */
#pragma once

#include "backend/backend.h"

enum { FAKE_VOCAB = 37, FAKE_MAX_TOP = 3, FAKE_MAX_SNAPSHOT_PAGES = 8 };

typedef struct {
    Admission admission;
    int32_t *history;
    uint64_t *states; /* [limits_positions]: the hash of history[0 .. i] */
    int length;
    bool has_drafts;
    uint32_t banned[2];
    int *tables; /* [groups][plan_table_pages] */
    uint64_t last_step;

    uint64_t recurrent;    /* the hash of the rows that it has accepted */
    int snapshot_position; /* in the newest step, or 0 */
    int snapshot_pages[FAKE_MAX_SNAPSHOT_PAGES];
} FakeSlot;

typedef struct {
    uint64_t value, step;
    int slot;
    int32_t next; /* the token after it, as the draft operations saw it */
} FakeCell;

typedef struct {
    Backend backend;
    Plan plan;
    Program program;
    uint64_t failing_step; /* whose wait fails, from 1; 0 for none */
    /* Or NULL. In how many cases of 8 a draft of the MTP layer is right; lookup then has none. */
    int (*chance_of_8)(int position);

    uint64_t submitted, waited, rows_run;
    uint64_t overlaps; /* steps submitted while another was in flight */
    Entry *entries;    /* of the newest step, at their true positions */
    int entry_count, verifying_count;
    uint64_t accepted;                                           /* drafts */
    uint64_t depths[MAX_DRAFTS + 1], mtp_depths[MAX_DRAFTS + 1]; /* verifying entries, by those */

    FakeSlot *slots;
    FakeCell *cells; /* [page_count][page_tokens] */
    bool owes_masks;
    StepResult results[STEPS_IN_FLIGHT];
} Fake;

/* `windows` has one entry for each cache group. */
Fake *fake_open(const Plan *plan, const int *windows, int groups);

/* The model: the state after a token, the token that a state draws, and the scores that it gives. */
uint64_t fake_advance(uint64_t state, int32_t token);
int32_t fake_sample(uint64_t state, uint64_t seed, const uint32_t *allowed);
TokenLogprob fake_score(uint64_t state, int32_t token);
TopLogprob fake_alternative(uint64_t state, int place);
