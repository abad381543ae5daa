#include <glob.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/pool.h"

enum { THREADS = 5, MOST_TASKS = 40 };

typedef struct {
    atomic_int calls[MOST_TASKS], inside[THREADS], clashes;
} Tally;

static void count_call(void *argument, int index, int worker) {
    Tally *tally = argument;
    tally->clashes += tally->inside[worker]++;
    if (index == 7) usleep(300); /* long enough for the others to fall asleep */
    tally->calls[index]++;
    tally->inside[worker]--;
}

static void check_run(Pool *pool, int count) {
    Tally tally = {0};
    pool_run(pool, count, count_call, &tally);
    pool_run_ranges(pool, count, count_call, &tally);
    for (int i = 0; i < MOST_TASKS; i++) assert_int_equal(tally.calls[i], i < count ? 2 : 0);
    assert_int_equal(tally.clashes, 0);
}

static void each_index_runs_once(void **state) {
    (void)state;
    Pool *pool = pool_open(THREADS);
    for (int run = 0; run < 400; run++) check_run(pool, run % MOST_TASKS);
    pool_close(pool);
}

/* The first index ends only after all others, or gives up. */
static void outwait_others(void *argument, int index, int worker) {
    (void)worker;
    atomic_int *finished = argument;
    for (int tries = 0; index == 0 && tries < 30000 && *finished < MOST_TASKS - 1; tries++) usleep(1000);
    if (index > 0 || *finished == MOST_TASKS - 1) ++*finished;
}

static void others_take_the_share_of_a_slow_thread(void **state) {
    (void)state;
    Pool *pool = pool_open(THREADS);
    atomic_int finished = 0;
    pool_run_ranges(pool, MOST_TASKS, outwait_others, &finished);
    assert_int_equal(finished, MOST_TASKS);
    pool_close(pool);
}

static int sleeping_threads(void) {
    glob_t found;
    int count = 0;
    assert_int_equal(glob("/proc/self/task/*/stat", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char line[256];
        FILE *file = fopen(found.gl_pathv[i], "r");
        if (!file) continue;
        count += fgets(line, sizeof line, file) && strstr(line, ") S ");
        (void)fclose(file);
    }
    globfree(&found);
    return count;
}

static void idle_workers_sleep(void **state) {
    (void)state;
    Pool *pool = pool_open(THREADS);
    check_run(pool, MOST_TASKS);
    for (int tries = 0; tries < 3000 && sleeping_threads() < THREADS - 1; tries++) usleep(10000);
    assert_true(sleeping_threads() >= THREADS - 1); /* a sanitizer has a thread of its own */
    check_run(pool, MOST_TASKS);
    pool_close(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_index_runs_once),
                                       cmocka_unit_test(others_take_the_share_of_a_slow_thread),
                                       cmocka_unit_test(idle_workers_sleep)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
