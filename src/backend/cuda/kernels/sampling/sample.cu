/* Gumbel-max sampling: the sample is the largest logit + noise among the tokens that top-k, top-p and min-p
 * keep. Noise is costly, so many blocks first find the winner among all tokens. Usually it is kept, which one
 * pass confirms. If not, all that are kept are likelier than it, and the search repeats among those, in the
 * few slices whose winners fall out. Nothing is sorted, and nothing is read before the PDL waits. */
#include "backend/cuda/kernels/sampling/summary.cuh"

/* The grid is (slices, rows). */
static __global__ void __launch_bounds__(SUMMARIZE_THREADS) summarize_logits(const Sampler p) {
    __shared__ SliceSummary warp_summaries[SUMMARIZE_THREADS / 32];
    pdl_launch_and_wait();
    SampleRow sample_row = p.sample_rows[blockIdx.y];
    const GpuSlot &slot = p.slots.slots[sample_row.slot];
    const TokenRules rules = slot.rules;
    const float *logits = p.logits + (size_t)blockIdx.y * p.stride;
    float *adjusted = p.adjusted + (size_t)blockIdx.y * p.stride;
    int length = CEIL_DIV(p.slots.vocab, VOCAB_SLICES);
    int begin = max(p.first_token, blockIdx.x * length);
    int end = min(p.end_token, (blockIdx.x + 1) * length);
    uint64_t key = noise_key(rules.sampling.seed, sample_row.position);

    SliceSummary s = EMPTY_SUMMARY;
    bool finite = true;
#pragma unroll 1
    for (; begin < end; begin += SUMMARIZE_BATCH * SUMMARIZE_THREADS) {
        auto token = [&](int i) { return begin + i * SUMMARIZE_THREADS + (int)threadIdx.x; };
        float values[SUMMARIZE_BATCH];
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++) values[i] = token(i) < end ? logits[token(i)] : -INFINITY;
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++) finite &= token(i) >= end || isfinite(values[i]);
        if (sample_row.top >= 0) add_to_softmax(values, s.raw_largest, s.raw_total);
        if (!sample_row.samples) continue;

            /* The adjusted logits, which only top-k, top-p and min-p read again. */
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++)
            if (token(i) < end)
                values[i] =
                    TokenAdjustment(p.slots, p.masks, sample_row, rules, slot.biases, token(i))(values[i]);
        if (needs_whole_row(&rules.sampling, -1)) {
            add_to_softmax(values, s.largest, s.total);
#pragma unroll
            for (int i = 0; i < SUMMARIZE_BATCH; i++)
                if (token(i) < end) adjusted[token(i)] = values[i];
        }

        /* The winner. A token that is ruled out still beats none at all. */
        uint64_t plain = 0;
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++)
            if (token(i) < end && (i == 0 || rules.sampling.temperature == 0))
                plain =
                    Max()(plain, candidate(rules.sampling.temperature > 0 ? -INFINITY : values[i], token(i)));
        s.best = Max()(s.best, plain);
        if (rules.sampling.temperature > 0)
            s.best = best_with_noise(values, token(0), SUMMARIZE_THREADS, key, s.best);
    }
    if (!finite) s.best = NOT_FINITE_BEST;

    s = merge_lanes(s);
    if (threadIdx.x % 32 == 0) warp_summaries[threadIdx.x / 32] = s;
    __syncthreads(); /* every warp's summary is written */
    if (threadIdx.x >= 32) return;
    SliceSummary none = EMPTY_SUMMARY;
    s = merge_lanes(threadIdx.x < SUMMARIZE_THREADS / 32 ? warp_summaries[threadIdx.x] : none);
    if (threadIdx.x == 0) p.summaries[blockIdx.y * VOCAB_SLICES + blockIdx.x] = s;
}

/* A row of logits, and the largest of each of its slices. A real model's likely tokens lie in few of them, so
 * a pass over those is short. */
struct Row {
    const float *values;
    int vocab;
    float largest[2]; /* of the lane's two slices */

