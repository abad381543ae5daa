#include "engine/pages.h"

#include <string.h>

#include "base/memory.h"

/* Every available page is in one of these rings, which are sorted by stamp. Among equals, the last to come is
 * first. */
typedef enum { RING_EMPTY, RING_CLEAN, RING_DIRTY, RING_EMPTY_BUSY, RING_COUNT } RingKind;

typedef struct {
    PageState state;
    int previous, next; /* in its ring */
    int chain;          /* the next page in the same bucket */
} Page;

typedef struct {
    int head; /* an extra page after the real ones */
    int count;
    int cursor; /* near the last page that went into the middle: pages come in runs of close stamps */
} Ring;

struct PagePool {
    Page *pages;
    int count, keyed;
    Ring rings[RING_COUNT];
    int *buckets;
    size_t bucket_mask;
};

static Ring *ring_of(PagePool *pool, int page) {
    const PageState *state = &pool->pages[page].state;
    if (state->keyed) return &pool->rings[state->dirty ? RING_DIRTY : RING_CLEAN];
    return &pool->rings[state->busy ? RING_EMPTY_BUSY : RING_EMPTY];
}

/* The page that one with this stamp comes after. */
static int place_in_ring(const Page *pages, Ring *ring, Stamp stamp) {
    if (!ring->count || stamp <= pages[pages[ring->head].next].state.stamp) return ring->head;
    if (stamp > pages[pages[ring->head].previous].state.stamp) return pages[ring->head].previous;
    int after = ring->cursor == ring->head ? pages[ring->head].previous : ring->cursor;
    while (pages[after].state.stamp >= stamp) after = pages[after].previous;
    while (pages[pages[after].next].state.stamp < stamp) after = pages[after].next;
    return ring->cursor = after;
}

/* These two go around each change of a page's state. They do nothing to a held page. */
static void leave_ring(PagePool *pool, int page) {
    Page *pages = pool->pages;
    if (pages[page].state.holders) return;
    Ring *ring = ring_of(pool, page);
    pages[pages[page].previous].next = pages[page].next;
    pages[pages[page].next].previous = pages[page].previous;
    if (ring->cursor == page) ring->cursor = pages[page].next;
    ring->count--;
}

static void enter_ring(PagePool *pool, int page) {
    Page *pages = pool->pages;
    PageState *state = &pages[page].state;
    if (state->holders) return;
    if (!state->keyed) *state = (PageState){.busy = state->busy};
    Ring *ring = ring_of(pool, page);
    int after = place_in_ring(pages, ring, state->stamp);
    pages[page].previous = after;
    pages[page].next = pages[after].next;
    pages[pages[after].next].previous = page;
    pages[after].next = page;
    ring->count++;
}

static int *bucket_of(const PagePool *pool, PageKey key) {
    return &pool->buckets[(key.hash[0] + (uint64_t)key.group) & pool->bucket_mask];
}

