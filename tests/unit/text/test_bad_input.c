/* Files that are broken, unsupported or oddly saved, and texts that are meant to be hard. */
#include <string.h>

#include "base/memory.h"
#include "support/quoted_json.h"
#include "text/detokenizer.h"
#include "text/folder.h"

static json_t *good_files(void) {
    json_t *recorded = recorded_read(), *files = recorded_files(recorded, 1);
    json_decref(recorded);
    return files;
}

static void expect_refusal(json_t *files, const char *message) {
    Error error;
    assert_null(open_files(files, &error));
    if (!strstr(error.message, message)) fail_msg("expected '%s' in '%s'", message, error.message);
}

#define SPLIT(regex)                                                                                         \
    "{'pre_tokenizer': {'type': 'Split', 'behavior': 'Isolated', 'pattern': {'Regex': '" regex "'}}}"

static void what_is_unsupported_is_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'model': {'type': 'Unigram', 'vocab': []}}", "Unigram"},
        {"{'model': {'byte_fallback': true}}", "byte_fallback"},
        {"{'model': {'merges': ['a nothing']}}", "'nothing', which model.vocab lacks"},
        {"{'model': {'merges': ['a b c']}}", "model.merges[0]"},
        {"{'model': {'vocab': {'again': 5}}}", "taken"},
        {"{'model': {'vocab': {'far': 99999999999}}}", "above"},
        {"{'normalizer': {'type': 'NFKC'}}", "NFKC"},
        {"{'pre_tokenizer': {'type': 'Metaspace'}}", "Metaspace"},
        {"{'pre_tokenizer': null}", "no ByteLevel"},
        {"{'decoder': {'type': 'WordPiece'}}", "WordPiece"},
        {"{'post_processor': {'type': 'BertProcessing'}}", "BertProcessing"},
        {"{'added_tokens': [{'id': 900, 'content': '<x>', 'single_word': true}]}", "single_word"},
        {"{'added_tokens': [7]}", "added token"},
        {SPLIT("[a&&b]"), "'&&'"},
        {SPLIT("a*"), "empty text"},
        {SPLIT("(a"), "in the pattern"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        json_t *files = good_files(), *patch = parse_quoted(cases[i][0]);
        assert_int_equal(json_object_update_recursive(json_object_get(files, "tokenizer.json"), patch), 0);
        expect_refusal(files, cases[i][1]);
        json_decref(patch);
        json_decref(files);
    }
}

static void missing_and_broken_files_are_named(void **state) {
    (void)state;
    json_t *files = good_files();
    char *whole = json_dumps(json_object_get(files, "tokenizer.json"), 0);
    json_object_set_new(files, "tokenizer_config.json", json_string("[]"));
    expect_refusal(files, "tokenizer_config.json holds an array");
    for (size_t size = 0; size < strlen(whole); size += 97) {
        json_object_set_new(files, "tokenizer.json", json_stringn_nocheck(whole, size));
        expect_refusal(files, "/tokenizer.json");
    }
    json_object_set_new(files, "tokenizer.json", json_string("version https://git-lfs.github.com/spec/v1\n"));
    expect_refusal(files, "LFS");
    json_object_del(files, "tokenizer.json");
    expect_refusal(files, "--tokenizer");
    json_decref(files);
    free(whole);
}

static TokenList encode(const Tokenizer *tokenizer, const char *text, size_t size) {
    TokenList tokens = {0};
    Error error;
    if (!tokenizer_encode(tokenizer, text, size, false, &tokens, &error)) fail_msg("%s", error.message);
    return tokens;
}

static void a_byte_order_mark_crlf_and_escapes_change_nothing(void **state) {
    (void)state;
    json_t *files = good_files();
    char *clean = json_dumps(json_object_get(files, "tokenizer.json"), JSON_INDENT(1) | JSON_ENSURE_ASCII);
    Buffer saved = {0};
    buffer_puts(&saved, "\xEF\xBB\xBF");
    for (const char *at = clean; *at; at++) buffer_printf(&saved, "%s%c", *at == '\n' ? "\r" : "", *at);
    json_object_set_new(files, "tokenizer.json", json_string(saved.data));
    Tokenizer *tokenizers[] = {open_good(files), open_good(good_files())};
    TokenList lists[2];
    for (int i = 0; i < 2; i++) lists[i] = encode(tokenizers[i], saved.data, saved.size);
    assert_int_equal(lists[0].count, lists[1].count);
    assert_memory_equal(lists[0].ids, lists[1].ids, lists[0].count * sizeof(int32_t));
    for (int i = 0; i < 2; i++) {
        tokenizer_close(tokenizers[i]);
        free(lists[i].ids);
    }
    buffer_free(&saved);
    free(clean);
}

static void text_that_is_not_utf8_is_refused(void **state) {
    (void)state;
    static const char *const texts[] = {"ab\x80", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xEF\xBF",
                                        "ab\xF0\x9F\x98!"};
    Tokenizer *tokenizer = open_good(good_files());
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        TokenList tokens = {0};
        Error error;
        assert_false(tokenizer_encode(tokenizer, texts[i], strlen(texts[i]), true, &tokens, &error));
        assert_string_equal(error.message, "the text is not UTF-8 at byte 2");
        assert_int_equal(tokens.count, 0);
    }
    tokenizer_close(tokenizer);
}

/* Each is one piece, or nearly, and would take minutes if a step were quadratic. */
static void long_runs_come_back_unchanged(void **state) {
    (void)state;
    static const char *const units[] = {" ", "\n", " \n", "a", "1", "!", "<thin", "\xCC\xA3", "\xE4\xB8\x96"};
    json_t *files = good_files();
    json_object_set_new(json_object_get(files, "tokenizer.json"), "normalizer",
                        json_pack("{ss}", "type", "NFC"));
    Tokenizer *tokenizer = open_good(files);
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        Buffer text = {0}, back = {0};
        while (text.size < 500000) buffer_puts(&text, units[i]);
        TokenList tokens = encode(tokenizer, text.data, text.size);
        detokenize_all(tokenizer, tokens.ids, tokens.count, &back);
        assert_true(strcmp(buffer_text(&back), text.data) == 0);
        free(tokens.ids);
        buffer_free(&text);
        buffer_free(&back);
    }
    tokenizer_close(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_unsupported_is_refused_by_name),
        cmocka_unit_test(missing_and_broken_files_are_named),
        cmocka_unit_test(a_byte_order_mark_crlf_and_escapes_change_nothing),
        cmocka_unit_test(text_that_is_not_utf8_is_refused),
        cmocka_unit_test(long_runs_come_back_unchanged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