    /* At most the k-th largest value. */
    __device__ __forceinline__ float bound_of_kth(int k) const {
        if (k > VOCAB_SLICES) return -INFINITY;
        uint32_t bound = bound_of_kth_key({ordered_bits(largest[0]), ordered_bits(largest[1])}, k);
        /* An empty or wholly masked slice counts as -FLT_MAX, which it does not hold. */
        return bound > ordered_bits(-FLT_MAX) ? from_ordered_bits(bound) : -INFINITY;
    }

    /* The block calls visit(value, token) once for each value that is at least `least`. Teams of threads take
     * the slices that have any in turn. */
    template <typename Visit> __device__ __forceinline__ void for_each_from(float least, Visit visit) const {
        constexpr int TEAM = 128;
        constexpr int LOADS = 10;
        int length = CEIL_DIV(vocab, VOCAB_SLICES);
        uint32_t lanes_below = (1U << threadIdx.x % 32) - 1;
        uint32_t wanted[2] = {__ballot_sync(ALL_LANES, largest[0] >= least),
                              __ballot_sync(ALL_LANES, largest[1] >= least)};
        int turns[2] = {__popc(wanted[0] & lanes_below), __popc(wanted[0]) + __popc(wanted[1] & lanes_below)};
#pragma unroll 1
        for (int turn = threadIdx.x / TEAM; turn < __popc(wanted[0]) + __popc(wanted[1]);
             turn += SAMPLE_THREADS / TEAM) {
            uint32_t low = wanted[0] & __ballot_sync(ALL_LANES, turns[0] == turn);
            uint32_t high = wanted[1] & __ballot_sync(ALL_LANES, turns[1] == turn);
            int begin = (low ? __ffs(low) - 1 : __ffs(high) + 31) * length;
            int end = min(vocab, begin + length);
#pragma unroll 2
            for (int first = begin + threadIdx.x % TEAM; first < end; first += LOADS * TEAM) {
                float loaded[LOADS];
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    loaded[i] = i * TEAM < end - first ? values[first + i * TEAM] : NAN;
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    if (loaded[i] >= least) visit(loaded[i], first + i * TEAM);
            }
        }
    }
};

DEVICE float next_above(float value) { return from_ordered_bits(ordered_bits(value) + 1); }

/* The k-th largest value, by radix select: a byte of its bits at a time. */
DEVICE float kth_largest(const Row &row, int k) {
    __shared__ int counts[256];
    float least = row.bound_of_kth(k);
    uint32_t prefix = 0;
    int lane = threadIdx.x % 32;
    for (int shift = 24; shift >= 0; shift -= 8) {
        __syncthreads(); /* no thread still reads the last byte's histogram */
        if (threadIdx.x < 256) counts[threadIdx.x] = 0;
        __syncthreads(); /* it is cleared */
        row.for_each_from(least, [&](float value, int) {
            uint32_t key = ordered_bits(value) >> shift;
            if ((key >> 8) == prefix) atomicAdd(counts + key % 256, 1);
        });
        __syncthreads(); /* it is complete */

        /* From the top, 32 digits at a time and then one. */
        int digit = 255;
        for (; digit > 31; digit -= 32) {
            int count = __reduce_add_sync(ALL_LANES, counts[digit - lane]);
            if (count >= k) break;
            k -= count;
        }
        for (; digit > 0 && counts[digit] < k; digit--) k -= counts[digit];
        prefix = (prefix << 8) | digit;
    }
    return from_ordered_bits(prefix);
}

/* The best candidate among the values that are at least `from`, or 0. Each warp keeps the
 * slices' winners, two to a lane, and the block searches a slice again only if its winner is the best and
 * falls out. */
