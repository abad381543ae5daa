/* Merges eight of a query's values over sets of positions, one set at a time, by their log-sum-exp in base 2.
 */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"

struct LseMerge {
    float max_lse = -1e30F;
    float total = 0;
    float acc[8] = {};

    __device__ __forceinline__ void add(float lse, const float (&more)[8]) {
        float new_max = fmaxf(max_lse, lse);
        float old_factor = exp2_approx(max_lse - new_max);
        float weight = exp2_approx(lse - new_max);
        max_lse = new_max;
        total = total * old_factor + weight;
#pragma unroll
        for (int i = 0; i < 8; i++) acc[i] = acc[i] * old_factor + weight * more[i];
    }

    __device__ __forceinline__ void add(float lse, uint4 vector) {
        add(lse, {low_half(vector.x), high_half(vector.x), low_half(vector.y), high_half(vector.y),
                  low_half(vector.z), high_half(vector.z), low_half(vector.w), high_half(vector.w)});
    }

    __device__ __forceinline__ uint4 values() const {
        float factor = total > 0 ? rcp_approx(total) : 0;
        auto pair = [&](int i) { return to_bf16x2(acc[i] * factor, acc[i + 1] * factor); };
        return {pair(0), pair(2), pair(4), pair(6)};
    }

    __device__ __forceinline__ float lse() const { return max_lse + __log2f(total); }
};
