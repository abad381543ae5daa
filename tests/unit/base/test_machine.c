#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>

#include "base/machine.h"
#include "support/temp_folder.h"

#include <cmocka.h>

/* A quota shows only where there are processors to take away. */
static int unlimited_processors(const char *root) {
    int count = machine_processors(root);
    if (count < 2) skip();
    return count;
}

static void the_affinity_mask_bounds_processors(void **state) {
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_int_equal(machine_processors(*state), CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int count = machine_processors(*state);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    assert_int_equal(count, 1);
}

static void a_quota_of_any_enclosing_group_counts(void **state) {
    int all = unlimited_processors(*state);
    write_text(*state, "proc/self/cgroup", "0::/pod/server\n");
    write_text(*state, "sys/fs/cgroup/pod/server/cpu.max", "max 100000\n");
    write_text(*state, "sys/fs/cgroup/other/cpu.max", "100000 100000\n");
    assert_int_equal(machine_processors(*state), all);
    write_text(*state, "sys/fs/cgroup/pod/cpu.max", "190000 100000\n");
    assert_int_equal(machine_processors(*state), 1);
    write_text(*state, "sys/fs/cgroup/pod/cpu.max", "100000 50000\n");
    assert_int_equal(machine_processors(*state), 2);
    write_text(*state, "sys/fs/cgroup/pod/server/cpu.max", "10000 100000\n");
    assert_int_equal(machine_processors(*state), 1);
}

static void a_version_1_quota_counts(void **state) {
    int all = unlimited_processors(*state);
    write_text(*state, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_text(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(machine_processors(*state), all);
    write_text(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "150000\n");
    assert_int_equal(machine_processors(*state), 1);
}

static void the_tightest_memory_limit_counts(void **state) {
    write_text(*state, "proc/meminfo", "MemTotal:       9000 kB\nMemAvailable:   4000 kB\n");
    assert_int_equal(machine_free_bytes(*state), 4000 * 1024);
    write_text(*state, "sys/fs/cgroup/memory.max", "3000000\n");
    assert_int_equal(machine_free_bytes(*state), 3000000);
    write_text(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "2000000\n");
    assert_int_equal(machine_free_bytes(*state), 2000000);
}

static void what_a_group_uses_beyond_cached_files_is_not_free(void **state) {
    write_text(*state, "proc/meminfo", "MemAvailable:   4000 kB\n");
    write_text(*state, "proc/self/cgroup", "0::/pod/server\n");
    write_text(*state, "sys/fs/cgroup/pod/server/memory.max", "3000000\n");
    write_text(*state, "sys/fs/cgroup/pod/server/memory.stat", "anon_thp 7\nanon 500000\nfile 2000000\n");
    assert_int_equal(machine_free_bytes(*state), 2500000);
    write_text(*state, "sys/fs/cgroup/pod/memory.max", "3500000\n");
    write_text(*state, "sys/fs/cgroup/pod/memory.stat", "anon 1500000\n");
    assert_int_equal(machine_free_bytes(*state), 2000000);
    write_text(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "2000000\n");
    write_text(*state, "sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 2000001\n");
    assert_int_equal(machine_free_bytes(*state), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(the_affinity_mask_bounds_processors),
        FOLDER_TEST(a_quota_of_any_enclosing_group_counts),
        FOLDER_TEST(a_version_1_quota_counts),
        FOLDER_TEST(the_tightest_memory_limit_counts),
        FOLDER_TEST(what_a_group_uses_beyond_cached_files_is_not_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
