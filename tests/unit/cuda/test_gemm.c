/* Every GEMM kernel, on every format and on awkward shapes, against the exact weights. Needs a GPU. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

#include "backend/cuda/measure/gemm_case.h"
#include "backend/cuda/plan/tiling.h"
#include "backend/fp8_inputs.h"
#include "cuda/gpu.h"

static const MatrixFormat FORMATS[] = {
    {CODE_INT4, SCALE_BF16, 128, true}, {CODE_INT4, SCALE_F16, 32, false}, {CODE_INT4, SCALE_F32, 64, true},
    {CODE_INT4, SCALE_BF16, 0, false},  {CODE_INT4, SCALE_F16, 96, true},  {CODE_INT4, SCALE_F16, 256, true},
    {CODE_INT8, SCALE_F16, 128, false}, {CODE_INT8, SCALE_BF16, 32, true}, {CODE_INT8, SCALE_F32, 0, true},
    {CODE_FP8, SCALE_F32, 128, false},  {CODE_FP8, SCALE_BF16, 0, false},  {CODE_FP4, SCALE_BF16, 16, false},
    {CODE_BF16, SCALE_BF16, 0, false},  {CODE_F16, SCALE_BF16, 0, false},  {CODE_FP8, SCALE_BF16, 32, false},
};

static const struct {
    const char *name;
    GemmCaseShape shape;
} SHAPES[] = {
    {"smaller than a tile", {.n = 7, .k = 32, .max_m = 13}},
    {"no multiple of a tile", {.n = 333, .k = 2208, .max_m = 301}},
    {"more tiles than sms", {.n = 9000, .k = 512, .max_m = 530, .shuffled = true}},
    {"experts", {.n = 160, .k = 416, .max_m = 400, .experts = 7, .top_k = 3}},
    {"wide experts", {.n = 544, .k = 160, .max_m = 1100, .experts = 3, .top_k = 2}},
    /* Just long enough to go round every ring, and so small enough for racecheck. */
    {"short lap", {.n = 40, .k = 1312, .max_m = 11}},
    {"short lap of experts", {.n = 32, .k = 1312, .max_m = 11, .experts = 2, .top_k = 1}},
    {"long experts", {.n = 64, .k = 3200, .max_m = 30, .experts = 40, .top_k = 4}},
    {"many experts", {.n = 64, .k = 128, .max_m = 70, .experts = 170, .top_k = 8, .shuffled = true}},
    {"FP8 inputs, smaller than a tile", {.n = 7, .k = 32, .max_m = 13, .fp8_inputs = true}},
    {"FP8 inputs, split tiles", {.n = 333, .k = 8352, .max_m = 650, .fp8_inputs = true}},
    {"FP8 inputs, more tiles than sms",
     {.n = 9000, .k = 512, .max_m = 2100, .shuffled = true, .fp8_inputs = true}},
    {"FP8 inputs, experts",
     {.n = 160, .k = 2208, .max_m = 700, .experts = 7, .top_k = 3, .fp8_inputs = true}},
    {"FP8 inputs, shuffled experts",
     {.n = 544, .k = 160, .max_m = 1100, .experts = 3, .top_k = 2, .shuffled = true, .fp8_inputs = true}},
    {"FP8 inputs, whole strips", {.n = 208, .k = 256, .max_m = 900, .fp8_inputs = true}},
    {"short lap of FP8 inputs", {.n = 40, .k = 1312, .max_m = 11, .fp8_inputs = true}},
};

static int check(GemmCase *test, const GemmCaseShape *shape, int m, const Tiling *tiling) {
    double error = gemm_case_error(test, m, tiling);
    if (error < gemm_case_tolerance(shape)) return 0;
    Tiling used = tiling ? *tiling : (Tiling){0};
    print_error("code %d, group %d, m %d, n %d, k %d, %s %dx%d in %d splits: error %g\n", shape->format.code,
                shape->format.group, m, shape->n, shape->k, gemm_kernel_label(used.kernel), used.tokens,
                used.rows, used.splits, error);
    return 1;
}

