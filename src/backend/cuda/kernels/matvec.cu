#include "backend/cuda/kernels/matvec.cuh"

template <int RING_BYTES>
static __global__ __launch_bounds__(32 * MATVEC_WARPS, 3) void matvec(const Matmul p, const MatvecGrid grid) {
    if (blockIdx.x >= grid.blocks) return enter_kernel();
    multiply_block<RING_BYTES>(p, grid);
}

int matvec_tilings(Tiling *list, int count) {
    for (int rows = STRIP_ROWS; rows <= 8 * STRIP_ROWS; rows *= 2)
        for (int variant = 0; variant < 2; variant++)
            list[count++] = {FAMILY_MATVEC, MATVEC_TOKENS, rows, variant, 1};
    return count;
}

void launch_matvec(const Gpu *gpu, const Matmul *p, Tiling tiling) {
    MatvecGrid grid(p, tiling);
    auto kernel = tiling.variant ? matvec<MATVEC_DEEP_RING> : matvec<MATVEC_RING>;
    if (grid.blocks <= gpu->processors)
        launch_seated(gpu, kernel, grid.blocks, 32 * MATVEC_WARPS, grid.shared_bytes, *p, grid);
    else
        launch(gpu, kernel, grid.blocks, 32 * MATVEC_WARPS, grid.shared_bytes, *p, grid);
}
