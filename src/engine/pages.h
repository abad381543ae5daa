/* The pages of one tier, and the index of what they hold. A page is held, or else available; an available
 * page keeps its key, and so can be found again, until its turn comes to be reused. On the engine's thread.
 */
#pragma once

#include <stdbool.h>
#include <xxhash.h>

#include "backend/copy.h"

enum { NO_PAGE = -1 };

/* Of the salt and every token up to the end of a page. */
typedef XXH128_hash_t PrefixHash;

static inline bool prefix_hash_equal(PrefixHash a, PrefixHash b) {
    return a.low64 == b.low64 && a.high64 == b.high64;
}

static inline PageKey page_key(PrefixHash hash, int group) {
    return (PageKey){.hash = {hash.low64, hash.high64}, .group = group};
}

typedef struct {
    PageKey key;
    Stamp stamp;
    int holders;
    bool keyed;
    bool dirty; /* it is not reused until the tier below has had the chance to save it */
    bool busy;  /* a copy is under way, so it cannot be reused yet */
} PageState;

typedef struct PagePool PagePool;

PagePool *pages_open(int count);
void pages_close(PagePool *pool);
const PageState *pages_state(const PagePool *pool, int page);
int pages_available(const PagePool *pool);
int pages_keyed(const PagePool *pool);

/* The order of reuse has the empty pages first, lowest index first until they have been used, and then those
 * that are not dirty, lowest stamp first. Of those in that order: their count, and how many of the first
 * `wanted` come before a busy one. */
int pages_reusable(const PagePool *pool);
int pages_ready(const PagePool *pool, int wanted);

/* The first available page of each kind, or NO_PAGE. */
int pages_first_empty(const PagePool *pool);
int pages_first_clean(const PagePool *pool);
int pages_first_dirty(const PagePool *pool);

/* Empties and holds an available page: the given one, or the first in the order of reuse. */
void pages_reuse(PagePool *pool, int page);
int pages_take(PagePool *pool);

void pages_hold(PagePool *pool, int page);
void pages_release(PagePool *pool, int page);

void pages_set_stamp(PagePool *pool, int page, Stamp stamp);
void pages_raise_stamp(PagePool *pool, int page, Stamp stamp); /* never lowers it */
void pages_set_dirty(PagePool *pool, int page, bool dirty);
void pages_set_busy(PagePool *pool, int page, bool busy);

/* Gives a held page its key. */
void pages_publish(PagePool *pool, int page, PageKey key);
int pages_find(const PagePool *pool, PageKey key); /* or NO_PAGE */
void pages_forget(PagePool *pool, int page);
void pages_forget_all(PagePool *pool);
