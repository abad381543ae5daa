/* Each recorded folder gives what transformers gave. */
#include <string.h>

#include "base/memory.h"
#include "text/detokenizer.h"
#include "text/folder.h"

typedef struct {
    const json_t *recorded;
    size_t index;
} Case;

/* Takes `found`. */
static void expect(const json_t *expected, json_t *found) {
    if (!json_equal(expected, found))
        fail_msg("expected %s\nfound %s", json_dumps(expected, JSON_ENCODE_ANY),
                 json_dumps(found, JSON_ENCODE_ANY));
    json_decref(found);
}

static json_t *take_string(Buffer *text) {
    json_t *string = json_stringn(buffer_text(text), text->size);
    buffer_free(text);
    return string;
}

static json_t *encode(const Tokenizer *tokenizer, const json_t *text, bool add_special_tokens) {
    TokenList tokens = {0};
    Error error;
    size_t size = json_string_length(text), bound = tokenizer_max_token_bytes(tokenizer);
    assert_true(
        tokenizer_encode(tokenizer, json_string_value(text), size, add_special_tokens, &tokens, &error));
    assert_true(!bound || size <= bound * tokens.count);
    json_t *ids = json_array();
    for (size_t i = 0; i < tokens.count; i++) json_array_append_new(ids, json_integer(tokens.ids[i]));
    free(tokens.ids);
    return ids;
}

static json_t *decode(const Tokenizer *tokenizer, const json_t *list, bool skip_special_tokens) {
    Detokenizer detokenizer = {.tokenizer = tokenizer, .skip_special_tokens = skip_special_tokens};
    Buffer text = {0};
    for (size_t i = 0; i < json_array_size(list); i++)
        detokenizer_push(&detokenizer, (int32_t)json_integer_value(json_array_get(list, i)), &text);
    detokenizer_finish(&detokenizer, &text);
    return take_string(&text);
}

static void check_vocabulary(const Tokenizer *tokenizer, const json_t *record) {
    int32_t size = tokenizer_size(tokenizer);
    expect(json_object_get(record, "size"), json_integer(size));
    const json_t *last = json_object_get(record, "last_strings");
    for (size_t i = 0; i < json_array_size(last); i++) {
        Buffer string = {0};
        tokenizer_token_string(tokenizer, size - (int32_t)(json_array_size(last) - i), &string);
        expect(json_array_get(last, i), take_string(&string));
    }
    size_t count;
    const NamedToken *named = tokenizer_named_tokens(tokenizer, &count);
    json_t *roles = json_object();
    for (size_t i = 0; i < count; i++) {
        json_object_set_new(roles, named[i].role, json_pack("[s,i]", named[i].text, named[i].id));
        assert_int_equal(tokenizer_named_id(tokenizer, named[i].role), named[i].id);
        assert_int_equal(tokenizer_find(tokenizer, named[i].text), named[i].id);
    }
    expect(json_object_get(record, "named"), roles);
}

static void matches_transformers(void **state) {
    const Case *test = *state;
    const json_t *record = json_array_get(test->recorded, test->index), *item;
    const json_t *texts = json_object_get(json_array_get(test->recorded, 0), "texts");
    Tokenizer *tokenizer = open_good(recorded_files(test->recorded, test->index));

    check_vocabulary(tokenizer, record);
    expect(json_object_get(record, "framed"), encode(tokenizer, json_array_get(texts, 1), true));
    size_t i;
    json_array_foreach(texts, i, item) {
        expect(json_array_get(json_object_get(record, "encoded"), i), encode(tokenizer, item, false));
    }
    json_array_foreach(json_object_get(record, "decoded"), i, item) {
        expect(json_array_get(item, 1), decode(tokenizer, json_array_get(item, 0), false));
        expect(json_array_get(item, 2), decode(tokenizer, json_array_get(item, 0), true));
    }
    tokenizer_close(tokenizer);
}

int main(void) {
    json_t *recorded = recorded_read();
    Case cases[64];
    struct CMUnitTest tests[COUNT_OF(cases)];
    size_t count = json_array_size(recorded) - 1;
    CHECK(count > 0 && count <= COUNT_OF(cases));
    for (size_t i = 0; i < count; i++) {
        cases[i] = (Case){recorded, i + 1};
        const char *name = json_string_value(json_object_get(json_array_get(recorded, i + 1), "name"));
        tests[i] = (struct CMUnitTest){name, matches_transformers, .initial_state = &cases[i]};
    }
    int failures = _cmocka_run_group_tests("recorded", tests, count, NULL, NULL);
    json_decref(recorded);
    return failures;
}
