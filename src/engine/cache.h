/* How a sequence gets pages from the pool and gives them back. On the engine's thread. */
#pragma once

#include "engine/sequence.h"

typedef struct {
    const Layout *layout;
    PagePool *pool;
} Cache;

/* Starts a sequence that holds nothing at the end of its longest cached prefix, unless the rest of its
 * history would then take more than `*spare` pages. Lowers `*spare` by what it takes and will take. */
bool cache_attach(Cache *cache, Sequence *sequence, int *spare);

/* Pages that a running sequence has yet to take for its history and a page's worth of output. */
int cache_promised(const Cache *cache, const Sequence *sequence);

/* Whether `leader` is about to compute a page that `follower` could use. */
bool cache_will_supply(const Cache *cache, const Sequence *leader, const Sequence *follower);

/* Count, and take, the pages that the sequence lacks for its `rows`. */
int cache_missing(const Cache *cache, const Sequence *sequence);
void cache_extend(Cache *cache, Sequence *sequence);

/* Publishes the whole pages below the sequence's position, and releases those that have left its windows.
 * Only between steps: a step may rely on what earlier steps write, but not on its own other entries. */
void cache_settle(Cache *cache, Sequence *sequence);

/* Releases every page that it holds. Those that were published stay in the prefix cache until reused. */
void cache_detach(Cache *cache, Sequence *sequence);
