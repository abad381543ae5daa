/* Gumbel-max sampling: the sample is the largest logit + noise among the tokens that top-k, top-p and min-p
 * keep. Noise is costly, so many blocks first find the winner among all tokens. Usually it is kept, which one
 * pass confirms. If not, all that are kept are likelier than it, and the search repeats among those, in the
 * few slices whose winners fall out. Nothing is sorted, and nothing is read before the PDL waits. */
#include <cfloat>

#include "backend/cuda/kernels/sampling/argmax.cuh"
#include "backend/cuda/kernels/sampling/sample.h"
#include "backend/noise.h"

/* The `best` of a slice with a logit that is not finite. It beats every token, on every rank. */
constexpr uint64_t NOT_FINITE_BEST = UINT64_MAX;

/* Applies the grammar's mask, bans, biases, penalties and the temperature. */
DEVICE float adjust_logit(const Sampler &p, const SampleRow &sample_row, const GpuSlot &slot, int token,
                          float logit) {
    const Sampling &s = slot.sampling;
    uint32_t state = p.slots.token_states[(size_t)sample_row.slot * p.slots.vocab + token];
    const int32_t *next =
        p.slots.history + (size_t)sample_row.slot * p.slots.history_stride + sample_row.position;
#pragma unroll 1
    for (int i = -sample_row.drafted; i < 0; i++) state += next[i] == token ? TOKEN_ONE_USE : 0;
    uint32_t uses = state / TOKEN_ONE_USE;
    if (sample_row.mask >= 0) {
        uint32_t allowed = p.masks[(size_t)sample_row.mask * CEIL_DIV(p.slots.vocab, 32) + token / 32];
        if (!((allowed >> (token % 32)) & 1)) return -INFINITY;
    }
    if ((state & TOKEN_BANNED) && sample_row.position < slot.ban_until) return -INFINITY;
    if (state & TOKEN_BIAS) logit += slot.biases[(state & TOKEN_BIAS) - 1];
    if (state >= TOKEN_IN_PROMPT)
        logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    if (uses) logit -= s.frequency_penalty * uses + s.presence_penalty;
    return fminf(fmaxf(s.temperature > 0 ? logit / s.temperature : logit, -FLT_MAX), FLT_MAX);
}

/* The grid is (slices, rows). */
static __global__ void __launch_bounds__(SUMMARIZE_THREADS) summarize_logits(const Sampler p) {
    pdl_launch_and_wait();
    SampleRow sample_row = p.sample_rows[blockIdx.y];
    const GpuSlot &slot = p.slots.slots[sample_row.slot];
    const float *logits = p.logits + (size_t)blockIdx.y * p.stride;
    float *adjusted = p.adjusted + (size_t)blockIdx.y * p.stride;
    int length = CEIL_DIV(p.slots.vocab, VOCAB_SLICES);
    int begin = max(p.first_token, blockIdx.x * length) + threadIdx.x;
    int end = min(p.end_token, (blockIdx.x + 1) * length);
    uint64_t key = noise_key(slot.sampling.seed, sample_row.position);

    /* First pass: the adjusted logits, the maxima, and the winner. */
    SliceSummary s = {.best = 0, .raw_largest = -FLT_MAX, .raw_total = 0, .largest = -FLT_MAX, .total = 0};
#pragma unroll 2
    for (int token = begin; token < end; token += blockDim.x) {
        s.raw_largest = fmaxf(s.raw_largest, logits[token]);
        if (!isfinite(logits[token])) s.best = NOT_FINITE_BEST;
        if (!sample_row.samples) continue;
        float value = adjust_logit(p, sample_row, slot, token, logits[token]);
        adjusted[token] = value;
        s.largest = fmaxf(s.largest, value);
        float noisy = slot.sampling.temperature > 0 ? value + gumbel_noise(key, token) : value;
        s.best = Max()(s.best, candidate(noisy, token));
    }
    s.best = block_argmax(s.best);
    s.raw_largest = block_reduce(s.raw_largest, Max(), -INFINITY);
    s.largest = block_reduce(s.largest, Max(), -INFINITY);

    /* Second pass: the softmax's sums. */
    for (int token = begin; token < end; token += blockDim.x) {
        s.raw_total += __expf(logits[token] - s.raw_largest);
        if (sample_row.samples) s.total += __expf(adjusted[token] - s.largest);
    }
    s.raw_total = block_sum(s.raw_total);
    s.total = block_sum(s.total);
    if (threadIdx.x == 0) p.summaries[blockIdx.y * VOCAB_SLICES + blockIdx.x] = s;
}