PagePool *pages_open(int count) {
    PagePool *pool = xcalloc(1, sizeof *pool);
    pool->pages = xcalloc((size_t)count + RING_COUNT, sizeof *pool->pages);
    pool->count = count;
    for (int i = 0; i < RING_COUNT; i++) {
        int head = count + i;
        pool->rings[i] = (Ring){.head = head, .cursor = head};
        pool->pages[head].previous = pool->pages[head].next = head;
    }
    for (int page = count - 1; page >= 0; page--) enter_ring(pool, page);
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

const PageState *pages_state(const PagePool *pool, int page) { return &pool->pages[page].state; }

int pages_available(const PagePool *pool) {
    return pages_reusable(pool) + pool->rings[RING_DIRTY].count + pool->rings[RING_EMPTY_BUSY].count;
}

int pages_keyed(const PagePool *pool) { return pool->keyed; }

int pages_reusable(const PagePool *pool) {
    return pool->rings[RING_EMPTY].count + pool->rings[RING_CLEAN].count;
}

int pages_ready(const PagePool *pool, int wanted) {
    int ready = MIN(wanted, pool->rings[RING_EMPTY].count);
    int head = pool->rings[RING_CLEAN].head;
    for (int page = pool->pages[head].next; ready < wanted && page != head; page = pool->pages[page].next) {
        if (pool->pages[page].state.busy) break;
        ready++;
    }
    return ready;
}

static int first_of(const PagePool *pool, RingKind kind) {
    const Ring *ring = &pool->rings[kind];
    return ring->count ? pool->pages[ring->head].next : NO_PAGE;
}

int pages_first_empty(const PagePool *pool) { return first_of(pool, RING_EMPTY); }
int pages_first_clean(const PagePool *pool) { return first_of(pool, RING_CLEAN); }
int pages_first_dirty(const PagePool *pool) { return first_of(pool, RING_DIRTY); }

void pages_reuse(PagePool *pool, int page) {
    CHECK(page != NO_PAGE && !pool->pages[page].state.holders && !pool->pages[page].state.busy);
    pages_forget(pool, page);
    pages_hold(pool, page);
}

int pages_take(PagePool *pool) {
    int page = first_of(pool, pool->rings[RING_EMPTY].count ? RING_EMPTY : RING_CLEAN);
    pages_reuse(pool, page);
    return page;
}

void pages_hold(PagePool *pool, int page) {
    leave_ring(pool, page);
    pool->pages[page].state.holders++;
}

void pages_release(PagePool *pool, int page) {
    CHECK(pool->pages[page].state.holders-- > 0);
    enter_ring(pool, page);
}

void pages_set_stamp(PagePool *pool, int page, Stamp stamp) {
    leave_ring(pool, page);
    pool->pages[page].state.stamp = stamp;
    enter_ring(pool, page);
}

void pages_raise_stamp(PagePool *pool, int page, Stamp stamp) {
    if (stamp > pool->pages[page].state.stamp) pages_set_stamp(pool, page, stamp);
}

void pages_set_dirty(PagePool *pool, int page, bool dirty) {
    leave_ring(pool, page);
    pool->pages[page].state.dirty = dirty;
    enter_ring(pool, page);
}

void pages_set_busy(PagePool *pool, int page, bool busy) {
    PageState *state = &pool->pages[page].state;
    if (!state->keyed) leave_ring(pool, page);
    state->busy = busy;
    if (!state->keyed) enter_ring(pool, page);
}

static bool has_key(const Page *page, PageKey key) { return memcmp(&page->state.key, &key, sizeof key) == 0; }

/* Held twins all keep the key, since any may outlive the others. An idle twin only wastes room. */
static void replace_idle_twins(PagePool *pool, PageState *heir, PageKey key) {
    for (int page = *bucket_of(pool, key), next; page != NO_PAGE; page = next) {
        const Page *twin = &pool->pages[page];
        next = twin->chain;
        if (twin->state.holders || !has_key(twin, key)) continue;
        heir->stamp = MAX(heir->stamp, twin->state.stamp);
        heir->dirty |= twin->state.dirty;
        pages_forget(pool, page);
    }
}

void pages_publish(PagePool *pool, int page, PageKey key) {
    Page *record = &pool->pages[page];
    CHECK(record->state.holders > 0 && !record->state.keyed);

    replace_idle_twins(pool, &record->state, key);
    int *bucket = bucket_of(pool, key);
    record->state.key = key;
    record->state.keyed = true;
    record->chain = *bucket;
    *bucket = page;
    pool->keyed++;
}

int pages_find(const PagePool *pool, PageKey key) {
    for (int page = *bucket_of(pool, key); page != NO_PAGE; page = pool->pages[page].chain)
        if (has_key(&pool->pages[page], key)) return page;
    return NO_PAGE;
}

void pages_forget(PagePool *pool, int page) {
    Page *record = &pool->pages[page];
    leave_ring(pool, page);
    if (record->state.keyed) {
        int *link = bucket_of(pool, record->state.key);
        while (*link != page) link = &pool->pages[*link].chain;
        *link = record->chain;
        record->state.keyed = false;
        pool->keyed--;
    }
    enter_ring(pool, page);
}

void pages_forget_all(PagePool *pool) {
    for (int page = pool->count - 1; page >= 0; page--) pages_forget(pool, page);
}
