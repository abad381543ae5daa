/* The language against Jinja2, from tools/record_templates.py. An argument names another recording. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "base/memory.h"
#include "jinja/jinja.h"

#include <cmocka.h>

typedef struct {
    json_t *file, *cases, *variables;
    JinjaTemplate **templates; /* NULL where one does not compile */
} Recording;

static bool agrees(const Recording *recording, size_t index) {
    const json_t *example = json_array_get(recording->cases, index),
                 *output = json_object_get(example, "output");
    const JinjaTemplate *template = recording->templates[index];
    Buffer out = {0};
    Error error = {"it does not compile"};
    bool rendered = template && jinja_render(template, recording->variables, &out, &error), same;
    if (output) {
        same = rendered && out.size == json_string_length(output) &&
               memcmp(buffer_text(&out), json_string_value(output), out.size) == 0;
    } else {
        const char *message = json_string_value(json_object_get(example, "error"));
        same = !rendered && out.size == 0 && (!*message || strcmp(message, error.message) == 0);
    }
    if (!same)
        print_error("template: %s\n  Jinja2: %s\n   found: %s\n",
                    json_string_value(json_object_get(example, "source")),
                    output ? json_string_value(output) : "(an error)",
                    rendered ? buffer_text(&out) : error.message);
    buffer_free(&out);
    return same;
}

/* Returns its argument if all agree. */
static void *check_all(void *context) {
    const Recording *recording = context;
    bool all = true;
    for (size_t i = 0; i < json_array_size(recording->cases); i++) all &= agrees(recording, i);
    return all ? context : NULL;
}

static void renders_as_jinja2_does(void **state) { assert_non_null(check_all(*state)); }

static void threads_share_templates_and_variables(void **state) {
    pthread_t threads[4];
    void *results[COUNT_OF(threads)];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, check_all, *state), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) pthread_join(threads[i], &results[i]);
    for (size_t i = 0; i < COUNT_OF(threads); i++) assert_non_null(results[i]);
}

/* Each prefix lies at the end of its own allocation, so a sanitizer sees any read past it. */
static void cut_templates_render_or_name_a_line(void **state) {
    const Recording *recording = *state;
    for (size_t i = 0; i < MIN(json_array_size(recording->cases), 200); i++) {
        const char *source =
            json_string_value(json_object_get(json_array_get(recording->cases, i), "source"));
        for (size_t size = 0; size < strlen(source); size++) {
            char *cut = xmemdup(source, size);
            Buffer out = {0};
            Error error;
            JinjaTemplate *template = jinja_compile(cut, size, &error);
            free(cut);
            if (!template || !jinja_render(template, recording->variables, &out, &error))
                assert_memory_equal(error.message, "line ", 5);
            jinja_free(template);
            buffer_free(&out);
        }
    }
}

int main(int argc, char **argv) {
    Error error;
    Recording recording = {
        json_read_file(argc > 1 ? argv[1] : "tests/templates/recorded/language.json", &error), NULL, NULL,
        NULL};
    recording.cases = json_object_get(recording.file, "cases");
    recording.variables = json_object_get(recording.file, "variables");
    size_t count = json_array_size(recording.cases);
    CHECK(count > 0);
    recording.templates = xcalloc(count, sizeof(JinjaTemplate *));
    for (size_t i = 0; i < count; i++) {
        const json_t *source = json_object_get(json_array_get(recording.cases, i), "source");
        recording.templates[i] = jinja_compile(json_string_value(source), json_string_length(source), &error);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(renders_as_jinja2_does, &recording),
        cmocka_unit_test_prestate(threads_share_templates_and_variables, &recording),
        cmocka_unit_test_prestate(cut_templates_render_or_name_a_line, &recording),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    for (size_t i = 0; i < count; i++) jinja_free(recording.templates[i]);
    free(recording.templates);
    json_decref(recording.file);
    return failed;
}
