/* Limits, messages, and the search for loops. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "base/memory.h"
#include "jinja/jinja.h"

#include <cmocka.h>

typedef struct {
    const char *source;
    Buffer out;
    Error error;
    bool ok;
} Attempt;

static void *attempt(void *context) {
    Attempt *a = context;
    JinjaTemplate *template = jinja_compile(a->source, strlen(a->source), &a->error);
    a->ok = template && jinja_render(template, NULL, &a->out, &a->error);
    jinja_free(template);
    return NULL;
}

/* On the stack that run.h promises is enough. The output must follow what the buffer held, or be taken back.
 */
static void expect(const char *source, bool ok, const char *wanted) {
#ifdef __SANITIZE_ADDRESS__
    const size_t stack_bytes = 16 << 20;
#else
    const size_t stack_bytes = 2 << 20;
#endif
    Attempt a = {.source = source};
    buffer_puts(&a.out, ">");
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    assert_int_equal(pthread_create(&thread, &attributes, attempt, &a), 0);
    pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
    if (a.ok != ok || (!ok && !strstr(a.error.message, wanted)))
        fail_msg("%.100s gave: %.100s", source, a.ok ? a.out.data : a.error.message);
    assert_int_equal(a.out.data[0], '>');
    assert_string_equal(a.out.data + 1, ok ? wanted : "");
    buffer_free(&a.out);
}

static void endless_work_is_stopped(void **state) {
    (void)state;
    expect("{% set a = 'a' * 1000000 %}{% for i in range(100000) %}{{ 'b' in a }}{% endfor %}", false,
           "steps");
    expect("{% set r = range(100000) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", false,
           "steps");
    expect("{% set a = 'a' * 1000000 %}{% for i in range(1000) %}{{ a }}{% endfor %}", false, "writes more");
    expect("{% set a = 'a' * 10000000 %}{% for i in range(1000) %}{{ a * 0 }}{% endfor %}", false, "steps");
    expect("{% set t = ('a',) * 1000000 %}{% for i in range(1000) %}{{ ''.startswith(t) }}{% endfor %}",
           false, "steps");
    expect("{{ 'ab' * 9223372036854775807 }}", false, "memory");
    expect("{{ [1] * 1000000000 }}", false, "memory");
    expect("{{ '%999999999d' % 1 }}", false, "exceeds");
    expect("{{ [1]|tojson(indent=1000) }}", false, "longer than");
    expect("{{ 2 ** 63 }}", false, "64 bits");
    expect("{{ (-9223372036854775807 - 1) // -1 }}", false, "64 bits");
}

static void repeated(const char *before, const char *piece, int times, const char *after,
                     const char *wanted) {
    Buffer source = {0};
    buffer_puts(&source, before);
    for (int i = 0; i < times; i++) buffer_puts(&source, piece);
    buffer_puts(&source, after);
    expect(source.data, false, wanted);
    buffer_free(&source);
}

static void depth_never_overflows_the_stack(void **state) {
    (void)state;
    static const char *const prefixes[] = {"(",    "[",    "-", "not ", "f(", "a[", "1 if a else ",
                                           "1 + ", "a or "};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) repeated("{{ ", prefixes[i], 20000, "1 }}", "nested");
    repeated("{{ 1", "|abs", 20000, " }}", "nested");
    repeated("", "{% if 1 %}", 20000, "", "nested");
    repeated("", "{% macro m() %}", 20000, "", "nested");
    repeated("{% set ", "(", 20000, "", "nested");
    expect("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", false, "nested");
    expect("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", false, "nested");
    expect("{% set ns = namespace() %}{% set ns.a = ns %}{{ ns }}", false, "nested");
    static const char *const uses[] = {"{{ ns.a }}", "{{ ns.a|tojson }}", "{{ ns.a == ns.a }}",
                                       "{{ ns.a < [ns.a] }}"};
    for (size_t i = 0; i < COUNT_OF(uses); i++)
        repeated(
            "{% set ns = namespace(a=[]) %}{% for i in range(9999) %}{% set ns.a = [ns.a] %}{% endfor %}",
            uses[i], 1, "", "nested");
    repeated("", "0123456789", 110000, "", "the limit is");
}

/* Copying at each step would need 50 GB for the string and 80 GB for the list. */
static void growing_in_a_loop_takes_linear_memory(void **state) {
    (void)state;
    expect("{% set ns = namespace(text='', list=[]) %}{% for i in range(100000) %}"
           "{% set ns.text = ns.text ~ '01234' ~ '56789' %}{% set ns.list = ns.list + [i] %}{% endfor %}"
           "{{ ns.text|length }} {{ ns.list|sum }}",
           true, "1000000 4999950000");
}

static void messages_name_the_line_and_the_cause(void **state) {
    (void)state;
    expect("a\r\n{# b\n#}{{ user.name }}", false, "line 3: 'user' is undefined");
    expect("\n{{ 'a' +\n 1 }}", false, "cannot compute str + int");
    expect("{% for a in b %}\n{% endif %}", false, "line 2: expected endfor, found 'endif'");
    expect("{% if a %}\n", false, "expected endif, found the end of the template");
    expect("\n\n{{ a|shuffle }}\n\n", false, "line 3: the filter or test 'shuffle' is not supported");
    expect("{% import 'a' as b %}", false, "line 1: the tag 'import' is not supported");
    expect("\n\xFF", false, "line 2: the template is not UTF-8");
}

static bool loops(const char *source) {
    Error error;
    JinjaTemplate *template = jinja_compile(source, strlen(source), &error);
    assert_non_null(template);
    bool found = jinja_loops_over_field(template, "rows", "cells");
    jinja_free(template);
    return found;
}

#define FOR(head, body) "{% for " head " %}" body "{% endfor %}"

static void loops_over_a_field_are_found(void **state) {
    (void)state;
    assert_true(loops(FOR("r in rows", FOR("c in r.cells", ""))));
    assert_true(loops(FOR("r in rows[1:]|list", FOR("c in r['cells']|select", ""))));
    assert_true(loops("{% set b = a %}{% set a = rows[1:] %}" FOR("r in b", FOR("c in r.cells", ""))));
    assert_true(loops("{% set ns = namespace(a=rows) %}" FOR("r in ns.a", FOR("c in r.cells", ""))));
    assert_true(loops(FOR("r in rows", "{% set cells = r.cells %}" FOR("c in cells", ""))));
    assert_false(loops(FOR("r in rows", "{{ r.cells }}" FOR("c in r.other", ""))));
    assert_false(loops(FOR("r in other", FOR("c in r.cells", ""))));
#define MACRO "{% macro m(a, cells) %}" FOR("c in cells", "") "{% endmacro %}"
    assert_true(loops(MACRO FOR("r in rows", "{{ m(1, r.cells) }}")));
    assert_true(loops(MACRO FOR("r in rows", "{{ m(cells=r.cells) }}")));
    assert_false(loops(MACRO FOR("r in rows", "{{ m(r.cells, 1) }}")));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(endless_work_is_stopped),
        cmocka_unit_test(depth_never_overflows_the_stack),
        cmocka_unit_test(growing_in_a_loop_takes_linear_memory),
        cmocka_unit_test(messages_name_the_line_and_the_cause),
        cmocka_unit_test(loops_over_a_field_are_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
