/* Finding a GPU, in folders that stand for a machine's /dev and /sys. */
#include <setjmp.h>
#include <stdarg.h>

#include "cli/runtime/device.h"
#include "support/temp_folder.h"

#include <cmocka.h>

static int set_up(void **state) { return set_up_folder(state) || unsetenv("CUDA_VISIBLE_DEVICES"); }

static void a_card_without_a_driver_is_found_on_the_bus(void **state) {
    write_text(*state, "sys/bus/pci/devices/bridge/vendor", "0x10de\n");
    write_text(*state, "sys/bus/pci/devices/bridge/class", "0x060400\n");
    write_text(*state, "sys/bus/pci/devices/intel/vendor", "0x8086\n");
    write_text(*state, "sys/bus/pci/devices/intel/class", "0x030000\n");
    assert_false(device_gpu_present(*state));
    write_text(*state, "sys/bus/pci/devices/h100/vendor", "0x10de\n");
    write_text(*state, "sys/bus/pci/devices/h100/class", "0x030200\n");
    assert_true(device_gpu_present(*state));
}

static void a_node_counts_unless_the_user_hides_it(void **state) {
    write_text(*state, "dev/nvidiactl", "");
    assert_false(device_gpu_present(*state));
    write_text(*state, "dev/nvidia3", "");
    assert_true(device_gpu_present(*state));
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    assert_false(device_gpu_present(*state));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_card_without_a_driver_is_found_on_the_bus, set_up,
                                        tear_down_folder),
        cmocka_unit_test_setup_teardown(a_node_counts_unless_the_user_hides_it, set_up, tear_down_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
