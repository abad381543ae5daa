/* The detokenizer and the stop matcher on seeded random streams, against plain whole-text versions. */
#include <string.h>

#include "base/memory.h"
#include "base/mix.h"
#include "base/utf8.h"
#include "text/detokenizer.h"
#include "text/folder.h"
#include "text/stop_matcher.h"

static size_t below(uint64_t *random, size_t bound) { return mix64((*random)++) % bound; }

static void pieces_are_whole_characters_and_join_up(void **state) {
    (void)state;
    json_t *recorded = recorded_read();
    Tokenizer *tokenizer = open_good(recorded_files(recorded, 1));
    uint64_t random = 0;
    Detokenizer detokenizer = {.tokenizer = tokenizer};
    Buffer bytes = {0}, text = {0}, expected = {0};
    for (int i = 0; i < 50000; i++) {
        int32_t id = (int32_t)below(&random, tokenizer_size(tokenizer) + 2) - 1;
        size_t size, before = text.size;
        const char *token = tokenizer_token_bytes(tokenizer, id, &size);
        buffer_append(&bytes, token, size);
        detokenizer_push(&detokenizer, id, &text);
        json_t *piece = json_stringn(buffer_text(&text) + before, text.size - before); /* NULL unless UTF-8 */
        assert_non_null(piece);
        json_decref(piece);
    }
    detokenizer_finish(&detokenizer, &text);
    for (size_t at = 0; at < bytes.size;) {
        uint32_t code;
        at += utf8_decode(bytes.data + at, bytes.size - at, &code);
        utf8_append(&expected, code);
    }
    assert_int_equal(text.size, expected.size);
    assert_memory_equal(text.data, expected.data, text.size);
    buffer_free(&bytes);
    buffer_free(&text);
    buffer_free(&expected);
    tokenizer_close(tokenizer);
    json_decref(recorded);
}

enum { STOPS = 3, TEXT_SIZE = 24 };

static void random_word(uint64_t *random, char *word, size_t size) {
    for (size_t i = 0; i < size; i++) word[i] = (char)('a' + below(random, 3));
    word[size] = 0;
}

/* The longest stop string that ends text[0 .. end), or with `prefixes` the longest start of one that does. */
static size_t longest_at(const char *const *stops, const char *text, size_t end, bool prefixes) {
    size_t longest = 0;
    for (int i = 0; i < STOPS; i++)
        for (size_t size = prefixes ? 0 : strlen(stops[i]); size <= MIN(strlen(stops[i]), end); size++)
            if (memcmp(text + end - size, stops[i], size) == 0) longest = MAX(longest, size);
    return longest;
}

static bool check_stream(uint64_t *random) {
    char words[STOPS][8], text[TEXT_SIZE + 1];
    const char *stops[STOPS] = {words[0], words[1], words[2]};
    size_t sizes[STOPS];
    for (int i = 0; i < STOPS; i++) {
        sizes[i] = below(random, 7);
        random_word(random, words[i], sizes[i]);
    }
    random_word(random, text, TEXT_SIZE);
    bool include = below(random, 2);
    size_t passed = below(random, 8), end = passed + 1;
    while (end <= TEXT_SIZE && !longest_at(stops, text, end, false)) end++;

    StopMatcher *matcher = stop_matcher_open(&(StopMatcherOptions){stops, sizes, STOPS, include});
    Buffer output = {0};
    stop_matcher_pass(matcher, text, passed, &output);
    int found = NO_STOP;
    for (size_t at = passed; at < TEXT_SIZE && found == NO_STOP;) {
        assert_int_equal(output.size, include ? at : at - longest_at(stops, text, at, true));
        size_t size = below(random, 5);
        size = MIN(size, TEXT_SIZE - at);
        found = stop_matcher_push(matcher, text + at, size, &output);
        at += size;
        assert_int_equal(found != NO_STOP, at >= end);
    }
    if (found == NO_STOP) {
        stop_matcher_finish(matcher, &output);
    } else {
        size_t size = longest_at(stops, text, end, false);
        text[end] = 0;
        assert_string_equal(stops[found], text + end - size);
        if (!include) text[end - size] = 0;
    }
    assert_string_equal(buffer_text(&output), text);
    buffer_free(&output);
    stop_matcher_close(matcher);
    return found != NO_STOP;
}

static void the_first_stop_string_cuts_and_no_more_than_needed_is_held_back(void **state) {
    (void)state;
    uint64_t random = 0;
    int stopped = 0;
    for (int i = 0; i < 10000; i++) stopped += check_stream(&random);
    assert_in_range(stopped, 1000, 9000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_are_whole_characters_and_join_up),
        cmocka_unit_test(the_first_stop_string_cuts_and_no_more_than_needed_is_held_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
