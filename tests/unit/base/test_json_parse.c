/* Our parser against jansson's, and against Python's json.loads where only that reads a text. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/mix.h"

#include <cmocka.h>

#define PICK(list, state) (list)[mix64((*(state))++) % COUNT_OF(list)]

static const char *const SPACES[] = {"", "", "", " ", "\n\t\r "};

/* From a copy of the exact size, so that a sanitizer sees any read past the end. */
static json_t *parse(const char *text, size_t size, const JsonShortcut *shortcut, Error *error) {
    char *copy = xmemdup(text, MAX(size, 1));
    json_t *value = json_read_with(copy, size, shortcut, error);
    free(copy);
    return value;
}

static void put_string(Buffer *out, uint64_t *state) {
    static const char *const parts[] = {"a",
                                        "a",
                                        "plain run of text",
                                        " !#[]",
                                        "\x7F",
                                        "é",
                                        "你好",
                                        "😀",
                                        "\xEF\xBF\xBD",
                                        "\\n",
                                        "\\\"",
                                        "\\\\",
                                        "\\/\\b\\f\\r\\t",
                                        "\\u00e9",
                                        "\\u20AC",
                                        "\\u0000",
                                        "\\ud83d\\uDE00"};
    buffer_putc(out, '"');
    for (uint64_t count = mix64((*state)++) % 5; count; count--) buffer_puts(out, PICK(parts, state));
    buffer_putc(out, '"');
}

static void put_value(Buffer *out, int depth, uint64_t *state) {
    static const char *const scalars[] = {"true",
                                          "false",
                                          "null",
                                          "0",
                                          "-0",
                                          "17",
                                          "-0.0",
                                          "1.5E+3",
                                          "2e-400",
                                          "1e308",
                                          "9223372036854775807",
                                          "-9223372036854775808"};
    uint64_t kind = mix64((*state)++) % (depth ? 4 : 2);
    buffer_puts(out, PICK(SPACES, state));
    if (kind == 0) buffer_puts(out, PICK(scalars, state));
    if (kind == 1) put_string(out, state);
    if (kind < 2) return;
    buffer_putc(out, kind == 2 ? '[' : '{');
    for (uint64_t count = mix64((*state)++) % 4; count; count--) {
        if (kind == 3) {
            put_string(out, state);
            buffer_printf(out, "%s:", PICK(SPACES, state));
        }
        put_value(out, depth - 1, state);
        buffer_printf(out, "%s%s", PICK(SPACES, state), count > 1 ? "," : "");
    }
    buffer_putc(out, kind == 2 ? ']' : '}');
}

static void damage(Buffer *text, uint64_t *state) {
    static const char bytes[] = "\"\\,:[]{}0-+.eu \x01\x1F\x80\xC0\xED\xF4\xFF";
    size_t at = mix64((*state)++) % text->size;
    if (mix64((*state)++) % 4)
        text->data[at] = bytes[mix64((*state)++) % strlen(bytes)];
    else
        buffer_truncate(text, at);
}

static void expect_same(const json_t *ours, const json_t *theirs) {
    char *texts[] = {json_dumps(ours, JSON_ENCODE_ANY), json_dumps(theirs, JSON_ENCODE_ANY)};
    assert_string_equal(texts[0], texts[1]);
    free(texts[0]);
    free(texts[1]);
}

static void random_texts_read_as_in_jansson(void **unused) {
    (void)unused;
    uint64_t state = 0;
    int accepted = 0, refused = 0;
    for (int i = 0; i < 60000; i++) {
        Buffer text = {0};
        put_value(&text, 3, &state);
        if (i % 3) damage(&text, &state);
        json_error_t why;
        Error error;
        json_t *theirs = json_loadb(text.data, text.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &why);
        json_t *ours = parse(text.data, text.size, NULL, &error);
        bool python_may = !theirs && (strstr(why.text, "invalid Unicode") || strstr(why.text, "too big"));
        if (!python_may && !ours != !theirs) fail_msg("%s: %s", text.data, ours ? why.text : error.message);
        if (theirs) expect_same(ours, theirs);
        accepted += ours != NULL;
        refused += ours == NULL;
        json_decref(ours);
        json_decref(theirs);
        buffer_free(&text);
    }
    assert_true(accepted > 15000 && refused > 15000);
}

static void half_a_surrogate_pair_is_replaced(void **unused) {
    (void)unused;
    const char *text = "\"\\ud83d|\\ude00|\\ud83d\\ud83d\\ude00|\\ude00\\ud83d\\u0041\\ud83d\\n\\ud83d\"";
    Error error;
    json_t *value = parse(text, strlen(text), NULL, &error);
    assert_string_equal(json_string_value(value), "\uFFFD|\uFFFD|\uFFFD😀|\uFFFD\uFFFDA\uFFFD\n\uFFFD");
    json_decref(value);
}

static void a_fault_is_named_with_its_place(void **unused) {
    (void)unused;
    static const char *const cases[][2] = {
        {"{\"é\": 1,}", "line 1, column 9: expected a key in double quotes near '}'"},
        {"[1\n 2]", "line 2, column 2: expected ',' or ']' near '2]'"},
        {"{\"a\": \"b", "expected a closing quote, but the text ends"},
        {"\"a\nb\"", "column 3: a control character"},
        {"\"C:\\Users\"", "no valid escape near '\\Users\"'"},
        {"\"\xE9t\xE9\"", "column 2: the text is not UTF-8"},
        {"[1e999]", "too large near '1e999]'"},
        {"{} True", "expected the end of the text near 'True'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Error error;
        assert_null(parse(cases[i][0], strlen(cases[i][0]), NULL, &error));
        if (!strstr(error.message, cases[i][1])) fail_msg("%s", error.message);
    }
}

static size_t take_seven(void *offers, const char *text, size_t size) {
    ++*(int *)offers;
    return size && *text == '7';
}

static void a_shortcut_sees_only_its_member_of_the_outermost_object(void **unused) {
    (void)unused;
    const char *text = "{\"k\": 8, \"in\": {\"k\": 7}, \"kk\": 7, \"\\u006b\": 7, \"list\": [{\"k\": 7}]}";
    int offers = 0;
    Error error;
    json_t *value = parse(text, strlen(text), &(JsonShortcut){"k", take_seven, &offers}, &error);
    json_t *wanted = json_pack("{sn s{si} si s[{si}]}", "k", "in", "k", 7, "kk", 7, "list", "k", 7);
    expect_same(value, wanted);
    assert_int_equal(offers, 2);
    json_decref(value);
    json_decref(wanted);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_texts_read_as_in_jansson),
        cmocka_unit_test(half_a_surrogate_pair_is_replaced),
        cmocka_unit_test(a_fault_is_named_with_its_place),
        cmocka_unit_test(a_shortcut_sees_only_its_member_of_the_outermost_object),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
