/* The order of eviction in all tiers, as stamps. The least recently used prefix goes first, from its end, so
 * that what stays is still a prefix.
 *
 * That alone fails agents that take turns past the capacity: each would evict the one whose turn comes next.
 * So a prefix that was evicted and soon needed again is on probation: it keeps the time of its previous use.
 * Such prefixes evict one another, and the rest keep their hits until they fall out of use.
 *
 * On the engine's thread. */
#pragma once

#include "engine/pages.h"

/* Below any that recency_stamp gives. */
enum { LOWEST_STAMP = 1 };

typedef struct {
    uint64_t now;   /* advances with each page that is computed, and each sequence that starts or ends */
    uint64_t *uses; /* a lossy table of when prefixes were last used, which outlasts their pages */
    size_t use_mask;
} Recency;

/* Zeroed, there is none. */
typedef struct {
    int first_page;
    uint64_t used_at;
} Probation;

/* `pages` is the capacity of the largest tier, and `newest` the highest stamp of an earlier process. */
void recency_init(Recency *recency, int64_t pages, Stamp newest);
void recency_free(Recency *recency);
void recency_forget_uses(Recency *recency);

void recency_note_use(Recency *recency, const PrefixHash *hashes, int count);

/* For a history of `count` pages, of which `hit` were found in tiers with room for `capacity` pages. */
Probation recency_probation(const Recency *recency, const PrefixHash *hashes, int count, int hit,
                            int64_t capacity);

/* For the page at `index` in a history that was used at `time`. */
Stamp recency_stamp(Probation probation, uint64_t time, int index);
