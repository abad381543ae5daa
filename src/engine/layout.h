/* What is fixed for an engine's life, and the arithmetic of pages that follows from it. Any thread. */
#pragma once

#include "engine/engine.h"

/* The context at which a row's attention costs about as much as its matrices. Set for small
 * mixture-of-experts models, where that comes soonest. */
enum { BALANCED_CONTEXT = 8192 };

/* A running sequence holds its latest snapshot, and the one being taken. */
enum { HELD_SNAPSHOTS = 2 };

typedef struct {
    Plan plan;
    int vocab;
    int groups, windows[MAX_CACHE_GROUPS];
    int drafts;
    bool has_mtp;       /* the cache at a position then depends on the next token too */
    int slack;          /* positions past max_len, or past a chunk, that a sequence may need pages for */
    int snapshot_pages; /* as in Plan, but 0 without a prefix cache */
    bool prefix_cache, by_priority;
    int long_prefill_threshold;
    double row_seconds;           /* as in EngineOptions */
    double read_patience_seconds; /* for a disk that has stopped answering */
    uint64_t hash_seed;           /* secret, so that a client cannot work out colliding prompts */
} Layout;

Layout layout_of(const EngineOptions *options);

/* The pages in which a tier keeps prefixes; 0 if it is off. */
int layout_tier_pages(const Layout *layout, Tier tier);

/* The index of the first page that the row at `position` reads. */
int layout_first_page(const Layout *layout, int group, int position);

/* The most pages of a group that a sequence holds at once while it runs the rows [from, to). */
int layout_peak_pages(const Layout *layout, int group, int from, int to);
