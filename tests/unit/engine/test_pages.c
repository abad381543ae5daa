#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "engine/pages.h"

static int compute(PagePool *pool, PageKey key) {
    int page = pages_take(pool);
    pages_publish(pool, page, key);
    return page;
}

/* As when equal requests keep overlapping, so that the newest twin is always in use. */
static void idle_twins_do_not_pile_up(void **state) {
    (void)state;
    PagePool *pool = pages_open(100);
    PageKey key = {.hash = {1}};
    int held = compute(pool, key);
    for (int i = 0; i < 50; i++) {
        int next = compute(pool, key);
        pages_release(pool, held);
        held = next;
        assert_int_equal(pages_keyed(pool), 2);
    }
    pages_close(pool);
}

static void a_page_inherits_from_all_its_idle_twins(void **state) {
    (void)state;
    PagePool *pool = pages_open(8);
    PageKey key = {.hash = {1}};
    int first = compute(pool, key), second = compute(pool, key);
    pages_set_stamp(pool, first, 9);
    pages_set_dirty(pool, second, true);
    pages_release(pool, first);
    pages_release(pool, second);
    int page = compute(pool, key);
    assert_int_equal(pages_keyed(pool), 1);
    assert_int_equal(pages_find(pool, key), page);
    assert_int_equal(pages_state(pool, page)->stamp, 9);
    assert_true(pages_state(pool, page)->dirty);
    pages_close(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(idle_twins_do_not_pile_up),
                                       cmocka_unit_test(a_page_inherits_from_all_its_idle_twins)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
