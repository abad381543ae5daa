/* Whatever the GEMM and the GPU, the chosen kernel exists and can take it. Needs no GPU. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "backend/cuda/kernels/gemm/gemv.h"
#include "backend/cuda/plan/gemv_tiling.h"
#include "backend/cuda/plan/tiling.h"

static uint64_t key;

static int up_to(int most) { return 1 + (int)(mix64(key++) % most); }

/* As often below 10 as above 1,000. */
static int any_size(int bits) { return up_to(1 << up_to(bits)); }

static Gpu any_gpu(void) {
    static const char *const CARDS[] = {"H100", "H100", "A100", "RTX 4090", "GB10"};
    static const char *const KERNELS[] = {"auto", "mma", "wgmma"};
    Gpu gpu;
    Error error;
    assert_true(gpu_by_name(CARDS[up_to(COUNT_OF(CARDS)) - 1], &gpu, &error));
    gpu.sms = 20 + up_to(170);
    GpuOptions options = {.kernel = KERNELS[up_to(gpu.compute_capability == 90 ? 3 : 2) - 1],
                          .invariant = up_to(3) == 1};
    assert_true(gpu_configure(&gpu, &options, &error));
    return gpu;
}

static Gemm any_gemm(const Gpu *gpu) {
    static const CodeType CODES[] = {CODE_INT4, CODE_INT8, CODE_FP8, CODE_FP4, CODE_BF16};
    static const TiledMatrix experts;
    static const float norm;
    Gemm p = {
        .weights.code = CODES[up_to(5) - 1], .m = any_size(12), .n = any_size(17), .k = 8 * any_size(12)};
    int kind = up_to(3);
    if (kind == 1) {
        p.experts = &experts;
        p.run_count = any_size(8);
        p.run_rows = choose_run_rows(gpu, p.m, p.run_count, 1U << p.weights.code);
    } else if (kind == 2) {
        p.heads = up_to(32);
        p.n = any_size(9);
    } else if (can_fuse_norm(gpu, p.m, up_to(2) == 1 ? 0 : p.n + up_to(100), p.k)) {
        p.norm.weight = &norm;
    }
    if (!p.heads && up_to(2) == 1)
        p.epilogue = EPILOGUE_GLU;
    else if (!p.heads && !p.experts && !p.norm.weight && up_to(2) == 1)
        p.epilogue = EPILOGUE_ADD;
    return p;
}

static bool is_listed(const Gpu *gpu, CodeType code, Tiling tiling) {
    Tiling list[MAX_TILINGS];
    int count = list_tilings(gpu, code, list);
    for (int i = 0; i < count; i++)
        if (list[i].kernel == tiling.kernel && list[i].tokens == tiling.tokens && list[i].rows == tiling.rows)
            return true;
    return false;
}

static void every_choice_can_run(void **state) {
    (void)state;
    for (int i = 0; i < 20000; i++) {
        Gpu gpu = any_gpu();
        Gemm p = any_gemm(&gpu);
        Tiling tiling = choose_tiling(&gpu, &p, &(TilingCache){0});
        assert_true(is_listed(&gpu, p.weights.code, tiling));
        assert_true(tiling_can_take(tiling, p.k, p.experts));
        assert_true(tiling.splits >= 1 && tiling.tokens >= p.run_rows);
        if (p.norm.weight) {
            assert_true(tiling.kernel == GEMV_REGISTER ||
                        (tiling.kernel == GEMV_STREAM && tiling.splits == 1));
            assert_true(p.m <= (tiling.kernel == GEMV_REGISTER ? REGISTER_GEMV_NORM_TOKENS : 2));
        }
        if (!gpu.invariant) continue;
        p.m = 1;
        p.run_rows = MIN(p.run_rows, 8);
        Tiling alone = choose_tiling(&gpu, &p, &(TilingCache){0});
        assert_true(tiling.splits == 1 && tiling.kernel == alone.kernel);
        if (tiling.kernel == GEMM_MMA)
            assert_int_equal(MMA_TILES[tiling.tile].col_warps, MMA_TILES[alone.tile].col_warps);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_choice_can_run)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
