/* Brings a few tokens' inputs into shared memory for StripStream, through an RMS norm if there is one.
 * The norm's factor is not waited for: the product is linear in it, so it scales the results instead. */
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

/* The whole block copies columns `begin` to `end` - 1 of `count` rows; those from k on become zeros.
 * row_of(i) is the first value of row i. It joins no group of copies, as the weights' ring counts those. */
template <typename RowOf>
DEVICE void stage_rows(Bf16 *to, int stride, int count, int begin, int end, int k, RowOf row_of) {
    constexpr int BATCH = 4;
    int chunks = (end - begin) / 8;
    for (int first = threadIdx.x; first < count * chunks; first += BATCH * blockDim.x) {
        uint4 values[BATCH];
        int places[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int index = first + i * blockDim.x, row = count == 1 ? index >= chunks : index / chunks;
            int col = 8 * (index - row * chunks);
            places[i] = row < count ? row * stride + col : -1;
            values[i] =
                row < count && begin + col < k ? __ldcg((const uint4 *)(row_of(row) + begin + col)) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (places[i] >= 0)
                *(uint4 *)(to + places[i]) = {enlarged(values[i].x), enlarged(values[i].y),
                                              enlarged(values[i].z), enlarged(values[i].w)};
    }
}

struct NormStager {
    static constexpr int MOST_WARPS = 16;
    float4 first_weights[2]; /* fetched before the wait */

    __device__ __forceinline__ void prepare(const InputNorm &norm, int k) {
        if (!norm.weight) return;
        int col = min(8 * (int)threadIdx.x, k - 8);
        first_weights[0] = *(const float4 *)(norm.weight + col),
        first_weights[1] = *(const float4 *)(norm.weight + col + 4);
    }

    /* Stages one whole row, and leaves each warp's sum of squares. `narrow_row` serves if there is no `wide`
     * x. */
    __device__ __forceinline__ void stage(const InputNorm &norm, int k, int row, const Bf16 *narrow_row,
                                          Bf16 *to, float *squares) const {
        float sum = 0;
#pragma unroll 2
        for (int col = 8 * threadIdx.x; col < ROUND_UP(k, TILE_COLS); col += 8 * blockDim.x) {
            uint32_t out[4] = {};
#pragma unroll
            for (int i = 0; i < 2 && col < k; i++) {
                float4 w = col == 8 * threadIdx.x ? first_weights[i]
                                                  : *(const float4 *)(norm.weight + col + 4 * i),
                       x;
                if (norm.wide) {
                    x = __ldcg((const float4 *)(norm.wide + (size_t)row * k + col) + i);
                } else {
                    uint2 both = __ldcg((const uint2 *)(narrow_row + col) + i);
                    x = {low_half(both.x), high_half(both.x), low_half(both.y), high_half(both.y)};
                }
                sum += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
                out[2 * i] = narrow_pair(x.x * w.x, x.y * w.y),
                        out[2 * i + 1] = narrow_pair(x.z * w.z, x.w * w.w);
            }
            *(uint4 *)(to + col) = {enlarged(out[0]), enlarged(out[1]), enlarged(out[2]), enlarged(out[3])};
        }
        sum = warp_reduce(sum, Add());
        if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = sum;
    }

    /* After a barrier. */
    DEVICE float factor(const InputNorm &norm, int k, const float *squares) {
        float sum = 0;
        for (int warp = 0; warp < blockDim.x / 32; warp++) sum += squares[warp];
        return rsqrtf(sum / k + norm.eps);
    }
};