DEVICE uint64_t best_from(const float *row, int vocab, uint64_t key, float from, uint64_t (&winners)[2]) {
    int length = CEIL_DIV(vocab, VOCAB_SLICES);
    for (;;) {
        uint64_t top = warp_reduce(Max()(winners[0], winners[1]), Max());
        uint64_t best = 0;
        if (!top || row[token_of(top)] >= from) return top;
        int first = token_of(top) / length * length;
        for (int token = first + threadIdx.x; token < min(vocab, first + length); token += blockDim.x)
            if (row[token] >= from)
                best = Max()(best, candidate(row[token] + gumbel_noise(key, token), token));
        best = block_argmax(best);
#pragma unroll
        for (uint64_t &winner : winners)
            if (winner == top) winner = best;
    }
}

DEVICE int sample_token(const Row &row, const Sampling &s, const SliceSummary &summary, const Slices &slices,
                        uint64_t key) {
    int token = token_of(summary.best);
    if (!needs_whole_row(&s, -1)) return token;

    /* min-p and top-k come down to a threshold on the value, and top-p to the mass allowed above a token. */
    float threshold = s.min_p > 0 ? summary.largest + logf(s.min_p) : -INFINITY;
    if (s.top_k > 0 && s.top_k < row.vocab) threshold = fmaxf(threshold, kth_largest(row, s.top_k));

    auto mass_from = [&](float from) {
        float mass = 0;
        row.for_each_from(from, [&](float value, int) { mass += __expf(value - summary.largest); });
        return block_sum(mass);
    };
    float allowed =
        s.top_p < 1 ? s.top_p * (threshold > -INFINITY ? mass_from(threshold) : summary.total) : 0;

    /* Test the winner, and while it is not kept, take the best of the likelier tokens. */
    uint64_t winners[2] = {slices.own[0].best, slices.own[1].best};
    for (;;) {
        float own = row.values[token];
        float from = fmaxf(next_above(own), threshold);
        if (!(own < summary.largest) || (own >= threshold && (s.top_p >= 1 || mass_from(from) < allowed)))
            return token;
        uint64_t best = best_from(row.values, row.vocab, key, from, winners);
        if (!best) return token;
        token = token_of(best);
    }
}

/* One pass over the row for each of the `count` likeliest tokens. */
DEVICE void top_logprobs(const Row &row, int count, float lse, TopLogprob *out) {
    float least = count ? row.bound_of_kth(count) : 0;
    uint64_t previous = UINT64_MAX;
    for (int i = 0; i < count; i++) {
        uint64_t best = 0;
        row.for_each_from(least, [&](float value, int token) {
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
    Slices slices(p.summaries + blockIdx.x * VOCAB_SLICES);
    SliceSummary summary = slices.merged();
    if (summary.best == NOT_FINITE_BEST) {
        if (threadIdx.x) return;
        p.scores[blockIdx.x] = {.token = NOT_FINITE};
        if (sample_row.samples) append_token(p, sample_row, NOT_FINITE);
        return;
    }

    /* Sample a token, or take the one in the history. */
    TokenLogprob score = {};
    if (sample_row.samples) {
        Sampling sampling = p.slots.slots[sample_row.slot].rules.sampling;
        Row adjusted = {.values = p.adjusted + (size_t)blockIdx.x * p.stride,
                        .vocab = vocab,
                        .largest = {slices.own[0].largest, slices.own[1].largest}};
        score.token =
            sample_token(adjusted, sampling, summary, slices, noise_key(sampling.seed, sample_row.position));
        if (threadIdx.x == 0) append_token(p, sample_row, score.token);
    } else {
        score.token = *history_entry(p, sample_row);
    }

    /* Its rank and logprob, and the top logprobs, all from the raw logits. */
    if (sample_row.top >= 0) {
        Row logits = {.values = p.logits + (size_t)blockIdx.x * p.stride,
                      .vocab = vocab,
                      .largest = {slices.own[0].raw_largest, slices.own[1].raw_largest}};
        float own = logits.values[score.token];
        float lse = summary.raw_largest + logf(summary.raw_total);
        logits.for_each_from(next_above(own), [&](float, int) { score.rank++; });
        score.rank = 1 + block_sum(score.rank);
        score.logprob = own - lse;
        top_logprobs(logits, sample_row.top, lse, p.top + (size_t)blockIdx.x * p.max_top);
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
