/* The draw is the largest logit + noise among the kept tokens. Noise is costly, so many blocks first find the
 * winner among all tokens. Usually it is kept, which one pass confirms. If not, all that are kept are
 * likelier than it, and the search repeats among those, in the few slices whose winners fall out. Nothing is
 * sorted. */
#include <cfloat>

#include "backend/cuda/kernels/candidate.cuh"
#include "backend/cuda/kernels/sample.h"
#include "backend/noise.h"

DEVICE float adjust(const Sample &p, const Draw &draw, const Slot &slot, int token, float logit) {
    const Sampling &s = slot.sampling;
    uint32_t mark = p.slots.marks[(size_t)draw.slot * p.slots.vocab + token];
    const int32_t *next = p.slots.history + (size_t)draw.slot * p.slots.history_stride + draw.position;
#pragma unroll 1
    for (int i = -draw.drafted; i < 0; i++) mark += next[i] == token ? MARK_ONE_OUTPUT : 0;
    uint32_t uses = mark / MARK_ONE_OUTPUT;
    if (draw.mask >= 0 &&
        !(p.masks[(size_t)draw.mask * CEIL_DIV(p.slots.vocab, 32) + token / 32] >> token % 32 & 1))
        return -INFINITY;
    if (isnan(logit) || (mark & MARK_BANNED && draw.position < slot.ban_until)) return -INFINITY;
    if (mark & MARK_BIAS) logit += slot.biases[(mark & MARK_BIAS) - 1];
    if (mark >= MARK_IN_PROMPT)
        logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    if (uses) logit -= s.frequency_penalty * uses + s.presence_penalty;
    return fminf(fmaxf(s.temperature > 0 ? logit / s.temperature : logit, -FLT_MAX), FLT_MAX);
}

/* The grid is (slices, draws). */
static __global__ __launch_bounds__(512) void summarize_slices(const Sample p) {
    enter_kernel();
    Draw draw = p.draws[blockIdx.y];
    const Slot &slot = p.slots.slots[draw.slot];
    const float *logits = p.logits + (size_t)blockIdx.y * p.stride;
    float *adjusted = p.adjusted + (size_t)blockIdx.y * p.stride;
    int length = CEIL_DIV(p.slots.vocab, VOCAB_SLICES);
    int begin = max(p.first_token, blockIdx.x * length) + threadIdx.x,
        end = min(p.end_token, (blockIdx.x + 1) * length);
    uint64_t key = noise_key(slot.sampling.seed, draw.position);

    SliceSummary s = {0, -FLT_MAX, 0, -FLT_MAX, 0};
#pragma unroll 2
    for (int token = begin; token < end; token += blockDim.x) {
        s.raw_largest = fmaxf(s.raw_largest, logits[token]);
        if (!draw.samples) continue;
        float value = adjusted[token] = adjust(p, draw, slot, token, logits[token]);
        s.largest = fmaxf(s.largest, value);
        s.best =
            Max()(s.best,
                  candidate(slot.sampling.temperature > 0 ? value + gumbel_noise(key, token) : value, token));
    }
    s.best = block_best(s.best);
    s.raw_largest = block_reduce(s.raw_largest, Max(), -INFINITY);
    s.largest = block_reduce(s.largest, Max(), -INFINITY);
    for (int token = begin; token < end; token += blockDim.x) {
        s.raw_total += __expf(logits[token] - s.raw_largest);
        if (draw.samples) s.total += __expf(adjusted[token] - s.largest);
    }
    s.raw_total = block_sum(s.raw_total), s.total = block_sum(s.total);
    if (threadIdx.x == 0) p.summaries[blockIdx.y * VOCAB_SLICES + blockIdx.x] = s;
}

