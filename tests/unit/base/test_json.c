/* Expected spellings are those of Python's json.dumps and repr. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/mix.h"

#include <cmocka.h>

static void expect_rewritten(const char *text, JsonStyle style, const char *wanted) {
    Error error;
    json_t *value = json_read_text(text, strlen(text), &error);
    assert_non_null(value);
    Buffer out = {0};
    json_write_value(&(JsonWriter){.out = &out, .style = style}, NULL, value);
    assert_string_equal(out.data, wanted);
    buffer_free(&out);
    json_decref(value);
}

static void styles_match_python(void **state) {
    (void)state;
    const char *text = "{\"b\": [1, {}, []], \"a\": \"é😀\"}";
    expect_rewritten(text, (JsonStyle){0}, "{\"b\":[1,{},[]],\"a\":\"é😀\"}");
    expect_rewritten(text, (JsonStyle){.item_separator = ", ", .key_separator = ": "}, text);
    expect_rewritten(text, (JsonStyle){.ensure_ascii = true, .sort_keys = true},
                     "{\"a\":\"\\u00e9\\ud83d\\ude00\",\"b\":[1,{},[]]}");
    expect_rewritten(text, (JsonStyle){.indent = " ", .key_separator = ": "},
                     "{\n \"b\": [\n  1,\n  {},\n  []\n ],\n \"a\": \"é😀\"\n}");
    expect_rewritten("\"\\u0000\\u001f\\b\\f\\n\\r\\t\\\"\\\\\\/\"", (JsonStyle){0},
                     "\"\\u0000\\u001f\\b\\f\\n\\r\\t\\\"\\\\/\"");
}

static void numbers_match_python(void **state) {
    (void)state;
    expect_rewritten(
        "[0.1, 1.0, -0.0, 1e2, 1e15, 1e16, 0.0001, 0.00001, 5e-324, 1e23, 0.30000000000000004]",
        (JsonStyle){0},
        "[0.1,1.0,-0.0,100.0,1000000000000000.0,1e+16,0.0001,1e-05,5e-324,1e+23,0.30000000000000004]");
    expect_rewritten("[-9223372036854775808, 5.9604644775390625e-08]", (JsonStyle){0},
                     "[-9223372036854775808,5.960464477539063e-08]");
}

static void what_only_python_reads_is_approximated(void **state) {
    (void)state;
    expect_rewritten("[1000000000000000019884624838656, NaN, -Infinity, 7, \"NaN \\\" Infinity\"]",
                     (JsonStyle){0}, "[1e+30,null,-1.7976931348623157e+308,7,\"NaN \\\" Infinity\"]");
}

static void reals_read_back_exactly(void **state) {
    (void)state;
    for (uint64_t i = 0; i < 5000; i++) {
        uint64_t bits = mix64(i);
        double wide;
        float narrow;
        memcpy(&wide, &bits, sizeof wide);
        memcpy(&narrow, &bits, sizeof narrow);
        if (!isfinite(wide) || !isfinite(narrow)) continue;
        Buffer out = {0};
        json_format_double(&out, wide);
        assert_true(strtod(out.data, NULL) == wide);
        buffer_truncate(&out, 0);
        json_write_float(&(JsonWriter){.out = &out}, NULL, narrow);
        assert_true(strtof(out.data, NULL) == narrow);
        buffer_free(&out);
    }
}

static void the_writer_always_gives_valid_json(void **state) {
    (void)state;
    Buffer out = {0};
    JsonWriter json = {.out = &out};
    json_begin_object(&json, NULL);
    json_write_string(&json, "cut\xFF", "a\xE2\x82");
    json_write_string(&json, "none", NULL);
    json_write_key(&json, "a\0b", 3);
    json_begin_array(&json, NULL);
    json_write_float(&json, NULL, 0.1F);
    json_write_double(&json, NULL, -INFINITY);
    json_write_bool(&json, NULL, true);
    json_end_array(&json);
    json_end_object(&json);
    assert_string_equal(
        out.data, "{\"cut\xEF\xBF\xBD\":\"a\xEF\xBF\xBD\",\"none\":null,\"a\\u0000b\":[0.1,null,true]}");
    buffer_free(&out);
}

static void bad_text_is_refused_with_its_place(void **state) {
    (void)state;
    static const char *const texts[] = {"", "[1,]", "{\"a\"}", "1 2", "\"a\\", "\"\xFF\"", "01", "-"};
    Error error;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_null(json_read_text(texts[i], strlen(texts[i]), &error));
    assert_null(json_read_text("[1,\n ?]", 7, &error));
    assert_non_null(strstr(error.message, "line 2, column 2"));
    char deep[100000];
    memset(deep, '[', sizeof deep);
    assert_null(json_read_text(deep, sizeof deep, &error));
}

/* `complaint` is NULL if the file must read as 1. */
static void expect_file(const char *content, const char *complaint) {
    char path[] = "/tmp/nibble-json-XXXXXX";
    int file = mkstemp(path);
    assert_int_equal(write(file, content, strlen(content)), strlen(content));
    close(file);
    Error error;
    json_t *value = json_read_file(path, &error);
    unlink(path);
    assert_int_equal(json_integer_value(value), !complaint);
    if (complaint) assert_true(strstr(error.message, path) && strstr(error.message, complaint));
    json_decref(value);
}

static void files_are_read_as_users_save_them(void **state) {
    (void)state;
    expect_file("\xEF\xBB\xBF 1\r\n", NULL);
    expect_file("version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
    expect_file("\xFF\xFE{", "not UTF-8");
    expect_file("{\"cut\": ", "invalid JSON");
    expect_file("", "invalid JSON");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(styles_match_python),
        cmocka_unit_test(numbers_match_python),
        cmocka_unit_test(what_only_python_reads_is_approximated),
        cmocka_unit_test(reals_read_back_exactly),
        cmocka_unit_test(the_writer_always_gives_valid_json),
        cmocka_unit_test(bad_text_is_refused_with_its_place),
        cmocka_unit_test(files_are_read_as_users_save_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
