/* The running softmax of a lane's two queries, in powers of two. Scores and results lie as an mma's sums. */
#pragma once

#include "backend/cuda/kernels/device.cuh"

struct Softmax {
    float largest[2] = {-1e30F, -1e30F}, total[2] = {}; /* `total` covers only the lane's columns */
    float fades[2];

    /* Turns scores into weights. Earlier results must then be faded before these weights add to them. */
    template <int TILES> __device__ __forceinline__ void weigh(float (&scores)[TILES][4], float scale) {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            float top = -INFINITY;
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) top = fmaxf(top, scores[i / 2][2 * which + i % 2]);
            top = fmaxf(largest[which], warp_reduce<4>(top, Max()) * scale);
            fades[which] = power_of_two(largest[which] - top);
            largest[which] = top, total[which] *= fades[which];
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                float &value = scores[i / 2][2 * which + i % 2];
                total[which] += value = power_of_two(value * scale - top);
            }
        }
    }

    template <int TILES> __device__ __forceinline__ void fade(float (&results)[TILES][4]) const {
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) results[i / 4][i % 4] *= fades[i % 4 / 2];
    }
};

/* The weights of 16 positions from 16 * step on, as an mma's A operand. */
template <int TILES>
DEVICE void weights_operand(const float (&weights)[TILES][4], int step, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        a[i] = narrow_pair(weights[2 * step + i / 2][i % 2 * 2], weights[2 * step + i / 2][i % 2 * 2 + 1]);
}