static int check_tilings(CudaDevice *device, const GemmCaseShape *shape) {
    Error error;
    GemmCase *test = gemm_case_open(device, shape, &error);
    if (!test) fail_msg("%s", error.message);
    Tiling tilings[MAX_TILINGS];
    int count = list_tilings(&device->gpu, shape->format.code, tilings), wrong = 0;
    for (int m = shape->max_m; m > 0; m = m > 11 ? 11 : m - 10) {
        wrong += check(test, shape, m, NULL);
        for (int i = 0; i < 2 * count; i++) {
            tilings[i / 2].splits = i % 2 ? 3 : 1;
            wrong += check(test, shape, m, &tilings[i / 2]);
        }
    }
    static const int FEW[] = {2, 3, 4, 7, 29}; /* where the planner has special ways */
    for (size_t i = 0; i < COUNT_OF(FEW) && FEW[i] < shape->max_m; i++)
        wrong += check(test, shape, FEW[i], NULL);
    gemm_case_close(test);
    return wrong;
}

static bool suits_fp8_inputs(const GemmCaseShape *shape, int group) {
    return matrix_suits_fp8_inputs(&(Matrix){.cols = shape->k, .format = shape->format},
                                   (Fp8Scope){.codes = FP8_INPUT_CODES, .group = group});
}

/* There is one tile for each kind of GPU, so only the tokens vary. */
static int check_fp8_inputs(CudaDevice *device, const GemmCaseShape *shape) {
    if (!suits_fp8_inputs(shape, gpu_fp8_group(&device->gpu))) return 0;
    Error error;
    GemmCase *test = gemm_case_open(device, shape, &error);
    if (!test) fail_msg("%s", error.message);
    int wrong = 0;
    for (int share = 1; share <= 3; share++) {
        wrong += check(test, shape, shape->max_m / share, NULL);
        assert_string_equal(gemm_case_kernel(test), device->gpu.wgmma ? "wgmma8" : "mma8");
    }
    gemm_case_close(test);
    return wrong;
}

/* With less shared memory, the mma kernel's rings are shallow. */
static void check_case(void **state) {
    static const CudaOptions OPTIONS[] = {{.gpu.kernel = "auto"}, {.gpu.imitated_shared_bytes = 100 * 1024}};
    const GemmCaseShape *shape = *state;
    for (size_t i = 0; i < COUNT_OF(OPTIONS); i++) {
        CudaDevice device;
        Error error;
        assert_true(cuda_device_open(&device, &OPTIONS[i], &error));
        bool runs = !shape->fp8_inputs || device.gpu.fp8;
        int wrong = runs ? (shape->fp8_inputs ? check_fp8_inputs : check_tilings)(&device, shape) : 0;
        cuda_device_close(&device);
        if (!runs) skip();
        assert_int_equal(wrong, 0);
    }
}

/* An argument such as "experts, format *" picks cases, which helps under a slow sanitizer. */
int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    if (!find_gpu()) return status_without_gpu();
    struct CMUnitTest tests[COUNT_OF(SHAPES) * COUNT_OF(FORMATS)];
    GemmCaseShape shapes[COUNT_OF(tests)];
    char names[COUNT_OF(tests)][80];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        size_t shape = i / COUNT_OF(FORMATS), format = i % COUNT_OF(FORMATS);
        shapes[i] = SHAPES[shape].shape;
        shapes[i].format = FORMATS[format];
        if (shapes[i].fp8_inputs && !suits_fp8_inputs(&shapes[i], FP8_INPUT_LEAST_GROUP)) continue;
        snprintf(names[i], sizeof names[i], "%s, format %zu", SHAPES[shape].name, format);
        tests[count++] = (struct CMUnitTest){names[i], check_case, NULL, NULL, &shapes[i]};
    }
    return _cmocka_run_group_tests("tests", tests, count, NULL, NULL);
}
