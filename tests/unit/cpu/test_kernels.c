#include "base/mix.h"
#include "checkpoint/dummy.h"
#include "cpu/fixtures.h"

enum { FIRST_ROW = 3, MATRIX_ROWS = 37, MOST_INPUTS = 13, MOST_COLS = 328 };

/* The sets of kernels_at, after one that every x86-64 processor can run. */
static const Kernels *tested_at(int index) {
#if defined(__x86_64__)
    extern const Kernels EMULATED_AVX512_KERNELS;
    if (index-- == 0) return &EMULATED_AVX512_KERNELS;
#endif
    return kernels_at(index);
}

static Packed pack(const Matrix *matrix, int first_row) {
    Packed packed = packed_describe(matrix, first_row, matrix->rows - first_row);
    size_t bytes = packed_bytes(&packed);
    packed_place(&packed, memset(xaligned(bytes), 0, bytes));
    for (int panel = 0; panel < packed.panels; panel += 2) packed_fill(&packed, panel, 2);
    return packed;
}

/* Whole numbers with 127 in every block pass through 8 bits unchanged, so every path must be nearly exact.
 * A different power of two for each block shows whether its scale is used. */
static void exact_inputs(uint64_t seed, int cols, float *x) {
    for (int k = 0; k < cols; k++) {
        int value = k % BLOCK_COLS == 5 ? 127 : (int)(mix64(seed + k) % 255) - 127;
        x[k] = ldexpf((float)value, (int)(mix64(~seed + k / BLOCK_COLS) % 4) - 9);
    }
}

/* Each input alone against all at once. */
static void check_same_bits(const Kernels *kernels, const Packed *packed, const uint8_t *inputs, int rows) {
    float alone[1][PANEL_ROWS], together[MOST_INPUTS][PANEL_ROWS];
    for (int panel = 0; panel < packed->panels; panel++) {
        kernels->multiply(packed, panel, inputs, rows, together);
        for (int r = 0; r < rows; r++) {
            kernels->multiply(packed, panel, inputs + r * input_bytes(packed->matrix->cols), 1, alone);
            assert_memory_equal(alone, together[r], sizeof alone);
        }
    }
}

static void check_products(const Kernels *kernels, const Packed *packed, float x[][MOST_COLS], int rows) {
    const Matrix *matrix = packed->matrix;
    uint8_t *inputs = xaligned(rows * input_bytes(matrix->cols));
    float out[MOST_INPUTS][PANEL_ROWS], weights[MOST_COLS];
    for (int r = 0; r < rows; r++) kernels->prepare(matrix, x[r], inputs + r * input_bytes(matrix->cols));
    for (int n = 0; n < packed->rows; n++) {
        if (n % PANEL_ROWS == 0) kernels->multiply(packed, n / PANEL_ROWS, inputs, rows, out);
        matrix_dequantize(matrix, packed->first_row + n, 1, weights);
        for (int r = 0; r < rows; r++) {
            double sum = 0, size = 0;
            for (int k = 0; k < matrix->cols; k++) {
                sum += (double)weights[k] * x[r][k];
                size += fabsf(weights[k] * x[r][k]);
            }
            assert_near(out[r][n % PANEL_ROWS], sum, 2e-6 * size);
        }
    }
    check_same_bits(kernels, packed, inputs, rows);
    free(inputs);
}

static void check_format(MatrixFormat format, int cols, uint64_t seed) {
    Matrix *matrix =
        dummy_matrix(&(DummyOptions){.rows = MATRIX_ROWS, .cols = cols, .format = format, .seed = seed});
    Packed packed = pack(matrix, FIRST_ROW);
    float x[MOST_INPUTS][MOST_COLS], found[MOST_COLS], expected[MOST_COLS];
    for (int n = 0; n < packed.rows; n++) {
        packed_row(&packed, n, found);
        matrix_dequantize(matrix, FIRST_ROW + n, 1, expected);
        assert_memory_equal(found, expected, cols * sizeof(float));
    }
    for (int r = 0; r < MOST_INPUTS; r++) exact_inputs(mix64(seed) + r * MOST_COLS, cols, x[r]);
    for (int i = 0; tested_at(i); i++) {
        check_products(tested_at(i), &packed, x, 1);
        check_products(tested_at(i), &packed, x, 2 + (int)(mix64(seed) % (MOST_INPUTS - 1)));
    }
    free(packed.codes);
    free(matrix);
}

static void every_format_multiplies_exactly(void **state) {
    (void)state;
    static const int COLS[] = {8, 48, 128, MOST_COLS}, GROUPS[] = {0, 32, 128};
    uint64_t seed = 0;
    for (CodeType code = CODE_BF16; code <= CODE_FP4; code++)
        for (ScaleType scale = SCALE_BF16; scale <= SCALE_F32; scale++)
            for (size_t g = 0; g < COUNT_OF(GROUPS); g++)
                for (size_t c = 0; c < 2 * COUNT_OF(COLS); c++)
                    check_format(
                        (MatrixFormat){code, scale, code == CODE_FP4 && g == 0 ? 16 : GROUPS[g], c % 2},
                        COLS[c / 2], seed++);
}