/* The summary of a whole row. Every warp works it out for itself. */
DEVICE SliceSummary merge_slices(const SliceSummary *slices) {
    static_assert(VOCAB_SLICES == 64);
    SliceSummary a = slices[threadIdx.x % 32];
    SliceSummary b = slices[32 + threadIdx.x % 32];
    SliceSummary s;
    s.best = warp_reduce(Max()(a.best, b.best), Max());
    s.raw_largest = warp_reduce(fmaxf(a.raw_largest, b.raw_largest), Max());
    s.largest = warp_reduce(fmaxf(a.largest, b.largest), Max());
    s.raw_total = warp_reduce(a.raw_total * __expf(a.raw_largest - s.raw_largest) +
                                  b.raw_total * __expf(b.raw_largest - s.raw_largest),
                              Add());
    s.total =
        warp_reduce(a.total * __expf(a.largest - s.largest) + b.total * __expf(b.largest - s.largest), Add());
    return s;
}

/* The block calls visit(value, token) once for each token. */
template <typename Visit> DEVICE void for_each_logit(const float *row, int vocab, Visit visit) {
    constexpr int LOADS = 4;
    for (int first = 4 * threadIdx.x; first < vocab; first += 4 * LOADS * blockDim.x) {
        float4 values[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (first + 4 * i * blockDim.x < vocab)
                values[i] = *(const float4 *)(row + first + 4 * i * blockDim.x);
#pragma unroll
        for (int i = 0; i < 4 * LOADS; i++) {
            int token = first + i / 4 * 4 * blockDim.x + i % 4;
            const float4 &v = values[i / 4];
            if (token < vocab) visit(i % 4 == 0 ? v.x : i % 4 == 1 ? v.y : i % 4 == 2 ? v.z : v.w, token);
        }
    }
}

/* The k-th largest value, by radix select: a byte of its bits at a time. */
DEVICE float kth_largest(const float *row, int vocab, int k) {
    __shared__ int counts[256];
    uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        __syncthreads(); /* no thread still reads the last byte's histogram */
        if (threadIdx.x < 256) counts[threadIdx.x] = 0;
        __syncthreads(); /* it is cleared */
        for_each_logit(row, vocab, [&](float value, int) {
            uint32_t key = ordered_bits(value) >> shift;
            if ((key >> 8) == prefix) atomicAdd(counts + key % 256, 1);
        });
        __syncthreads(); /* it is complete */
        int digit = 255;
        for (; digit > 0 && counts[digit] < k; digit--) k -= counts[digit];
        prefix = (prefix << 8) | digit;
    }
    return from_ordered_bits(prefix);
}

/* The best candidate among the values whose ordered_bits are at least `from`, or 0. Each warp keeps the
 * slices' winners, two to a lane, and the block searches a slice again only if its winner is the best and
 * falls out. */
DEVICE uint64_t best_from(const float *row, int vocab, uint64_t key, uint32_t from, uint64_t (&winners)[2]) {
    int length = CEIL_DIV(vocab, VOCAB_SLICES);
    for (;;) {
        uint64_t top = warp_reduce(Max()(winners[0], winners[1]), Max());
        uint64_t best = 0;
        if (!top || ordered_bits(row[token_of(top)]) >= from) return top;
        int first = token_of(top) / length * length;
        for (int token = first + threadIdx.x; token < min(vocab, first + length); token += blockDim.x)
            if (ordered_bits(row[token]) >= from)
                best = Max()(best, candidate(row[token] + gumbel_noise(key, token), token));
        best = block_argmax(best);
#pragma unroll
        for (uint64_t &winner : winners)
            if (winner == top) winner = best;
    }
}

DEVICE int sample_token(const float *row, int vocab, const Sampling &s, const SliceSummary &summary,
                        const SliceSummary *slices, uint64_t key) {
    int token = token_of(summary.best);
    if (!needs_whole_row(&s, -1)) return token;

    /* min-p and top-k come down to a threshold on the value, and top-p to the mass allowed above a token. */
    float threshold = s.min_p > 0 ? summary.largest + logf(s.min_p) : -INFINITY;
    if (s.top_k > 0 && s.top_k < vocab) threshold = fmaxf(threshold, kth_largest(row, vocab, s.top_k));

    auto mass_from = [&](uint32_t from) {
        float mass = 0;
        for_each_logit(row, vocab, [&](float value, int) {
            mass += ordered_bits(value) >= from ? __expf(value - summary.largest) : 0;
        });
        return block_sum(mass);
    };
    float allowed =
        s.top_p < 1 ? s.top_p * (threshold > -INFINITY ? mass_from(ordered_bits(threshold)) : summary.total)
                    : 0;

    /* Test the winner, and while it is not kept, take the best of the likelier tokens. */
    uint64_t winners[2] = {slices[threadIdx.x % 32].best, slices[32 + threadIdx.x % 32].best};
    for (;;) {
        float own = row[token];
        uint32_t from = max(ordered_bits(own) + 1, ordered_bits(threshold));
        if (!(own < summary.largest) || (own >= threshold && (s.top_p >= 1 || mass_from(from) < allowed)))
            return token;
        uint64_t best = best_from(row, vocab, key, from, winners);
        if (!best) return token;
        token = token_of(best);
    }
}

