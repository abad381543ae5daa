#include "backend/cuda/kernels/held.cuh"

template <int TOKENS, bool NORM>
static __global__ __launch_bounds__(32 * HELD_TEAM, 2) void held(const Matmul p, const HeldGrid grid) {
    multiply_held<TOKENS, NORM>(p, grid, blockIdx.x);
}

void launch_held(const Gpu *gpu, const Matmul *p) {
    CHECK(!p->norm.weight || p->m <= HELD_NORMED_TOKENS);
    with_held_tokens(p->m, [&](auto tokens) {
        constexpr int TOKENS = tokens.value;
        HeldGrid grid(p, TOKENS);
        launch(gpu, p->norm.weight ? held<TOKENS, TOKENS <= HELD_NORMED_TOKENS> : held<TOKENS, false>,
               grid.blocks, 32 * grid.warps, grid.warps * sizeof(HeldSpace<TOKENS>), *p, grid);
    });
}
