#include "backend/cuda/kernels/matvec.cuh"

template <int RING_BYTES>
static __global__ __launch_bounds__(32 * MATVEC_WARPS, 3) void matvec(const Matmul p, const MatvecGrid grid) {
    if (blockIdx.x >= grid.blocks) return enter_kernel();
    multiply_block<RING_BYTES>(p, grid, blockIdx.x);
}

int matvec_tilings(Tiling *list, int count) {
    for (int rows = STRIP_ROWS; rows <= 8 * STRIP_ROWS; rows *= 2)
        for (int variant = 0; variant < 2; variant++)
            list[count++] = {FAMILY_MATVEC, MATVEC_TOKENS, rows, variant, 1};
    return count;
}

void launch_matvec(const Gpu *gpu, const Matmul *p, Tiling tiling) {
    MatvecGrid grid(gpu, p, tiling);
    auto kernel = tiling.variant ? matvec<MATVEC_DEEP_RING> : matvec<MATVEC_RING>;
    if (grid.blocks <= gpu->processors)
        launch_seated(gpu, kernel, grid.blocks, 32 * MATVEC_WARPS, grid.shared_bytes, *p, grid);
    else
        launch(gpu, kernel, grid.blocks, 32 * MATVEC_WARPS, grid.shared_bytes, *p, grid);
}

struct TwoProducts {
    Matmul products[2];
    MatvecGrid grids[2];
};

static __global__ __launch_bounds__(32 * MATVEC_WARPS,
                                    3) void matvec_pair(const __grid_constant__ TwoProducts p) {
    bool second = blockIdx.x >= p.grids[0].blocks;
    multiply_block<MATVEC_DEEP_RING>(p.products[second], p.grids[second],
                                     blockIdx.x - second * p.grids[0].blocks);
}

void launch_matvec_pair(const Gpu *gpu, const Matmul *first, const Matmul *second) {
    Tiling tiling = {FAMILY_MATVEC, MATVEC_TOKENS, STRIP_ROWS, 1, 1};
    TwoProducts p = {{*first, *second}, {{gpu, first, tiling}, {gpu, second, tiling}}};
    CHECK(p.grids[0].splits == 1 && p.grids[1].splits == 1);
    /* Three blocks on one processor would finish long after the rest. */
    int bytes = MAX(p.grids[0].shared_bytes, gpu->overlap ? gpu->seat_bytes : 0);
    launch(gpu, matvec_pair, p.grids[0].blocks + p.grids[1].blocks, 32 * MATVEC_WARPS, bytes, p);
}
