/* One token's top-k experts, found by one warp. */
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/moe/route.h"

struct RoutedExpert {
    int expert;
    float weight;
};

/* Numbers the expert among the resident ones. One that is not resident becomes the first that is, with a
 * weight of 0: skipping it would slow all the others. */
DEVICE RoutedExpert to_resident(const Route &p, RoutedExpert routed) {
    routed.expert = route_resident(&p, routed.expert);
    return routed.expert < 0 ? RoutedExpert{} : routed;
}

/* A lane has every 32nd expert, PER_LANE in all. The constructor reads only weights, so it may come before
 * the PDL wait. */
template <int PER_LANE> struct Router {
    float bias[PER_LANE];
    float scores[PER_LANE]; /* logits, until top_k has run */

    __device__ __forceinline__ Router(const Route &p) {
#pragma unroll
        for (int i = 0, expert = threadIdx.x % 32; i < PER_LANE; i++, expert += 32)
            bias[i] = p.choice_bias && expert < p.expert_count ? p.choice_bias[expert] : 0;
    }

    __device__ __forceinline__ void load(const Route &p, int token) {
#pragma unroll
        for (int i = 0, expert = threadIdx.x % 32; i < PER_LANE; i++, expert += 32)
            scores[i] =
                expert < p.expert_count ? __ldcg(p.logits + token * p.logit_stride + expert) : -INFINITY;
    }

    /* Once for each load. Lane j gets the j-th best expert. */
    __device__ __forceinline__ int top_k(const Route &p) {
        int lane = threadIdx.x % 32;

        /* The scores, by softmax or sigmoid. The bias counts only for the keys, which set the order. */
        float max_logit = -INFINITY;
        float total = 0;
        if (p.route == ROUTE_SOFTMAX) {
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) max_logit = fmaxf(max_logit, scores[i]);
            max_logit = from_ordered_bits(__reduce_max_sync(ALL_LANES, ordered_bits(max_logit)));
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) total += __expf(scores[i] - max_logit);
            total = warp_reduce(total, Add());
        }
        uint32_t keys[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            scores[i] = p.route == ROUTE_SOFTMAX ? __fdividef(__expf(scores[i] - max_logit), total)
                                                 : __fdividef(1, 1 + __expf(-scores[i]));
            keys[i] = lane + 32 * i < p.expert_count ? ordered_bits(scores[i] + bias[i]) : 0;
        }

        /* Each round takes the largest key, the lowest expert on a tie, and clears it. */
        int own = 0;
#pragma unroll 1
        for (int j = 0; j < p.top_k; j++) {
            uint32_t key = keys[0];
#pragma unroll
            for (int i = 1; i < PER_LANE; i++) key = max(key, keys[i]);
            uint32_t best_key = __reduce_max_sync(ALL_LANES, key);
            uint32_t expert = 0;
#pragma unroll
            for (int i = PER_LANE - 1; i >= 0; i--)
                if (keys[i] == key) expert = lane + 32 * i;
            expert = __reduce_min_sync(ALL_LANES, key == best_key ? expert : MAX_EXPERTS);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                if (lane + 32 * i == expert) keys[i] = 0;
            if (lane == j) own = expert;
        }
        return own;
    }

    /* The weight of the expert that top_k gave the lane. The whole warp calls it. */
    __device__ __forceinline__ float weight(const Route &p, int expert) const {
        float score = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            float theirs = __shfl_sync(ALL_LANES, scores[i], expert % 32);
            if (expert / 32 == i && threadIdx.x % 32 < p.top_k) score = theirs;
        }
        float sum = warp_reduce<MAX_TOP_K>(score, Add());
        return p.scale * (p.normalize ? __fdividef(score, sum + 1e-20F) : score);
    }
};

/* Calls f with a value whose ::value is a PER_LANE that suffices. */
template <typename F> static void with_experts_per_lane(const Route *route, F f) {
    if (route->expert_count <= 64) return f(std::integral_constant<int, 2>());
    if (route->expert_count <= 160) return f(std::integral_constant<int, 5>());
    return f(std::integral_constant<int, MAX_EXPERTS / 32>());
}
