/* How a sequence gets pages from the pool and gives them back. On the engine's thread. */
#pragma once

#include "engine/lookup.h"
#include "engine/saver.h"

typedef struct {
    const Layout *layout;
    Tiers tiers;
    PagePool *pool; /* the device's */
    Saver saver;
    Recency recency;
} Cache;

/* It may not be moved afterwards. `stats` has an entry for each tier. */
void cache_init(Cache *cache, const Layout *layout, TierStats *stats);
void cache_free(Cache *cache);

/* Starts a sequence that holds nothing at the end of its longest cached prefix, unless the rest of its
 * history would then take more than `*spare` pages. Lowers `*spare` by what it takes and will take. The
 * sequence is then loading, if some of that prefix is not on the device. */
bool cache_attach(Cache *cache, Sequence *sequence, int *spare);

/* Holds a page that the device has, for a hit. */
int cache_hold(Cache *cache, PageKey key);

/* Counts the hit of a sequence that is about to run for the first time. */
void cache_count_hit(Cache *cache, const Sequence *sequence);

/* Pages that a running sequence has yet to take for its history, a page's worth of output and its snapshots.
 */
int cache_promised(const Cache *cache, const Sequence *sequence);

/* Whether `leader` is about to compute or load a page that `follower` could use. */
bool cache_will_supply(const Cache *cache, const Sequence *leader, const Sequence *follower);

/* Count, and take, the pages that the sequence lacks for its `rows`. */
int cache_missing(const Cache *cache, const Sequence *sequence);
void cache_extend(Cache *cache, Sequence *sequence);

/* Publishes the whole pages below the sequence's position, and releases those that have left its windows.
 * Only between steps: a step may rely on what earlier steps write, but not on its own other entries. */
void cache_settle(Cache *cache, Sequence *sequence);

/* Releases every page that it holds. Those that were published, and its latest snapshot, stay in the prefix
 * cache until reused. */
void cache_detach(Cache *cache, Sequence *sequence, bool preempted);

/* Notes the copies that have finished. */
void cache_take_results(Cache *cache, const StepResult *result);

/* Whether copies are under way, or may be due. */
bool cache_has_work(const Cache *cache);

/* As tiers_clear. */
void cache_clear(Cache *cache);
