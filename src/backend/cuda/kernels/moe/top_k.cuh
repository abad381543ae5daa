/* One token's top-k experts, found by one warp. */
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/moe/route.h"

struct RoutedExpert {
    int expert;
    float weight;
};

/* A lane has every 32nd expert, PER_LANE in all. The constructor reads only weights, so it may come before
 * the PDL wait. */
template <int PER_LANE> struct Router {
    float bias[PER_LANE], logits[PER_LANE];

    __device__ __forceinline__ Router(const Route &p) {
#pragma unroll
        for (int i = 0, expert = threadIdx.x % 32; i < PER_LANE; i++, expert += 32)
            bias[i] = p.choice_bias && expert < p.expert_count ? p.choice_bias[expert] : 0;
    }

    __device__ __forceinline__ void load(const Route &p, int token) {
#pragma unroll
        for (int i = 0, expert = threadIdx.x % 32; i < PER_LANE; i++, expert += 32)
            logits[i] =
                expert < p.expert_count ? __ldcg(p.logits + token * p.logit_stride + expert) : -INFINITY;
    }

    /* For the token last loaded. Lane j gets the j-th best expert. */
    __device__ __forceinline__ RoutedExpert top_k(const Route &p) const {
        int lane = threadIdx.x % 32;

        /* The scores, by softmax or sigmoid. The bias counts only for the keys, which set the order. */
        float scores[PER_LANE];
        float max_logit = -INFINITY;
        float total = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            scores[i] = logits[i];
            max_logit = fmaxf(max_logit, scores[i]);
        }
        if (p.route == ROUTE_SOFTMAX) {
            max_logit = warp_reduce(max_logit, Max());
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
        RoutedExpert own = {};
        float sum = 0;
        for (int j = 0; j < p.top_k; j++) {
            uint32_t key = 0;
            uint32_t expert = 0;
            float score = 0;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                if (keys[i] > key) {
                    key = keys[i];
                    expert = lane + 32 * i;
                    score = scores[i];
                }
            }
            uint32_t best_key = __reduce_max_sync(ALL_LANES, key);
            expert = __reduce_min_sync(ALL_LANES, key == best_key ? expert : MAX_EXPERTS);
            score = __shfl_sync(ALL_LANES, score, expert % 32);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                if (lane + 32 * i == expert) keys[i] = 0;
            sum += score;
            if (lane == j) own = {.expert = (int)expert, .weight = score};
        }
        own.weight = p.scale * (p.normalize ? __fdividef(own.weight, sum + 1e-20F) : own.weight);
        return own;
    }
};

/* Calls f with a value whose ::value is a PER_LANE that suffices. */
template <typename F> static void with_experts_per_lane(const Route *route, F f) {
    if (route->expert_count <= 64) return f(std::integral_constant<int, 2>());
    if (route->expert_count <= 160) return f(std::integral_constant<int, 5>());
    return f(std::integral_constant<int, MAX_EXPERTS / 32>());
}
