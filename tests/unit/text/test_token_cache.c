/* The cache of tokens changes no result, keeps to its size, and keeps salts apart. */
#include <stdatomic.h>
#include <string.h>

#include "base/memory.h"
#include "base/mix.h"
#include "base/pool.h"
#include "text/folder.h"
#include "text/token_cache.h"

enum { SMALL_CACHE = 16 << 10, CONVERSATIONS = 8, TURNS = 40 };

typedef struct {
    const Tokenizer *tokenizer;
    const json_t *texts;
    TokenCache *cache;
    atomic_int faults;
} Trial;

static bool allows_trusted(const void *context, int32_t id, uint8_t least_trust) {
    (void)context;
    (void)id;
    return least_trust > 0;
}

static bool encodes_alike(const Trial *trial, const Buffer *text, EncodeOptions options) {
    TokenList plain = {0}, cached = {0};
    Error error;
    bool ok = tokenizer_encode_with(trial->tokenizer, text->data, text->size, options, &plain, &error);
    options.cache = trial->cache;
    ok = ok && tokenizer_encode_with(trial->tokenizer, text->data, text->size, options, &cached, &error) &&
         plain.count == cached.count &&
         (!plain.count || memcmp(plain.ids, cached.ids, plain.count * sizeof *plain.ids) == 0);
    free(plain.ids);
    free(cached.ids);
    return ok;
}

/* A text grows, and is at times cut back or trusted differently. Two threads follow each course. */
static void converse(void *context, int index, int worker) {
    (void)worker;
    Trial *trial = context;
    uint64_t state = (uint64_t)(index / 2) << 32;
    Buffer text = {0}, trust = {0};
    for (int turn = 0; turn < TURNS; turn++) {
        if (text.size && mix64(state++) % 4 == 0) {
            size_t kept = mix64(state++) % text.size;
            while ((text.data[kept] & 0xC0) == 0x80) kept--;
            buffer_truncate(&text, kept);
            buffer_truncate(&trust, kept);
        }
        const json_t *more = json_array_get(trial->texts, mix64(state++) % json_array_size(trial->texts));
        buffer_append(&text, json_string_value(more), json_string_length(more));
        if (mix64(state++) % 2) buffer_puts(&text, "</s>");
        while (trust.size < text.size) buffer_putc(&trust, 1);
        if (text.size) trust.data[mix64(state++) % text.size] ^= 1;

        TokenGuard guard = {(const uint8_t *)trust.data, allows_trusted, NULL};
        EncodeOptions options = {turn % 2, turn % 3 ? &guard : NULL, .cache_salt = ""};
        trial->faults +=
            !encodes_alike(trial, &text, options) || token_cache_bytes(trial->cache) > SMALL_CACHE;
    }
    buffer_free(&text);
    buffer_free(&trust);
}

static void growing_texts_get_the_same_tokens_on_several_threads(void **state) {
    const json_t *recorded = *state;
    Pool *pool = pool_open(4);
    for (size_t i = 1; i < json_array_size(recorded); i++) {
        Tokenizer *tokenizer = open_good(recorded_files(recorded, i));
        Trial trial = {tokenizer, json_object_get(json_array_get(recorded, 0), "texts"),
                       .cache = token_cache_open(SMALL_CACHE)};
        pool_run(pool, CONVERSATIONS, converse, &trial);
        assert_int_equal(trial.faults, 0);
        assert_true(token_cache_bytes(trial.cache) > SMALL_CACHE / 2);
        token_cache_close(trial.cache);
        tokenizer_close(tokenizer);
    }
    pool_close(pool);
}

/* The bytes that encoding the text adds to the cache. */
static size_t growth(const Tokenizer *tokenizer, TokenCache *cache, const char *salt, const char *text) {
    size_t before = token_cache_bytes(cache);
    TokenList tokens = {0};
    Error error;
    EncodeOptions options = {.cache = cache, .cache_salt = salt};
    assert_true(tokenizer_encode_with(tokenizer, text, strlen(text), options, &tokens, &error));
    free(tokens.ids);
    return token_cache_bytes(cache) - before;
}

static void a_hit_needs_the_salt_and_the_segments_before(void **state) {
    Tokenizer *tokenizer = open_good(recorded_files(*state, 1));
    TokenCache *cache = token_cache_open(SMALL_CACHE);
    size_t first = growth(tokenizer, cache, "a", "one");
    size_t second = growth(tokenizer, cache, "a", "one</s>secret");
    assert_true(first && second);
    assert_int_equal(growth(tokenizer, cache, "a", "one</s>secret"), 0);
    assert_int_equal(growth(tokenizer, cache, "b", "one</s>secret"), first + second);
    assert_int_equal(growth(tokenizer, cache, "a", "secret"), second);
    token_cache_close(cache);
    tokenizer_close(tokenizer);
}

static void the_least_recently_used_segment_goes_first(void **state) {
    (void)state;
    static const char huge[SMALL_CACHE / 2];
    TokenCache *cache = token_cache_open(SMALL_CACHE);
    TokenList tokens = {0};
    for (int32_t i = 0; i < 1000; i++) {
        token_cache_add(cache, (SegmentKey){.high = i}, "text", 4, &i, 1);
        assert_true(token_cache_find(cache, (SegmentKey){0}, "text", 4, &tokens));
    }
    assert_false(token_cache_find(cache, (SegmentKey){.high = 1}, "text", 4, &tokens));
    assert_false(token_cache_find(cache, (SegmentKey){.high = 999}, "test", 4, &tokens));
    assert_true(token_cache_find(cache, (SegmentKey){.high = 999}, "text", 4, &tokens));
    assert_int_equal(tokens.ids[1000], 999);
    token_cache_add(cache, (SegmentKey){.low = 1}, huge, sizeof huge, tokens.ids, 1);
    assert_false(token_cache_find(cache, (SegmentKey){.low = 1}, huge, sizeof huge, &tokens));
    free(tokens.ids);
    token_cache_close(cache);
}

int main(void) {
    json_t *recorded = recorded_read();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(growing_texts_get_the_same_tokens_on_several_threads, recorded),
        cmocka_unit_test_prestate(a_hit_needs_the_salt_and_the_segments_before, recorded),
        cmocka_unit_test(the_least_recently_used_segment_goes_first),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    json_decref(recorded);
    return failures;
}
