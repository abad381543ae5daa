#include "backend/cuda/kernels/gemm/mma.cuh"

template <CodeType CODE, int TILE> static void launch_tile(const Launch *launch, const MmaGemm *p) {
    if constexpr (CODE == CODE_INT4) {
        if (mma_has_one_group(&p->gemm))
            return launch_kernel<mma_gemm<MmaShape<CODE, TILE, true>>>(launch, p->gemm, p->grid);
    }
    if constexpr (mma_is_built(MMA_TILES[TILE], CODE))
        launch_kernel<mma_gemm<MmaShape<CODE, TILE, false>>>(launch, p->gemm, p->grid);
}

void launch_mma_gemm(const Launch *launch, const MmaGemm *p) {
    CHECK(mma_is_built(MMA_TILES[p->tile], (CodeType)p->gemm.weights.code));
    with_code(p->gemm.weights.code, [&](auto code) {
        constexpr CodeType CODE = code.VALUE;
        with_index<COUNT_OF(MMA_TILES)>(p->tile,
                                        [&](auto tile) { launch_tile<CODE, tile.value>(launch, p); });
    });
}
