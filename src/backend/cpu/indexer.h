/* Chooses the blocks of sparse attention, as Indexer describes it.
 *
 * A page's pooled keys follow its latents, so hits and the cache's tiers carry them. The keys and gates of
 * the unfinished block stay with the slot, in a ring by position that is long enough to outlast rejected
 * drafts. A sequence resumes only at the end of a page, where no block is unfinished, so no snapshot holds
 * them. */
#pragma once

#include "backend/cpu/context.h"

typedef struct {
    const Indexer *op;
    const Packed *q, *k, *gate, *head_weights;
    CacheSlice cache;
    size_t pooled_at; /* in the layer's share of a page, in values */
    size_t recent_at; /* in Slot.recent_keys */
} IndexerLayer;

IndexerLayer indexer_plan(Context *context, const Mla *mla);

/* Caches the pooled key of each block that the pass completes. */
void indexer_store(const Context *context, const IndexerLayer *layer, const Pass *pass);

/* After that, chooses for the rows that do not see everything. `low_rank` is q_a's normed output. */
void indexer_choose(const Context *context, const IndexerLayer *layer, const Pass *pass, Floats low_rank);

/* What it chose for such a row of the pass: top_blocks blocks in order, and then the unfinished one. */
int *indexer_blocks(const Context *context, const Indexer *op, int row);