static void read_largest_codes(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    (void)first_row;
    memset(out.codes, matrix->format.code == CODE_FP4 ? 0x77 : 0xFF, rows * matrix_row_bytes(matrix));
    for (int r = 0; r < rows; r++) out.scales[r] = 1;
}

static void extreme_integers_do_not_saturate(void **state) {
    (void)state;
    float x[3][MOST_COLS];
    for (int k = 0; k < MOST_COLS; k++) x[0][k] = 127, x[1][k] = -127, x[2][k] = 0;
    for (CodeType code = CODE_BF16; code <= CODE_FP4; code++) {
        if (!takes_8_bit_inputs(code)) continue;
        Matrix matrix = {.rows = 16,
                         .cols = 64,
                         .format = {code, SCALE_F32, 64, false},
                         .tensor_scale = 1,
                         .read = read_largest_codes};
        Packed packed = pack(&matrix, 0);
        for (int i = 0; tested_at(i); i++) check_products(tested_at(i), &packed, x, 3);
        free(packed.codes);
    }
}

static void remainders_are_what_rounding_loses(void **state) {
    (void)state;
    float whole[MOST_COLS], x[MOST_COLS], found[MOST_COLS + 1] = {[MOST_COLS] = 7};
    exact_inputs(1, MOST_COLS, whole);
    /* Less than half of the finest step, and the peaks stay. */
    for (int k = 0; k < MOST_COLS; k++)
        x[k] = whole[k] - (k % BLOCK_COLS == 5 ? 0 : copysignf(ldexpf((float)(k % 8), -13), whole[k]));
    for (int i = 0; tested_at(i); i++) {
        if (tested_at(i) == &PLAIN_KERNELS) continue;
        tested_at(i)->remainder(x, MOST_COLS, found);
        for (int k = 0; k < MOST_COLS; k++) assert_near(found[k], x[k] - whole[k], 1e-6);
        assert_true(found[MOST_COLS] == 7);
    }
}

enum { PAGES = 5, VECTORS = PAGES * PAGE_TOKENS, WIDEST = 91, ROWS = 11 };

/* Vectors that F16 holds exactly, stored both ways. Each page has room for FP32. */
typedef struct {
    float vectors[VECTORS][WIDEST], x[ROWS][WIDEST];
    float pages[PAGES][PAGE_TOKENS * WIDEST], transposed[PAGES][WIDEST * PAGE_TOKENS];
} Cache;

static void fill_cache(const Kernels *kernels, Cache *cache) {
    dummy_vector("vectors", 0, 0, 1, VECTORS * WIDEST, (float *)cache->vectors);
    dummy_vector("x", 0, 0, 1, ROWS * WIDEST, (float *)cache->x);
    for (int page = 0; page < PAGES; page++) {
        float across[WIDEST][PAGE_TOKENS], (*vectors)[WIDEST] = cache->vectors + page * PAGE_TOKENS;
        for (int i = 0; i < PAGE_TOKENS; i++)
            for (int d = 0; d < WIDEST; d++)
                across[d][i] = vectors[i][d] = f16_to_float(f16_from_float(vectors[i][d]));
        kernels->store((float *)vectors, PAGE_TOKENS * WIDEST, cache->pages[page]);
        kernels->store((float *)across, PAGE_TOKENS * WIDEST, cache->transposed[page]);
    }
}

static void check_stored(const Kernels *kernels, Cache *cache, int rows, int count, int width) {
    float dots[ROWS][WIDEST], across[ROWS][WIDEST], mixed[ROWS][WIDEST], (*x)[WIDEST] = cache->x;
    const void *pages[PAGES], *transposed[PAGES];
    for (int page = 0; page < PAGES; page++) {
        pages[page] = cache->pages[page];
        transposed[page] = cache->transposed[page];
    }
    Floats inputs = {(float *)x, WIDEST, rows};
    Stored stored = {pages, pages, count, width, WIDEST};
    kernels->dots(inputs, stored, (Floats){memcpy(dots, x, sizeof dots), WIDEST, rows});
    kernels->mix(inputs, stored, (Floats){memcpy(mixed, x, sizeof mixed), WIDEST, rows});
    stored.pages = transposed;
    kernels->dots_across(inputs, stored, (Floats){memcpy(across, x, sizeof across), WIDEST, rows});
    /* What lies outside the results must still be x. */
    for (int r = 0; r < ROWS; r++)
        for (int j = 0; j < WIDEST; j++) {
            double dot = r < rows && j < count ? 0 : x[r][j], mix = x[r][j];
            for (int d = 0; r < rows && j < count && d < width; d++)
                dot += (double)x[r][d] * cache->vectors[j][d];
            for (int i = 0; r < rows && j < width && i < count; i++)
                mix += (double)x[r][i] * cache->vectors[i][j];
            assert_near(dots[r][j], dot, 2e-5);
            assert_near(mixed[r][j], mix, 2e-5);
            if (j < count || j >= ROUND_UP(count, PAGE_TOKENS)) assert_near(across[r][j], dot, 2e-5);
        }
}

