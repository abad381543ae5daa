#include "text/token_cache.h"

#include <pthread.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/random.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "text/token_list.h"

/* One segment may take this part of the cache, so that it cannot push out all others. */
enum { SEGMENT_SHARE = 8, BYTES_PER_BUCKET = 256 };

typedef struct Segment {
    SegmentKey key;
    LIST_ENTRY(Segment) in_bucket;
    TAILQ_ENTRY(Segment) by_age;
    size_t size, count;
    int32_t ids[]; /* [count], and then the text's `size` bytes */
} Segment;

typedef LIST_HEAD(, Segment) Bucket;

struct TokenCache {
    uint64_t seed; /* secret, so that no client can fill one bucket */
    size_t most_bytes, bucket_count;

    pthread_mutex_t lock; /* for all that follows */
    size_t bytes;
    Bucket *buckets;
    TAILQ_HEAD(, Segment) by_age; /* the least recently used first */
};

static size_t segment_bytes(size_t size, size_t count) {
    return sizeof(Segment) + count * sizeof(int32_t) + size;
}

TokenCache *token_cache_open(size_t most_bytes) {
    TokenCache *cache = xmalloc(sizeof *cache);
    *cache = (TokenCache){.most_bytes = most_bytes, .bucket_count = most_bytes / BYTES_PER_BUCKET + 1};
    CHECK(getrandom(&cache->seed, sizeof cache->seed, 0) == sizeof cache->seed);
    CHECK(pthread_mutex_init(&cache->lock, NULL) == 0);
    cache->buckets = xcalloc(cache->bucket_count, sizeof *cache->buckets);
    TAILQ_INIT(&cache->by_age);
    return cache;
}

static void shrink(TokenCache *cache, size_t most_bytes) {
    for (Segment *oldest = TAILQ_FIRST(&cache->by_age), *next; cache->bytes > most_bytes; oldest = next) {
        next = TAILQ_NEXT(oldest, by_age);
        TAILQ_REMOVE(&cache->by_age, oldest, by_age);
        LIST_REMOVE(oldest, in_bucket);
        cache->bytes -= segment_bytes(oldest->size, oldest->count);
        free(oldest);
    }
}

void token_cache_close(TokenCache *cache) {
    if (!cache) return;
    shrink(cache, 0);
    pthread_mutex_destroy(&cache->lock);
    free(cache->buckets);
    free(cache);
}

size_t token_cache_bytes(TokenCache *cache) {
    pthread_mutex_lock(&cache->lock);
    size_t bytes = cache->bytes;
    pthread_mutex_unlock(&cache->lock);
    return bytes;
}

static SegmentKey hash(const TokenCache *cache, const void *bytes, size_t size) {
    XXH128_hash_t result = XXH3_128bits_withSeed(bytes, size, cache->seed);
    return (SegmentKey){result.low64, result.high64};
}

SegmentKey token_cache_first_key(const TokenCache *cache, const char *salt) {
    return hash(cache, salt, strlen(salt));
}

SegmentKey token_cache_next_key(const TokenCache *cache, SegmentKey before, const char *text, size_t size) {
    SegmentKey link[] = {before, hash(cache, text, size)};
    return hash(cache, link, sizeof link);
}

static Bucket *bucket_of(const TokenCache *cache, SegmentKey key) {
    return &cache->buckets[key.low % cache->bucket_count];
}

static Segment *find(const TokenCache *cache, SegmentKey key) {
    Segment *segment = LIST_FIRST(bucket_of(cache, key));
    while (segment && (segment->key.low != key.low || segment->key.high != key.high))
        segment = LIST_NEXT(segment, in_bucket);
    return segment;
}

bool token_cache_find(TokenCache *cache, SegmentKey key, const char *text, size_t size, TokenList *tokens) {
    pthread_mutex_lock(&cache->lock);
    Segment *segment = find(cache, key);
    bool found = segment && segment->size == size && memcmp(segment->ids + segment->count, text, size) == 0;
    if (found) {
        token_list_append(tokens, segment->ids, segment->count);
        TAILQ_REMOVE(&cache->by_age, segment, by_age);
        TAILQ_INSERT_TAIL(&cache->by_age, segment, by_age);
    }
    pthread_mutex_unlock(&cache->lock);
    return found;
}

void token_cache_add(TokenCache *cache, SegmentKey key, const char *text, size_t size, const int32_t *ids,
                     size_t count) {
    size_t bytes = segment_bytes(size, count);
    if (bytes > cache->most_bytes / SEGMENT_SHARE) return;
    Segment *segment = xmalloc(bytes);
    *segment = (Segment){key, .size = size, .count = count};
    memcpy(segment->ids, ids, count * sizeof *ids);
    memcpy(segment->ids + count, text, size);

    pthread_mutex_lock(&cache->lock);
    bool is_new = !find(cache, key); /* another thread may have encoded it meanwhile */
    if (is_new) {
        shrink(cache, cache->most_bytes - bytes);
        LIST_INSERT_HEAD(bucket_of(cache, key), segment, in_bucket);
        TAILQ_INSERT_TAIL(&cache->by_age, segment, by_age);
        cache->bytes += bytes;
    }
    pthread_mutex_unlock(&cache->lock);
    if (!is_new) free(segment);
}