/* One pass over the row for each of the `count` likeliest tokens. */
DEVICE void top_logprobs(const float *row, int vocab, int count, float lse, TopLogprob *out) {
    uint64_t previous = UINT64_MAX;
    for (int i = 0; i < count; i++) {
        uint64_t best = 0;
        for_each_logit(row, vocab, [&](float value, int token) {
            uint64_t own = candidate(value, token);
            if (own < previous) best = Max()(best, own);
        });
        previous = block_argmax(best);
        if (threadIdx.x == 0)
            out[i] = previous ? TopLogprob{.token = token_of(previous),
                                           .logprob = from_ordered_bits(previous >> 32) - lse}
                              : TopLogprob{.token = 0, .logprob = -INFINITY};
    }
}

/* A block for each row. */
static __global__ void __launch_bounds__(SAMPLE_THREADS) sample(const Sampler p) {
    pdl_launch_and_wait();
    SampleRow sample_row = p.sample_rows[blockIdx.x];
    int vocab = p.slots.vocab;
    const SliceSummary *slices = p.summaries + blockIdx.x * VOCAB_SLICES;
    SliceSummary summary = merge_slices(slices);
    int32_t *history_entry =
        p.slots.history + (size_t)sample_row.slot * p.slots.history_stride + sample_row.position;
    if (summary.best == NOT_FINITE_BEST) {
        if (threadIdx.x) return;
        p.scores[blockIdx.x] = {.token = NOT_FINITE};
        if (sample_row.samples && p.appends) *history_entry = 0; /* the step in flight needs some token */
        return;
    }

    /* Sample a token, or take the one in the history. */
    TokenLogprob score = {};
    if (sample_row.samples) {
        Sampling sampling = p.slots.slots[sample_row.slot].sampling;
        score.token = sample_token(p.adjusted + (size_t)blockIdx.x * p.stride, vocab, sampling, summary,
                                   slices, noise_key(sampling.seed, sample_row.position));
        if (threadIdx.x == 0 && p.appends) {
            *history_entry = score.token;
            p.slots.token_states[(size_t)sample_row.slot * vocab + score.token] += TOKEN_ONE_USE;
        }
    } else {
        score.token = *history_entry;
    }

    /* Its rank and logprob, and the top logprobs, all from the raw logits. */
    if (sample_row.top >= 0) {
        const float *logits = p.logits + (size_t)blockIdx.x * p.stride;
        float own = logits[score.token];
        float lse = summary.raw_largest + logf(summary.raw_total);
        for_each_logit(logits, vocab, [&](float value, int) { score.rank += value > own; });
        score.rank = 1 + block_sum(score.rank);
        score.logprob = own - lse;
        top_logprobs(logits, vocab, sample_row.top, lse, p.top + (size_t)blockIdx.x * p.max_top);
    }
    if (threadIdx.x == 0) p.scores[blockIdx.x] = score;
}

void launch_summarize_logits(const Launch *launch, const Sampler *p) {
    launch_kernel<summarize_logits>(launch, *p);
}

void launch_sample(const Launch *launch, const Sampler *p) { launch_kernel<sample>(launch, *p); }

static __global__ void concat_logits(const __grid_constant__ ConcatLogits p) {
    pdl_launch_and_wait();
    int own = blockIdx.x * blockDim.x + threadIdx.x;
    int token = p.first_tokens[blockIdx.z] + own;
    if (token < p.first_tokens[blockIdx.z + 1])
        p.logits[(size_t)blockIdx.y * p.stride + token] =
            p.shards[((size_t)blockIdx.z * p.count + blockIdx.y) * p.shard_stride + own];
}

void launch_concat_logits(const Launch *launch, const ConcatLogits *p) {
    launch_kernel<concat_logits>(launch, *p);
}
