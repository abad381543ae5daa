/* Brings a few tokens' inputs into shared memory for StripStream, through an RMS norm if there is one.
 * A lone warp runs an instruction every few cycles, so each one after the wait shows in a small kernel's
 * time. These functions therefore do the waiting themselves, once their first addresses are ready. */
#pragma once

#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/matmul.h"

/* Staged values are 2^STAGED_SHIFT too large, so that their products with tiny codes do not underflow. */
constexpr int STAGED_SHIFT = 100;

/* Values from one staged row to the next. The 16 bytes more spread ldmatrix over the banks. */
static __host__ __device__ inline int staged_stride(int col_blocks) { return col_blocks * TILE_COLS + 8; }

DEVICE uint32_t enlarged(uint32_t pair) {
    return as_bits(__hmul2(as_pair(pair), as_pair(power_pair(STAGED_SHIFT, STAGED_SHIFT))));
}

/* The whole block, a power of two of threads, copies columns `begin` to `end` - 1 of `count` rows; those from
 * k on become zeros. row_of(i) is the first value of row i. It joins no group of copies, as the weights' ring
 * counts those. */
template <typename RowOf>
DEVICE void stage_rows(Bf16 *to, int stride, int count, int begin, int end, int k, bool release,
                       RowOf row_of) {
    constexpr int BATCH = 4;
    int team = blockDim.x >> (32 - __clz(count - 1)),
        row = threadIdx.x >> (31 - __clz(team)); /* threads for a row */
    int col = begin + 8 * (threadIdx.x & (team - 1));
    const Bf16 *from = row_of(min(row, count - 1));
    asm volatile("" : "+l"(from));
    to += row * stride - begin;
    await_inputs();
    if (release) release_successor();
#pragma unroll 1
    for (; row < count && col < end; col += 8 * BATCH * team) {
        uint4 v[BATCH];
#pragma unroll
        for (int i = 0, at = col; i < BATCH; i++, at += 8 * team)
            v[i] = at < min(k, end) ? __ldcg((const uint4 *)(from + at)) : uint4{};
#pragma unroll
        for (int i = 0, at = col; i < BATCH && at < end; i++, at += 8 * team)
            *(uint4 *)(to + at) = {enlarged(v[i].x), enlarged(v[i].y), enlarged(v[i].z), enlarged(v[i].w)};
    }
}

/* Each warp's sum of squares, for up to two tokens. The norm's factor is not waited for: the product is
 * linear in it, so it scales the results instead. */
struct Squares {
    float sums[2][16];

    /* After a barrier; the whole warp calls it. */
    __device__ __forceinline__ float2 factors(const InputNorm &norm, int k) const {
        int lane = threadIdx.x % 32;
        float sum = warp_reduce<16>(lane % 16 < blockDim.x / 32 ? sums[lane / 16][lane % 16] : 0, Add());
        float factor = rsqrtf(sum * reciprocal(k) + norm.eps);
        return {__shfl_sync(ALL_LANES, factor, 0), __shfl_sync(ALL_LANES, factor, 16)};
    }
};

/* Stages one or two whole rows from `first` on, times the norm's weights. */
DEVICE void stage_normed(Bf16 *to, int stride, int first, int count, int k, const InputNorm &norm,
                         bool release, Squares *squares) {
    constexpr int BATCH = 2;
    float sums[2] = {};
#pragma unroll 1
    for (int start = 0; start < ROUND_UP(k, TILE_COLS); start += 4 * BATCH * blockDim.x) {
        float4 w[BATCH], x[2][BATCH];
        int cols[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            cols[i] = start + 4 * (i * blockDim.x + threadIdx.x);
            w[i] = cols[i] < k ? *(const float4 *)(norm.weight + cols[i]) : float4{};
        }
        await_inputs();
#pragma unroll
        for (int i = 0; i < 2 * BATCH; i++) {
            const float *from = norm.x + (first + i / BATCH) * norm.stride + cols[i % BATCH];
            x[i / BATCH][i % BATCH] =
                i / BATCH < count && cols[i % BATCH] < k ? __ldcg((const float4 *)from) : float4{};
        }
        if (release) release_successor();
#pragma unroll
        for (int i = 0; i < 2 * BATCH; i++) {
            float4 v = x[i / BATCH][i % BATCH], u = w[i % BATCH];
            if (i / BATCH >= count || cols[i % BATCH] >= ROUND_UP(k, TILE_COLS)) continue;
            *(uint2 *)(to + i / BATCH * stride + cols[i % BATCH]) = {
                enlarged(narrow_pair(v.x * u.x, v.y * u.y)), enlarged(narrow_pair(v.z * u.z, v.w * u.w))};
            sums[i / BATCH] += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        }
    }
    /* The halves of the warp swap, so that one reduction serves both rows. */
    bool second = threadIdx.x % 32 >= 16;
    float own = (second ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, second ? sums[0] : sums[1], 16);
    own = warp_reduce<16>(own, Add());
    if (threadIdx.x % 16 == 0) squares->sums[second][threadIdx.x / 32] = own;
}
