/* The online softmax of a lane's two queries, in base 2. Scores and results lie as an mma's
 * accumulators. */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"

struct OnlineSoftmax {
    /* The maximum starts finite, so that a stage of masked scores gives zeros and not NaN. */
    float running_max[2] = {-1e30F, -1e30F};
    float running_sum[2] = {}; /* of only the lane's columns */
    float rescale_factors[2];

    /* Turns scores into probabilities, not yet divided by their sum. Earlier results must then be rescaled
     * before these add to them. */
    template <int TILES> __device__ __forceinline__ void update(float (&scores)[TILES][4], float scale) {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            float new_max = -INFINITY;
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) new_max = fmaxf(new_max, scores[i / 2][2 * which + i % 2]);
            new_max = fmaxf(running_max[which], warp_reduce<4>(new_max, Max()) * scale);
            rescale_factors[which] = exp2_approx(running_max[which] - new_max);
            running_max[which] = new_max;
            running_sum[which] *= rescale_factors[which];
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                float &value = scores[i / 2][2 * which + i % 2];
                value = exp2_approx(value * scale - new_max);
                running_sum[which] += value;
            }
        }
    }

    template <int TILES> __device__ __forceinline__ void rescale(float (&acc)[TILES][4]) const {
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) acc[i / 4][i % 4] *= rescale_factors[i % 4 / 2];
    }

    /* Late in a long context, a maximum seldom rises. The whole warp calls it. */
    __device__ __forceinline__ bool must_rescale() const {
        return __any_sync(ALL_LANES, rescale_factors[0] != 1 || rescale_factors[1] != 1);
    }
};