static void stored_products_cover_every_tail(void **state) {
    (void)state;
    static const int WIDTHS[] = {2, 8, 46, 64, WIDEST}, COUNTS[] = {1, 6, 16, 35, 64, 79};
    Cache *cache = xmalloc(sizeof *cache);
    for (int i = 0; tested_at(i); i++) {
        fill_cache(tested_at(i), cache);
        for (int rows = 1; rows <= ROWS; rows++)
            for (size_t c = 0; c < COUNT_OF(COUNTS); c++)
                for (size_t w = 0; w < COUNT_OF(WIDTHS); w++)
                    check_stored(tested_at(i), cache, rows, COUNTS[c], WIDTHS[w]);
    }
    free(cache);
}

static void huge_values_are_stored_finite(void **state) {
    (void)state;
    enum { COUNT = 17 };
    float x[COUNT] = {1e9F, -1e9F, [COUNT - 1] = -1e9F}, stored[COUNT], weight = 1;
    const void *page = stored;
    for (int i = 0; tested_at(i); i++) {
        float out[COUNT] = {0};
        tested_at(i)->store(x, COUNT, stored);
        tested_at(i)->mix((Floats){&weight, 1, 1}, (Stored){&page, &page, 1, COUNT, COUNT},
                          (Floats){out, COUNT, 1});
        for (int d = 0; d < COUNT; d++) assert_true(isfinite(out[d]) && (x[d] == 0 || out[d] / x[d] > 6e-5));
    }
}

static void elementwise_kernels_match_libm(void **state) {
    (void)state;
    enum { COUNT = 1003 };
    float x[COUNT], up[COUNT], out[COUNT];
    dummy_vector("up", 0, 0, 1, COUNT, up);
    for (int k = 0; tested_at(k); k++) {
        const Kernels *kernels = tested_at(k);
        for (int i = 0; i < COUNT; i++) out[i] = x[i] = (float)(i - 500) / 4;
        kernels->swiglu(out, up, COUNT);
        for (int i = 0; i < COUNT; i++) {
            double expected = x[i] / (1 + exp(-(double)x[i])) * up[i];
            assert_near(out[i], expected, 1e-6 * fabs(expected) + 1e-20);
        }
        x[1] = -INFINITY;
        double sum = 0, peak = x[COUNT - 1];
        float found = kernels->exp_sum(x, COUNT, x[COUNT - 1], out);
        for (int i = 0; i < COUNT; i++) {
            sum += exp(x[i] - peak);
            assert_near(out[i], exp(x[i] - peak), 1e-6 * exp(x[i] - peak) + 1e-25);
        }
        assert_near(found, sum, 1e-5);
        x[0] = x[15] = x[16] = NAN;
        assert_true(kernels->largest(x, 17) == x[14] && kernels->largest(x, COUNT) == x[COUNT - 1]);
    }
}

/* The width takes both a block of registers and single ones, on every instruction set. */
static void the_delta_rule_matches_doubles(void **state) {
    (void)state;
    enum { KEYS = 7, VALUES = 80 };
    float before[KEYS][VALUES], after[KEYS][VALUES], q[KEYS], k[KEYS], v[VALUES], out[VALUES];
    const float decays[KEYS] = {0.75F, 1, 0, 0.5F, 0.9F, 0.1F, 0.3F};
    dummy_vector("state", 0, 0, 1, KEYS * VALUES, (float *)before);
    dummy_vector("q", 0, 0, 1, KEYS, q);
    dummy_vector("k", 0, 0, 1, KEYS, k);
    dummy_vector("v", 0, 0, 1, VALUES, v);
    for (int n = 0; tested_at(n); n++) {
        memcpy(after, before, sizeof after);
        tested_at(n)->delta_rule((Floats){(float *)after, VALUES, KEYS},
                                 &(DeltaToken){q, k, v, decays, 0.25F}, out);
        for (int j = 0; j < VALUES; j++) {
            double recalled = 0, sum = 0;
            for (int i = 0; i < KEYS; i++) recalled += (double)decays[i] * before[i][j] * k[i];
            for (int i = 0; i < KEYS; i++) {
                double expected = (double)decays[i] * before[i][j] + k[i] * 0.25 * (v[j] - recalled);
                assert_near(after[i][j], expected, 1e-5);
                sum += expected * q[i];
            }
            assert_near(out[j], sum, 1e-4);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_multiplies_exactly),
        cmocka_unit_test(extreme_integers_do_not_saturate),
        cmocka_unit_test(remainders_are_what_rounding_loses),
        cmocka_unit_test(stored_products_cover_every_tail),
        cmocka_unit_test(huge_values_are_stored_finite),
        cmocka_unit_test(elementwise_kernels_match_libm),
        cmocka_unit_test(the_delta_rule_matches_doubles),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
