/* The matrices that are computed as they are read: dummy ones and rounded ones. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "base/memory.h"
#include "checkpoint/dummy.h"
#include "checkpoint/rounding.h"
#include "checkpoint/scale.h"

#include <cmocka.h>

enum { ROWS = 128, COLS = 328, COUNT = ROWS * COLS };

static float *weights_of(const Matrix *matrix) {
    float *weights = xcalloc(COUNT, sizeof *weights);
    matrix_dequantize(matrix, 0, ROWS, weights);
    return weights;
}

static float *dummy_weights(const char *name, MatrixFormat format, uint64_t seed) {
    Matrix *matrix = dummy_matrix(&(DummyOptions){name, ROWS, COLS, format, false, seed, 0.02F});
    float *weights = weights_of(matrix), part[3 * COLS];
    matrix_dequantize(matrix, 70, 3, part);
    assert_memory_equal(part, weights + 70 * COLS, sizeof part);
    free(matrix);
    return weights;
}

static double mean_product(const float *a, const float *b) {
    double sum = 0;
    for (int i = 0; i < COUNT; i++) sum += (double)a[i] * b[i];
    return sum / COUNT;
}

static void dummy_weights_have_their_deviation_and_are_independent(void **state) {
    (void)state;
    for (CodeType code = CODE_BF16; code <= CODE_FP4; code++) {
        for (int has_zeros = 0; has_zeros < 2; has_zeros++) {
            MatrixFormat format = {code, SCALE_F16, code == CODE_FP4 ? 16 : 32, has_zeros};
            float *a = dummy_weights("a", format, 1), *b = dummy_weights("b", format, 1);
            float *reseeded = dummy_weights("a", format, 2);
            double variance = mean_product(a, a);
            assert_true(fabs(sqrt(variance) / 0.02 - 1) < 0.1);
            assert_true(fabs(mean_product(a, b)) < 0.05 * variance);
            assert_true(fabs(mean_product(a, reseeded)) < 0.05 * variance);
            free(a), free(b), free(reseeded);
        }
    }
}

static void assert_within_half_a_step(const Matrix *source, int bits) {
    Matrix *rounded = rounded_matrix(source, bits);
    float *before = weights_of(source), *after = weights_of(rounded);
    int group = rounded->format.group;
    for (int i = 0; i < COUNT; i++) {
        int first = i % COLS / group * group;
        float least = 0, most = 0;
        for (int k = first; k < MIN(first + group, COLS); k++) {
            least = fminf(least, before[i / COLS * COLS + k]);
            most = fmaxf(most, before[i / COLS * COLS + k]);
        }
        float step = bits == 4 ? (most - least) / 15 : fmaxf(most, -least) / 127;
        assert_true(fabsf(after[i] - before[i]) <= 0.505F * step); /* a BF16 scale is up to 1/128 wider */
    }
    free(before), free(after), free(rounded);
}

/* Rows of zeros, of one sign and of one value. */
static void read_edge_rows(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    for (int i = 0; i < rows * matrix->cols; i++) {
        int row = first_row + i / COLS, k = i % COLS;
        float values[] = {0, (float)(k + row), -1e-20F * (float)k, (float)row, -3e30F};
        memcpy(out.codes + 2 * i, &(uint16_t){bf16_from_float(values[row % 5])}, 2);
    }
}

static void rounding_moves_no_weight_by_more_than_half_a_step(void **state) {
    (void)state;
    Matrix edges = {"edges", ROWS, COLS, {.code = CODE_BF16, .group = COLS}, 1, NULL, read_edge_rows, NULL};
    for (int bits = 4; bits <= 8; bits += 4) {
        assert_within_half_a_step(&edges, bits);
        for (CodeType code = CODE_BF16; code <= CODE_F16; code++) {
            Matrix *source = dummy_matrix(&(DummyOptions){"a", ROWS, COLS, .format = {.code = code}});
            assert_within_half_a_step(source, bits);
            free(source);
        }
    }
}

static void assert_scales_fit_their_type(Matrix *matrix) {
    static uint8_t codes[COUNT], zeros[COUNT];
    static float scales[COUNT];
    matrix->read(matrix, 0, ROWS, (MatrixRows){codes, scales, zeros});
    for (int i = 0; i < ROWS * matrix_groups(matrix); i++)
        assert_true(scales[i] != 0 && scale_round(matrix->format.scale, scales[i]) == scales[i]);
    free(matrix);
}

static void scales_fit_the_type_that_the_format_names(void **state) {
    (void)state;
    Matrix *source = dummy_matrix(&(DummyOptions){"a", ROWS, COLS, .format = {.code = CODE_F16}});
    assert_scales_fit_their_type(rounded_matrix(source, 4));
    assert_scales_fit_their_type(rounded_matrix(source, 8));
    free(source);
    for (ScaleType type = SCALE_BF16; type <= SCALE_F16; type++)
        assert_scales_fit_their_type(
            dummy_matrix(&(DummyOptions){"a", ROWS, COLS, .format = {CODE_INT8, type, 64, true}}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dummy_weights_have_their_deviation_and_are_independent),
        cmocka_unit_test(rounding_moves_no_weight_by_more_than_half_a_step),
        cmocka_unit_test(scales_fit_the_type_that_the_format_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
