/* Brings a few tokens' inputs into shared memory for StripStream, through an RMS norm if there is one.
 * A lone warp runs an instruction every few cycles, so each one after the PDL wait shows in a small kernel's
 * time. These functions therefore do the waiting themselves, once their first addresses are ready. */
#pragma once

#include "backend/cuda/kernels/gemm/gemv.h"
#include "backend/cuda/kernels/weights/dequantize.cuh"

/* Staged values are 2^STAGED_SHIFT too large, so that their products with raw codes do not underflow. */
constexpr int STAGED_SHIFT = 100;

DEVICE uint32_t prescale(uint32_t pair) {
    return as_bits(__hmul2(as_bf16x2(pair), as_bf16x2(pow2_bf16x2(STAGED_SHIFT, STAGED_SHIFT))));
}

/* One thread's share of a row: 8 values at every `step` from `col` to `end`; those from k on become zeros. It
 * uses no cp.async, since the weights' ring counts the groups of those. */
DEVICE void stage_values(Bf16 *to, const Bf16 *from, int col, int step, int end, int k) {
    constexpr int BATCH = 4;
#pragma unroll 1
    for (; col < end; col += BATCH * step) {
        uint4 v[BATCH];
#pragma unroll
        for (int i = 0, at = col; i < BATCH; i++, at += step)
            v[i] = at < min(k, end) ? __ldcg((const uint4 *)(from + at)) : uint4{};
#pragma unroll
        for (int i = 0, at = col; i < BATCH && at < end; i++, at += step)
            *(uint4 *)(to + at) = {prescale(v[i].x), prescale(v[i].y), prescale(v[i].z), prescale(v[i].w)};
    }
}

/* The block stages columns `begin` to `end` - 1 of `count` rows. row_of(i) is the first value of row i, and
 * wait() returns once they exist. */
template <typename RowOf, typename Wait>
DEVICE void stage_rows(Bf16 *to, int stride, int count, int begin, int end, int k, RowOf row_of, Wait wait) {
    /* 1 << row_shift threads share a row. */
    int row_shift = __clz(count - 1) - __clz(blockDim.x) - 1;
    int row = threadIdx.x >> row_shift;
    int col = row < count ? begin + 8 * (threadIdx.x & ((1 << row_shift) - 1)) : end;
    const Bf16 *from = row_of(min(row, count - 1));
    asm volatile("" : "+l"(from)); /* keeps the address arithmetic before the wait */
    to += row * stride - begin;
    wait();
    stage_values(to, from, col, 8 << row_shift, end, k);
}

/* Each warp's sum of squares, for up to two tokens. The norm's factor is not waited for: the GEMV is linear
 * in it, so it scales the results instead. */
struct SumsOfSquares {
    float sums[2][16]; /* [token][warp] */

    /* Both tokens' factors. The whole warp calls it, after a barrier that follows stage_normed. */
    __device__ __forceinline__ float2 factors(const InputNorm &norm, int count, int k) const {
        int lane = threadIdx.x % 32;
        float own = lane % 16 < blockDim.x / 32 && lane / 16 < count ? sums[lane / 16][lane % 16] : 0;
        float sum = warp_reduce<16>(own, Add());
        float factor = rsqrtf(sum * rcp_approx(k) + norm.eps);
        return {__shfl_sync(ALL_LANES, factor, 0), __shfl_sync(ALL_LANES, factor, 16)};
    }
};

/* Stages one or two whole rows from `first` on, times the norm's weights, which come from memory before the
 * wait as far as registers allow. */
template <typename Wait>
DEVICE void stage_normed(Bf16 *to, int stride, int first, int count, int k, const InputNorm &norm,
                         SumsOfSquares *squares, Wait wait) {
    constexpr int BATCH = 5;
    int step = 4 * blockDim.x;
    int end = ROUND_UP(k, TILE_COLS);
    float4 w[BATCH];
    auto load = [&](float4(&values)[BATCH], const float *row, int col) {
#pragma unroll
        for (int i = 0; i < BATCH; i++, col += step)
            values[i] = col < k ? __ldcg((const float4 *)(row + col)) : float4{};
    };
    load(w, norm.weight, 4 * threadIdx.x);
    wait();
#pragma unroll 1
    for (int row = 0; row < count; row++) {
        float sum = 0;
#pragma unroll 1
        for (int col = 4 * threadIdx.x; col < end; col += BATCH * step) {
            float4 x[BATCH];
            if (end > BATCH * step) load(w, norm.weight, col);
            load(x, norm.x + (first + row) * norm.stride, col);
#pragma unroll
            for (int i = 0; i < BATCH && col + i * step < end; i++) {
                float4 v = x[i];
                float4 u = w[i];
                *(uint2 *)(to + row * stride + col + i * step) = {prescale(to_bf16x2(v.x * u.x, v.y * u.y)),
                                                                  prescale(to_bf16x2(v.z * u.z, v.w * u.w))};
                sum += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
            }
        }
        sum = warp_reduce(sum, Add());
        if (threadIdx.x % 32 == 0) squares->sums[row][threadIdx.x / 32] = sum;
    }
}
