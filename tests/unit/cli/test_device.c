/* Finding a GPU, in folders that stand for a machine's /dev and /sys. */
#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

#include "base/memory.h"
#include "cli/device.h"

static int make_root(void **state) {
    *state = xstrdup(P_tmpdir "/nibble-device-XXXXXX");
    return !mkdtemp(*state) || unsetenv("CUDA_VISIBLE_DEVICES");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int remove_root(void **state) {
    int failed = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return failed;
}

static void put(const char *root, const char *name, const char *text) {
    char *path = xasprintf("%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
    free(path);
}

static void test_a_card_without_a_driver_is_found_on_the_bus(void **state) {
    put(*state, "sys/bus/pci/devices/bridge/vendor", "0x10de\n");
    put(*state, "sys/bus/pci/devices/bridge/class", "0x060400\n");
    put(*state, "sys/bus/pci/devices/intel/vendor", "0x8086\n");
    put(*state, "sys/bus/pci/devices/intel/class", "0x030000\n");
    assert_false(device_gpu_present(*state));
    put(*state, "sys/bus/pci/devices/h100/vendor", "0x10de\n");
    put(*state, "sys/bus/pci/devices/h100/class", "0x030200\n");
    assert_true(device_gpu_present(*state));
}

static void test_a_node_counts_unless_the_user_hides_it(void **state) {
    put(*state, "dev/nvidiactl", "");
    assert_false(device_gpu_present(*state));
    put(*state, "dev/nvidia3", "");
    assert_true(device_gpu_present(*state));
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    assert_false(device_gpu_present(*state));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_a_card_without_a_driver_is_found_on_the_bus, make_root,
                                        remove_root),
        cmocka_unit_test_setup_teardown(test_a_node_counts_unless_the_user_hides_it, make_root, remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
