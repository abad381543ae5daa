/* The shapes that the wgmma kernel is built in. */
#include "backend/cuda/kernels/matmul_wgmma.cuh"

template <typename S, typename F> static void offer(F f) {
    f(S(), Tiling{FAMILY_WGMMA, S::TOKENS, S::ROWS, 0, 1});
}

/* Where half the shared memory is enough, the next kernel can start loading into the other half. */
template <CodeType CODE, typename F> static void each_shape(F f) {
    constexpr int LONG_BATCH = CODE == CODE_INT4 ? 4 : 2;
    offer<WgmmaShape<CODE, 2, 1, 2, 112, 2, LONG_BATCH>>(f);
    offer<WgmmaShape<CODE, 4, 1, 1, 112, 2, LONG_BATCH>>(f);
    offer<WgmmaShape<CODE, 8, 1, 1, 112, 2>>(f);
    offer<WgmmaShape<CODE, 8, 1, 2, 224, 1, LONG_BATCH>>(f);
    offer<WgmmaShape<CODE, 16, 1, 1, 224, 1>>(f);
    offer<WgmmaShape<CODE, 16, 1, 2, 224, 1>>(f);
    if constexpr (CODE == CODE_BF16) {
        offer<WgmmaShape<CODE, 24, 1, 2, 224, 1>>(f);
        offer<WgmmaShape<CODE, 32, 1, 2, 224, 1>>(f);
    }
    if constexpr (CODE != CODE_BF16) offer<WgmmaShape<CODE, 4, 1, 2, 112, 2>>(f);
    if constexpr (CODE == CODE_INT4 || CODE == CODE_INT8) {
        offer<WgmmaShape<CODE, 8, 1, 3, 224, 1>>(f);
        offer<WgmmaShape<CODE, 16, 1, 3, 224, 1>>(f);
    }
    if constexpr (CODE == CODE_INT4) {
        offer<WgmmaShape<CODE, 2, 1, 1, 72, 3>>(f);
        offer<WgmmaShape<CODE, 4, 1, 3, 224, 1, 4>>(f);
        offer<WgmmaShape<CODE, 6, 1, 3, 224, 1>>(f);
        offer<WgmmaShape<CODE, 32, 1, 2, 224, 1>>(f);
    }
}

int wgmma_tilings(CodeType code, Tiling *list, int count) {
    with_code(code,
              [&](auto c) { each_shape<c.VALUE>([&](auto, Tiling tiling) { list[count++] = tiling; }); });
    return count;
}

void launch_matmul_wgmma(const Gpu *gpu, const Matmul *p, Tiling wanted) {
    bool found = false;
    with_code(p->weights.code, [&](auto code) {
        each_shape<code.VALUE>([&](auto shape, Tiling tiling) {
            if (tiling.tokens != wanted.tokens || tiling.rows != wanted.rows) return;
            launch_wgmma<decltype(shape)>(gpu, p, wanted.splits);
            found = true;
        });
    });
    CHECK(found);
}
