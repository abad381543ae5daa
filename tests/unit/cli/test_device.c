/* Finding a GPU, in folders that stand for a machine's /dev and /sys. */
#include "base/root.h"
#include "cli/runtime/device.h"

static int set_up(void **state) { return make_root(state) || unsetenv("CUDA_VISIBLE_DEVICES"); }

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
        cmocka_unit_test_setup_teardown(test_a_card_without_a_driver_is_found_on_the_bus, set_up,
                                        remove_root),
        cmocka_unit_test_setup_teardown(test_a_node_counts_unless_the_user_hides_it, set_up, remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
