/* A Step in the making, and afterwards the record of whom its results belong to. On the engine's thread. */
#pragma once

#include "engine/sequence.h"

typedef struct {
    const Layout *layout;
    Step step; /* a view of the arrays below */
    Admission *admissions;
    PageUpdate *pages;
    int32_t *words;
    Entry *entries;
    Copy *copies;
    StateCopy *state_copies;
    Sequence **sequences; /* one for each entry */
    double submitted_at;
} Batch;

void batch_init(Batch *batch, const Layout *layout);
void batch_free(Batch *batch);
void batch_clear(Batch *batch);

/* Whether batch_prepare would stay within the plan, once the sequence has taken `new_pages` more. */
bool batch_has_room(const Batch *batch, const Sequence *sequence, int new_pages);

/* Adds what the back end has yet to learn of the sequence: its admission, its pages and its snapshots. */
void batch_prepare(Batch *batch, Sequence *sequence);

/* Adds an entry for the sequence's `rows` and moves it past them. */
void batch_add_entry(Batch *batch, Sequence *sequence);

/* The same for a sequence that verifies, before any other entry or a shallower one. It moves by one row, the
 * least it may. */
void batch_add_verifying(Batch *batch, Sequence *sequence);
