#include "backend/cuda/kernels/gemm/wgmma.cuh"

template <CodeType CODE, int TILE> static void launch_tile(const Launch *launch, const WgmmaGemm *p) {
    if constexpr (wgmma_is_built(WGMMA_TILES[TILE], CODE)) {
        using S = WgmmaShape<CODE, TILE>;
        const Gemm &gemm = p->gemm;
        int cols = gemm.k + MAX(gemm.heads - 1, 0) * gemm.x_head_step;
        CUtensorMap x = gemm.x_rows
                            ? CUtensorMap{}
                            : make_tensor_map(gemm.x, gemm.m, cols, gemm.x_stride, S::TOKENS / S::CLUSTER);
        launch_kernel<wgmma_gemm<S>>(launch, gemm, x, gemm_token_tiles(&gemm, S::TOKENS), p->splits);
    }
}

void launch_wgmma_gemm(const Launch *launch, const WgmmaGemm *p) {
    CHECK(wgmma_is_built(WGMMA_TILES[p->tile], (CodeType)p->gemm.weights.code));
    with_code(p->gemm.weights.code, [&](auto code) {
        constexpr CodeType CODE = code.VALUE;
        with_index<COUNT_OF(WGMMA_TILES)>(p->tile,
                                          [&](auto tile) { launch_tile<CODE, tile.value>(launch, p); });
    });
}
