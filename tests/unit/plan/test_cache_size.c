/* The memory plan of a GPU, from faked readings of the driver and of /proc/meminfo. */
#include <sys/stat.h>

#include "backend/cuda/plan/cache_size.h"
#include "checkpoint/scratch.h"

#define GIB ((size_t)1 << 30)

/* GLM-4.7-Flash: 64 tokens of 54,144 bytes in a page. */
static Plan flash_plan(double share) {
    return (Plan){.limits = {.max_len = 202752, .max_slots = 256, .memory_share = share},
                  .page_tokens = 64,
                  .page_bytes = (size_t)64 * 54144,
                  .weight_bytes = 18 * GIB,
                  .scratch_bytes = 2 * GIB};
}

static const Gpu H100 = {.name = "H100", .total_bytes = 80 * GIB, .free_bytes = 79 * GIB};

static size_t planned_bytes(const Plan *plan) {
    return plan->weight_bytes + plan->scratch_bytes + (plan->page_count + 1) * plan->page_bytes;
}

static const char *fake_meminfo(const Scratch *scratch, const char *text) {
    char *proc = xasprintf("%s/proc", scratch->folder);
    mkdir(proc, 0700);
    free(proc);
    put_bytes(scratch, "proc/meminfo", text, strlen(text));
    return scratch->folder;
}

/* 120 GiB, of which 4 are free and 106 more are page cache. */
static const char FULL_OF_FILES[] = "MemTotal:       125829120 kB\n"
                                    "MemFree:          4194304 kB\n"
                                    "MemAvailable:   115343360 kB\n"
                                    "Cached:         111149056 kB\n";

static void test_unified_memory_counts_the_page_cache_as_free(void **state) {
    const char *root = fake_meminfo(*state, FULL_OF_FILES);
    Gpu gpu = {.name = "GB10",
               .total_bytes = 120 * GIB,
               .free_bytes = gpu_free_bytes(4 * GIB, true, root),
               .unified_memory = true};
    assert_int_equal(gpu.free_bytes, 110 * GIB);

    Plan plan = flash_plan(1);
    Error error;
    assert_true(gpu_size_cache(&plan, 1, &gpu, &error));
    assert_in_range(planned_bytes(&plan), 107 * GIB, 108 * GIB);

    plan = flash_plan(gpu_default_memory_share(&gpu, 0.92));
    assert_true(gpu_size_cache(&plan, 1, &gpu, &error));
    assert_in_range(planned_bytes(&plan), 99 * GIB, 100 * GIB);
}

static void test_a_card_with_its_own_memory_ignores_the_hosts(void **state) {
    assert_int_equal(gpu_free_bytes(4 * GIB, false, fake_meminfo(*state, FULL_OF_FILES)), 4 * GIB);
}

static void test_unified_memory_that_programs_hold_is_not_free(void **state) {
    const char *root = fake_meminfo(*state, "MemTotal: 125829120 kB\nMemAvailable: 12582912 kB\n");
    Gpu gpu = {.name = "GB10",
               .total_bytes = 120 * GIB,
               .free_bytes = gpu_free_bytes(13 * GIB, true, root),
               .unified_memory = true};
    Plan plan = flash_plan(0.92);
    Error error;
    assert_false(gpu_size_cache(&plan, 1, &gpu, &error));
    assert_non_null(strstr(error.message, "only 10.0 GiB of the GB10's 120.0 GiB are free"));
}

static void test_without_a_reading_the_driver_is_believed(void **state) {
    const Scratch *scratch = *state;
    assert_int_equal(gpu_free_bytes(50 * GIB, true, scratch->folder), 50 * GIB);
    assert_int_equal(gpu_free_bytes(50 * GIB, true, fake_meminfo(scratch, "MemFree: 1 kB\n")), 50 * GIB);
}

static void test_the_cache_gets_what_scratch_leaves(void **state) {
    (void)state;
    Gpu gpu = H100;
    Error error;
    for (int percent = 40; percent <= 100; percent++)
        for (size_t scratch = 0; scratch < 12 * GIB; scratch += GIB + 12345) {
            Plan plan = flash_plan(percent / 100.0);
            plan.scratch_bytes = scratch;
            size_t allowed = MIN(80 * GIB * percent / 100, gpu.free_bytes);
            assert_true(gpu_size_cache(&plan, 1, &gpu, &error));
            assert_in_range(planned_bytes(&plan), allowed - GIB / 2, allowed - GIB / 8);
        }
}

static void test_a_share_too_small_is_named(void **state) {
    (void)state;
    Plan plan = flash_plan(0.25);
    Error error;
    assert_false(gpu_size_cache(&plan, 1, &H100, &error));
    assert_non_null(strstr(error.message, "only 20.0 GiB"));
    assert_non_null(strstr(error.message, "may be used"));
}

static void test_a_given_size_overrides_the_share_but_must_fit(void **state) {
    (void)state;
    Gpu gpu = H100;
    Plan plan = flash_plan(0.25);
    Error error;
    plan.limits.cache_bytes = 1000 * plan.page_bytes + 1;
    assert_true(gpu_size_cache(&plan, 1, &gpu, &error));
    assert_int_equal(plan.page_count, 1000);

    plan.limits.cache_bytes = 60 * GIB;
    assert_false(gpu_size_cache(&plan, 1, &gpu, &error));
    assert_non_null(strstr(error.message, "the cache 60.0 GiB"));
    plan.limits.cache_bytes = plan.page_bytes - 1;
    assert_false(gpu_size_cache(&plan, 1, &gpu, &error));
    assert_non_null(strstr(error.message, "one page of the cache takes 3465216 bytes"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(test_unified_memory_counts_the_page_cache_as_free),
        SCRATCH_TEST(test_a_card_with_its_own_memory_ignores_the_hosts),
        SCRATCH_TEST(test_unified_memory_that_programs_hold_is_not_free),
        SCRATCH_TEST(test_without_a_reading_the_driver_is_believed),
        cmocka_unit_test(test_the_cache_gets_what_scratch_leaves),
        cmocka_unit_test(test_a_share_too_small_is_named),
        cmocka_unit_test(test_a_given_size_overrides_the_share_but_must_fit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
