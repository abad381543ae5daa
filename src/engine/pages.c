#include "engine/pages.h"

#include "base/memory.h"

enum { NO_KEY = -1 };

typedef struct {
    PrefixHash hash;
    int group; /* or NO_KEY */
    int holders;
    int previous, next; /* in the ring of available pages */
    int chain;          /* the next page in the same bucket */
} Page;

struct PagePool {
    Page *pages;
    int ring; /* an extra last page, followed by the available ones in the order of their reuse */
    int available;
    int *buckets;
    size_t bucket_mask;
};

static void ring_insert(PagePool *pool, int page, int after) {
    Page *pages = pool->pages;
    pages[page].previous = after;
    pages[page].next = pages[after].next;
    pages[pages[after].next].previous = page;
    pages[after].next = page;
    pool->available++;
}

static void ring_remove(PagePool *pool, int page) {
    Page *pages = pool->pages;
    pages[pages[page].previous].next = pages[page].next;
    pages[pages[page].next].previous = pages[page].previous;
    pool->available--;
}

static int *bucket_of(const PagePool *pool, PrefixHash hash, int group) {
    return &pool->buckets[(hash.low64 + (uint64_t)group) & pool->bucket_mask];
}

static void forget_key(PagePool *pool, int page) {
    Page *record = &pool->pages[page];
    if (record->group == NO_KEY) return;
    int *link = bucket_of(pool, record->hash, record->group);
    while (*link != page) link = &pool->pages[*link].chain;
    *link = record->chain;
    record->group = NO_KEY;
}

PagePool *pages_open(int count) {
    PagePool *pool = xcalloc(1, sizeof *pool);
    pool->pages = xcalloc((size_t)count + 1, sizeof *pool->pages);
    pool->ring = count;
    pool->pages[count].previous = pool->pages[count].next = count;
    for (int page = count - 1; page >= 0; page--) {
        pool->pages[page].group = NO_KEY;
        ring_insert(pool, page, pool->ring);
    }
    size_t bucket_count = 1;
    while (bucket_count < (size_t)count) bucket_count *= 2;
    pool->bucket_mask = bucket_count - 1;
    pool->buckets = xcalloc(bucket_count, sizeof *pool->buckets);
    for (size_t i = 0; i < bucket_count; i++) pool->buckets[i] = NO_PAGE;
    return pool;
}

void pages_close(PagePool *pool) {
    free(pool->buckets);
    free(pool->pages);
    free(pool);
}

int pages_available(const PagePool *pool) { return pool->available; }

bool pages_is_held(const PagePool *pool, int page) { return pool->pages[page].holders > 0; }

int pages_take(PagePool *pool) {
    CHECK(pool->available > 0);
    int page = pool->pages[pool->ring].next;
    forget_key(pool, page);
    pages_hold(pool, page);
    return page;
}

void pages_hold(PagePool *pool, int page) {
    if (pool->pages[page].holders++ == 0) ring_remove(pool, page);
}

void pages_release(PagePool *pool, int page) {
    Page *record = &pool->pages[page];
    CHECK(record->holders > 0);
    if (--record->holders > 0) return;
    ring_insert(pool, page, record->group == NO_KEY ? pool->ring : pool->pages[pool->ring].previous);
}

void pages_publish(PagePool *pool, int page, PrefixHash hash, int group) {
    Page *record = &pool->pages[page];
    CHECK(record->holders > 0 && record->group == NO_KEY);

    /* Held twins both keep the key, since either may outlive the other. An idle twin only wastes room. */
    int twin = pages_find(pool, hash, group);
    if (twin != NO_PAGE && !pages_is_held(pool, twin)) {
        forget_key(pool, twin);
        ring_remove(pool, twin);
        ring_insert(pool, twin, pool->ring);
    }
    int *bucket = bucket_of(pool, hash, group);
    record->hash = hash;
    record->group = group;
    record->chain = *bucket;
    *bucket = page;
}

int pages_find(const PagePool *pool, PrefixHash hash, int group) {
    for (int page = *bucket_of(pool, hash, group); page != NO_PAGE; page = pool->pages[page].chain) {
        const Page *record = &pool->pages[page];
        if (record->group == group && prefix_hash_equal(record->hash, hash)) return page;
    }
    return NO_PAGE;
}
