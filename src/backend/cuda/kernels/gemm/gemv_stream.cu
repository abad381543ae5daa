#include "backend/cuda/kernels/gemm/gemv_stream.cuh"

template <int RING_BYTES, bool MANY = false>
static __global__ void __launch_bounds__(32 * STREAM_GEMV_WARPS, STREAM_BLOCKS_PER_SM)
    stream_gemv(const Gemm p, const StreamGemvGrid grid) {
    if (blockIdx.x >= grid.blocks) return pdl_launch_and_wait();
    stream_gemv_block<RING_BYTES, MANY>(p, grid, blockIdx.x);
}

void launch_stream_gemv(const Launch *launch, const StreamGemv *p) {
    if (p->grid.rows > STREAM_GEMV_ROWS)
        launch_kernel<stream_gemv<STRIP_RING_BYTES, true>>(launch, p->gemm, p->grid);
    else if (p->grid.ring_bytes == DEEP_STRIP_RING_BYTES)
        launch_kernel<stream_gemv<DEEP_STRIP_RING_BYTES>>(launch, p->gemm, p->grid);
    else
        launch_kernel<stream_gemv<STRIP_RING_BYTES>>(launch, p->gemm, p->grid);
}

template <int RING_BYTES>
static __global__ void __launch_bounds__(32 * STREAM_GEMV_WARPS, STREAM_BLOCKS_PER_SM)
    stream_gemv_pair(const __grid_constant__ StreamGemvPair p) {
    int first_blocks = p.parts[0].grid.blocks;
    bool second = blockIdx.x >= first_blocks;
    stream_gemv_block<RING_BYTES>(p.parts[second].gemm, p.parts[second].grid,
                                  blockIdx.x - second * first_blocks);
}

void launch_stream_gemv_pair(const Launch *launch, const StreamGemvPair *p) {
    if (p->parts[0].grid.ring_bytes == DEEP_STRIP_RING_BYTES)
        launch_kernel<stream_gemv_pair<DEEP_STRIP_RING_BYTES>>(launch, *p);
    else
        launch_kernel<stream_gemv_pair<STRIP_RING_BYTES>>(launch, *p);
}
