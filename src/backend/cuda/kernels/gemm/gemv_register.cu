#include "backend/cuda/kernels/gemm/gemv_register.cuh"

template <int TOKENS, bool NORM, bool SPLIT_K = false>
static __global__ void __launch_bounds__(32 * REGISTER_GEMV_WARPS, 2)
    register_gemv(const Gemm p, const RegisterGemvGrid grid) {
    register_gemv_block<TOKENS, NORM, SPLIT_K>(p, grid, blockIdx.x);
}

void launch_register_gemv(const Launch *launch, const RegisterGemv *p) {
    CHECK(!p->gemm.norm.weight || p->gemm.m <= REGISTER_GEMV_NORM_TOKENS);
    if (p->grid.splits > 1)
        return launch_kernel<register_gemv<GEMV_TOKENS, false, true>>(launch, p->gemm, p->grid);
    with_gemv_tokens(p->gemm.m, [&](auto tokens) {
        constexpr int TOKENS = tokens.value;
        if (p->gemm.norm.weight)
            launch_kernel<register_gemv<TOKENS, TOKENS <= REGISTER_GEMV_NORM_TOKENS>>(launch, p->gemm,
                                                                                      p->grid);
        else
            launch_kernel<register_gemv<TOKENS, false>>(launch, p->gemm, p->grid);
    });
}
