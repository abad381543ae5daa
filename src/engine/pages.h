/* The pool of pages, which is also the prefix cache. A page is held by sequences or else available; an
 * available page keeps its key, and so can be found again, until its turn comes to be reused. On the
 * engine's thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <xxhash.h>

enum { NO_PAGE = -1 };

/* Of the salt and every token up to the end of a page. */
typedef XXH128_hash_t PrefixHash;

static inline bool prefix_hash_equal(PrefixHash a, PrefixHash b) {
    return a.low64 == b.low64 && a.high64 == b.high64;
}

typedef struct PagePool PagePool;

PagePool *pages_open(int count);
void pages_close(PagePool *pool);
int pages_available(const PagePool *pool);
bool pages_is_held(const PagePool *pool, int page);

/* Holds an available page: one without a key if there is any, else the least recently released. */
int pages_take(PagePool *pool);
void pages_hold(PagePool *pool, int page);
void pages_release(PagePool *pool, int page);

/* Gives a held page its key. */
void pages_publish(PagePool *pool, int page, PrefixHash hash, int group);
int pages_find(const PagePool *pool, PrefixHash hash, int group); /* or NO_PAGE */