/* Every warp works it out for itself. */
DEVICE SliceSummary join_slices(const SliceSummary *slices) {
    static_assert(VOCAB_SLICES == 64);
    SliceSummary a = slices[threadIdx.x % 32], b = slices[32 + threadIdx.x % 32], s;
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
template <typename Visit> DEVICE void each_token(const float *row, int vocab, Visit visit) {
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

/* The k-th largest value, found a byte of its bits at a time. */
DEVICE float kth_largest(const float *row, int vocab, int k) {
    __shared__ int counts[256];
    uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        __syncthreads();
        if (threadIdx.x < 256) counts[threadIdx.x] = 0;
        __syncthreads();
        each_token(row, vocab, [&](float value, int) {
            uint32_t key = ordered(value) >> shift;
            if (key >> 8 == prefix) atomicAdd(counts + key % 256, 1);
        });
        __syncthreads();
        int digit = 255;
        for (; digit > 0 && counts[digit] < k; digit--) k -= counts[digit];
        prefix = prefix << 8 | digit;
    }
    return from_ordered(prefix);
}

/* The best draw among the values from `from` up, or 0. Each warp keeps the slices' winners, two to a lane. */
DEVICE uint64_t best_from(const float *row, int vocab, uint64_t key, uint32_t from, uint64_t (&winners)[2]) {
    int length = CEIL_DIV(vocab, VOCAB_SLICES);
    for (;;) {
        uint64_t top = warp_reduce(Max()(winners[0], winners[1]), Max()), best = 0;
        if (!top || ordered(row[token_of(top)]) >= from) return top;
        int first = token_of(top) / length * length;
        for (int token = first + threadIdx.x; token < min(vocab, first + length); token += blockDim.x)
            if (ordered(row[token]) >= from)
                best = Max()(best, candidate(row[token] + gumbel_noise(key, token), token));
        best = block_best(best);
#pragma unroll
        for (uint64_t &winner : winners)
            if (winner == top) winner = best;
    }
}

DEVICE int draw_token(const float *row, int vocab, const Sampling &s, const SliceSummary &summary,
                      const SliceSummary *slices, uint64_t key) {
    int token = token_of(summary.best);
    if (!needs_whole_row(&s, -1)) return token;
    float least = s.min_p > 0 ? summary.largest + logf(s.min_p) : -INFINITY;
    if (s.top_k > 0 && s.top_k < vocab) least = fmaxf(least, kth_largest(row, vocab, s.top_k));

    auto mass_from = [&](uint32_t from) {
        float mass = 0;
        each_token(row, vocab, [&](float value, int) {
            mass += ordered(value) >= from ? __expf(value - summary.largest) : 0;
        });
        return block_sum(mass);
    };
    float allowed =
        s.top_p < 1 ? s.top_p * (least > -INFINITY ? mass_from(ordered(least)) : summary.total) : 0;
    uint64_t winners[2] = {slices[threadIdx.x % 32].best, slices[32 + threadIdx.x % 32].best};
    for (;;) {
        float own = row[token];
        uint32_t from = max(ordered(own) + 1, ordered(least));
        if (!(own < summary.largest) || (own >= least && (s.top_p >= 1 || mass_from(from) < allowed)))
            return token;
        uint64_t best = best_from(row, vocab, key, from, winners);
        if (!best) return token;
        token = token_of(best);
    }
}

DEVICE void list_alternatives(const float *row, int vocab, int count, float log_total, Alternative *out) {
    uint64_t previous = UINT64_MAX;
    for (int i = 0; i < count; i++) {
        uint64_t best = 0;
        each_token(row, vocab, [&](float value, int token) {
            uint64_t own = candidate(value, token);
            if (own < previous) best = Max()(best, own);
        });
        previous = block_best(best);
        if (threadIdx.x == 0)
            out[i] = previous ? Alternative{token_of(previous), from_ordered(previous >> 32) - log_total}
                              : Alternative{0, -INFINITY};
    }
}

/* A block for each draw. */
static __global__ __launch_bounds__(1024) void finish_draws(const Sample p) {
    enter_kernel();
    Draw draw = p.draws[blockIdx.x];
    int vocab = p.slots.vocab;
    const SliceSummary *slices = p.summaries + blockIdx.x * VOCAB_SLICES;
    SliceSummary summary = join_slices(slices);
    int32_t *place = p.slots.history + (size_t)draw.slot * p.slots.history_stride + draw.position;
    Score score = {};
    if (draw.samples) {
        Sampling sampling = p.slots.slots[draw.slot].sampling;
        score.token = draw_token(p.adjusted + (size_t)blockIdx.x * p.stride, vocab, sampling, summary, slices,
                                 noise_key(sampling.seed, draw.position));
        if (threadIdx.x == 0 && p.appends) {
            *place = score.token;
            p.slots.marks[(size_t)draw.slot * vocab + score.token] += MARK_ONE_OUTPUT;
        }
    } else {
        score.token = *place;
    }
    if (draw.top >= 0) {
        const float *logits = p.logits + (size_t)blockIdx.x * p.stride;
        float own = logits[score.token], log_total = summary.raw_largest + logf(summary.raw_total);
        each_token(logits, vocab, [&](float value, int) { score.rank += value > own; });
        score.rank = 1 + block_sum(score.rank), score.logprob = own - log_total;
        list_alternatives(logits, vocab, draw.top, log_total, p.top + (size_t)blockIdx.x * p.max_top);
    }
    if (threadIdx.x == 0) p.scores[blockIdx.x] = score;
}

void launch_summarize(const Gpu *gpu, const Sample *p) {
    launch(gpu, summarize_slices, dim3(VOCAB_SLICES, p->count), 512, 0, *p);
}

void launch_finish_draws(const Gpu *gpu, const Sample *p) {
    launch(gpu, finish_draws, p->count, 1024, 0, *p);
}

/* The grid is (stretches of tokens, rows, ranks). */
static __global__ void join_logits(const __grid_constant__ LogitShares p, float *logits, int stride) {
    enter_kernel();
    int own = blockIdx.x * blockDim.x + threadIdx.x, token = p.first_tokens[blockIdx.z] + own;
    if (token < p.first_tokens[blockIdx.z + 1])
        logits[(size_t)blockIdx.y * stride + token] =
            p.values[((size_t)blockIdx.z * p.count + blockIdx.y) * p.stride + own];
}

void launch_join_logits(const Gpu *gpu, const LogitShares *p, const Sample *sample) {
    launch(gpu, join_logits, dim3(CEIL_DIV(p->stride, 1024), p->count, p->ranks), 1024, 0, *p,
           (float *)sample->logits, sample->stride);
}
