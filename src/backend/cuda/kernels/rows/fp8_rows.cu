#include "backend/cuda/kernels/rows/fp8_rows.cuh"

static_assert(1024 * ROUND_THREAD_COLS >= FP8_INPUT_MAX_COLS);

/* A thread holds runs of 16 columns, as two vectors of 8. */
template <bool BY_WARP> static __global__ void __launch_bounds__(1024) round_rows(const RoundRows p) {
    constexpr int RUNS = ROUND_THREAD_COLS / 16;
    pdl_launch_and_wait();
    int threads = BY_WARP ? 32 : blockDim.x; /* of a row */
    int own = BY_WARP ? threadIdx.x % 32 : threadIdx.x;
    size_t index = BY_WARP ? (blockIdx.x * blockDim.x + threadIdx.x) / 32 : blockIdx.x;
    const Bf16 *from = p.x + index * p.stride;
    uint8_t *row = p.out + index * fp8_row_bytes(p.cols);

    /* Load, and find the largest magnitude. Without their signs, BF16 values order as integers do. */
    uint32_t pairs[RUNS][2][4];
    uint32_t peaks = 0;
#pragma unroll
    for (int i = 0; i < 2 * RUNS; i++) {
        int col = (own + i / 2 * threads) * 16 + i % 2 * 8;
        uint4 vector = col < p.cols ? *(const uint4 *)(from + col) : uint4{};
        memcpy(pairs[i / 2][i % 2], &vector, sizeof vector);
    }
#pragma unroll
    for (int i = 0; i < 8 * RUNS; i++) peaks = __vmaxu2(peaks, pairs[i / 8][i / 4 % 2][i % 4] & 0x7FFF7FFF);
    float peak = fmaxf(low_half(peaks), high_half(peaks));
    peak = BY_WARP ? warp_reduce(peak, Max()) : block_reduce(peak, Max(), 0.0F);
    float factor = choose_fp8_scale(row, p.cols, peak, own == 0);

    /* Round, interleave and store. */
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
        int col = (own + i * threads) * 16;
        if (col >= fp8_scale_at(p.cols)) break;
        auto word = [&](int j) {
            uint32_t first = pairs[i][0][j];
            uint32_t last = pairs[i][1][j];
            return to_fp8x4({low_half(first), low_half(last), high_half(first), high_half(last)}, factor);
        };
        *(uint4 *)(row + col) = {word(0), word(1), word(2), word(3)};
    }
}

void launch_round_rows(const Launch *launch, const RoundRows *p) {
    if (p->cols <= WARP_THREADS * (int)ROUND_THREAD_COLS)
        launch_kernel<round_rows<true>>(launch, *p);
    else
        launch_kernel<round_rows<false>>(launch, *p);
}
