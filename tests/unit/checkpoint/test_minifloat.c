#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "checkpoint/minifloat.h"

static void fp8_rounds_to_the_nearest_and_ties_to_even(void **state) {
    (void)state;
    for (uint8_t code = 0; code < 0x7E; code++) {
        float own = fp8_to_float(code), middle = (own + fp8_to_float(code + 1)) / 2;
        assert_int_equal(fp8_from_float(own), code);
        assert_int_equal(fp8_from_float(-own), code | 0x80);
        assert_int_equal(fp8_from_float(nextafterf(middle, 0)), code);
        assert_int_equal(fp8_from_float(middle), code + code % 2);
        assert_int_equal(fp8_from_float(nextafterf(middle, INFINITY)), code + 1);
    }
}

static void fp8_stops_at_448(void **state) {
    (void)state;
    assert_true(fp8_to_float(fp8_from_float(465)) == 448);
    assert_true(fp8_to_float(fp8_from_float(-INFINITY)) == -448);
    assert_true(isnan(fp8_to_float(fp8_from_float(NAN))));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(fp8_rounds_to_the_nearest_and_ties_to_even),
                                       cmocka_unit_test(fp8_stops_at_448)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
