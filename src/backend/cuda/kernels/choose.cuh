/* One token's choice of experts, by one warp. */
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/route.h"

struct Choice {
    int expert;
    float weight;
};

/* A lane holds every 32nd expert, EACH in all. */
template <int EACH> struct Chooser {
    float bias[EACH], logits[EACH];

    __device__ __forceinline__ Chooser(const Route &p) {
#pragma unroll
        for (int i = 0, expert = threadIdx.x % 32; i < EACH; i++, expert += 32)
            bias[i] = p.choice_bias && expert < p.expert_count ? p.choice_bias[expert] : 0;
    }

    __device__ __forceinline__ void load(const Route &p, int token) {
#pragma unroll
        for (int i = 0, expert = threadIdx.x % 32; i < EACH; i++, expert += 32)
            logits[i] =
                expert < p.expert_count ? __ldcg(p.logits + token * p.logit_stride + expert) : -INFINITY;
    }

    /* For the token last loaded. Lane j gets the j-th choice. */
    __device__ __forceinline__ Choice choose(const Route &p) const {
        int lane = threadIdx.x % 32;
        float scores[EACH], largest = -INFINITY, total = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) largest = fmaxf(largest, scores[i] = logits[i]);
        if (p.route == ROUTE_SOFTMAX) {
            largest = warp_reduce(largest, Max());
#pragma unroll
            for (int i = 0; i < EACH; i++) total += __expf(scores[i] - largest);
            total = warp_reduce(total, Add());
        }
        uint32_t keys[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            scores[i] = p.route == ROUTE_SOFTMAX ? __fdividef(__expf(scores[i] - largest), total)
                                                 : __fdividef(1, 1 + __expf(-scores[i]));
            keys[i] = lane + 32 * i < p.expert_count ? ordered(scores[i] + bias[i]) : 0;
        }

        Choice own = {};
        float sum = 0;
        for (int j = 0; j < p.top_k; j++) {
            uint32_t key = 0, expert = 0;
            float score = 0;
#pragma unroll
            for (int i = 0; i < EACH; i++)
                if (keys[i] > key) key = keys[i], expert = lane + 32 * i, score = scores[i];
            expert =
                __reduce_min_sync(ALL_LANES, key == __reduce_max_sync(ALL_LANES, key) ? expert : MAX_EXPERTS);
            score = __shfl_sync(ALL_LANES, score, expert % 32);
#pragma unroll
            for (int i = 0; i < EACH; i++)
                if (lane + 32 * i == expert) keys[i] = 0;
            sum += score;
            if (lane == j) own = {(int)expert, score};
        }
        own.weight = p.scale * (p.normalize ? __fdividef(own.weight, sum + 1e-20F) : own.weight);
        return own;
    }
};

/* Calls f with a value whose ::value is an EACH that suffices. */
template <typename F> static void with_chooser(const Route *route, F f) {
    if (route->expert_count <= 64) return f(std::integral_constant<int, 2>());
    if (route->expert_count <= 160) return f(std::integral_constant<int, 5>());
    return f(std::integral_constant<int, MAX_EXPERTS / 32>());
}
