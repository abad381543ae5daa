/* What a block finds in its slice of a row of logits, and how the slices are put together. */
#pragma once

#include <cfloat>

#include "backend/cuda/kernels/sampling/argmax.cuh"
#include "backend/cuda/kernels/sampling/sample.h"
#include "backend/noise.h"

/* The `best` of a slice with a logit that is not finite. It beats every token, on every rank. */
constexpr uint64_t NOT_FINITE_BEST = UINT64_MAX;

/* What the grammar's mask, bans, biases, penalties and the temperature do to a token's logit. A larger logit
 * never gives a smaller result. */
struct TokenAdjustment {
    const Sampling &sampling;
    uint32_t state = 0;
    float bias = 0;
    bool allowed = true;

    __device__ __forceinline__ TokenAdjustment(const GpuSlots &slots, const uint32_t *masks,
                                               const SampleRow &row, const TokenRules &rules,
                                               const float *biases, int token)
        : sampling(rules.sampling) {
        if (row.mask >= 0)
            allowed = (masks[(size_t)row.mask * CEIL_DIV(slots.vocab, 32) + token / 32] >> (token % 32)) & 1;
        if (!rules.by_token) return;
        state = slots.token_states[(size_t)row.slot * slots.vocab + token];
        const int32_t *next = slots.history + (size_t)row.slot * slots.history_stride + row.position;
#pragma unroll 1
        for (int i = -row.drafted; i < 0; i++) state += next[i] == token ? TOKEN_ONE_USE : 0;
        if ((state & TOKEN_BANNED) && row.position < rules.ban_until) allowed = false;
        if (state & TOKEN_BIAS) bias = biases[(state & TOKEN_BIAS) - 1];
    }

    __device__ __forceinline__ float operator()(float logit) const {
        const Sampling &s = sampling;
        uint32_t uses = state / TOKEN_ONE_USE;
        if (!allowed) return -INFINITY;
        if (state & TOKEN_BIAS) logit += bias;
        if (state >= TOKEN_IN_PROMPT)
            logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
        if (uses) logit -= s.frequency_penalty * uses + s.presence_penalty;
        return fminf(fmaxf(s.temperature > 0 ? logit / s.temperature : logit, -FLT_MAX), FLT_MAX);
    }
};

DEVICE int32_t *history_entry(const Sampler &p, const SampleRow &row) {
    return p.slots.history + (size_t)row.slot * p.slots.history_stride + row.position;
}

/* One thread calls it for a row that samples. After NOT_FINITE, the step in flight still needs some token. */
DEVICE void append_token(const Sampler &p, const SampleRow &row, int token) {
    if (!p.appends) return;
    *history_entry(p, row) = max(token, 0);
    if (token >= 0) p.slots.token_states[(size_t)row.slot * p.slots.vocab + token] += TOKEN_ONE_USE;
}

/* An upper bound of gumbel_noise that needs no logarithm. The noise is below -ln(u), and u is at least the
 * power of two of its leading bit. */
DEVICE float noise_bound(uint64_t key, int token) {
    int zeros = __clz((int)(noise_bits(key, token) >> 32));
    return zeros == 32 ? INFINITY : 0.7F * (float)(zeros + 1);
}

/* A thread takes the logits of a slice in batches, whose loads all start before any is used. */
constexpr int SUMMARIZE_BATCH = 10;

/* The thread's largest value so far, and the sum of exp(value - largest). */
DEVICE void add_to_softmax(const float (&values)[SUMMARIZE_BATCH], float &largest, float &total) {
    float old = largest;
#pragma unroll
    for (float value : values) largest = fmaxf(largest, value);
    total *= __expf(old - largest);
#pragma unroll
    for (float value : values) total += __expf(value - largest);
}

/* Combines the summaries of a warp's lanes. */
DEVICE SliceSummary merge_lanes(SliceSummary own) {
    auto warp_max = [](float value) {
        return from_ordered_bits(__reduce_max_sync(ALL_LANES, ordered_bits(value)));
    };
    SliceSummary all = {.best = warp_reduce(own.best, Max()),
                        .raw_largest = warp_max(own.raw_largest),
                        .largest = warp_max(own.largest)};
    all.raw_total = warp_reduce(own.raw_total * __expf(own.raw_largest - all.raw_largest), Add());
    all.total = warp_reduce(own.total * __expf(own.largest - all.largest), Add());
    return all;
}

constexpr SliceSummary EMPTY_SUMMARY = {
    .best = 0, .raw_largest = -FLT_MAX, .raw_total = 0, .largest = -FLT_MAX, .total = 0};

/* The warp's best candidate among a batch of tokens `step` apart, or `best` if that is better. The noise is
 * worked out only for the tokens whose bounds leave them a chance, from the highest bound down. */
DEVICE uint64_t best_with_noise(const float (&values)[SUMMARIZE_BATCH], int first, int step, uint64_t key,
                                uint64_t best) {
    float bounds[SUMMARIZE_BATCH];
#pragma unroll
    for (int i = 0; i < SUMMARIZE_BATCH; i++)
        bounds[i] = values[i] == -INFINITY ? -INFINITY : values[i] + noise_bound(key, first + i * step);
    for (;;) {
        int highest = 0;
        float bound = bounds[0];
        float value = values[0];
#pragma unroll
        for (int i = 1; i < SUMMARIZE_BATCH; i++) {
            if (bounds[i] <= bound) continue;
            highest = i;
            bound = bounds[i];
            value = values[i];
        }
        bool has_chance = bound > -INFINITY && ordered_bits(bound) >= best >> 32;
        if (!__any_sync(ALL_LANES, has_chance)) return best;
        int token = first + highest * step;
        best = warp_reduce(
            has_chance ? Max()(best, candidate(value + gumbel_noise(key, token), token)) : best, Max());
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++)
            if (i == highest) bounds[i] = -INFINITY;
    }
}

/* A little less than the k-th largest of a warp's keys, of which each lane has two. */
DEVICE uint32_t bound_of_kth_key(uint2 keys, int k) {
    uint32_t bound = 0;
    for (int bit = 31; bit >= 12; bit--) {
        uint32_t tried = bound | 1U << bit;
        if (__popc(__ballot_sync(ALL_LANES, keys.x >= tried)) +
                __popc(__ballot_sync(ALL_LANES, keys.y >= tried)) >=
            k)
            bound = tried;
    }
    return bound;
}

/* A row's summaries. Every warp has them all, two in each lane. */
struct Slices {
    static_assert(VOCAB_SLICES == 64);
    SliceSummary own[2];

    __device__ __forceinline__ explicit Slices(const SliceSummary *slices)
        : own{slices[threadIdx.x % 32], slices[32 + threadIdx.x % 32]} {}

    __device__ __forceinline__ SliceSummary merged() const {
        SliceSummary both = {.best = Max()(own[0].best, own[1].best),
                             .raw_largest = fmaxf(own[0].raw_largest, own[1].raw_largest),
                             .largest = fmaxf(own[0].largest, own[1].largest)};
        for (const SliceSummary &slice : own) {
            both.raw_total += slice.raw_total * __expf(slice.raw_largest - both.raw_largest);
            both.total += slice.total * __expf(slice.largest - both.largest);
        }
        return merge_lanes(both);
    }
};
