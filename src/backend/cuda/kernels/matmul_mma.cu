/* The shapes that the mma.sync kernel is built in. */
#include "backend/cuda/kernels/matmul_mma.cuh"

template <typename S, typename F> static void offer(F f) {
    if constexpr (S::FITS) f(S(), Tiling{FAMILY_MMA, S::TOKENS, S::ROWS, S::COL_WARPS, 1});
}

template <CodeType CODE, typename F> static void each_shape(F f) {
    offer<MmaShape<CODE, 1, 2, 2, 4, 72>>(f);
    offer<MmaShape<CODE, 2, 1, 2, 4, 72>>(f);
    offer<MmaShape<CODE, 2, 2, 2, 4, 72>>(f);
    offer<MmaShape<CODE, 4, 2, 2, 4, 99>>(f);
    offer<MmaShape<CODE, 8, 1, 4, 2, 99>>(f);
    offer<MmaShape<CODE, 8, 2, 4, 2, 99>>(f);
    if constexpr (CODE == CODE_INT4) {
        offer<MmaShape<CODE, 2, 4, 2, 4, 99>>(f);
        offer<MmaShape<CODE, 4, 1, 2, 4, 99>>(f);
        offer<MmaShape<CODE, 4, 2, 4, 2, 99>>(f);
        offer<MmaShape<CODE, 4, 4, 4, 2, 99>>(f);
        offer<MmaShape<CODE, 8, 4, 4, 2, 99>>(f);
    }
}

int mma_tilings(CodeType code, Tiling *list, int count) {
    with_code(code,
              [&](auto c) { each_shape<c.VALUE>([&](auto, Tiling tiling) { list[count++] = tiling; }); });
    return count;
}

void launch_matmul_mma(const Gpu *gpu, const Matmul *p, Tiling wanted) {
    bool found = false;
    with_code(p->weights.code, [&](auto code) {
        each_shape<code.VALUE>([&](auto shape, Tiling tiling) {
            if (tiling.tokens != wanted.tokens || tiling.rows != wanted.rows) return;
            launch_mma<decltype(shape)>(gpu, p, wanted.splits);
            found = true;
        });
    });
    CHECK(found);
}
