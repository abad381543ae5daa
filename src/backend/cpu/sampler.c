#include "backend/cpu/sampler.h"

#include <float.h>

#include "backend/mask_bits.h"
#include "backend/noise.h"
#include "base/memory.h"

/* The tokens still in the running. A gap is how far a logit lies below the largest, after temperature. */
typedef struct {
    float *gaps, *weights;
    int32_t *tokens;
    int count;
} Candidates;

size_t sampler_scratch_bytes(int vocab) { return (size_t)vocab * (2 * sizeof(float) + sizeof(int32_t)); }

/* `counts` is scratch for one number a token: 1 for any occurrence, and 1 more for each in the output. */
static void penalize(float *logits, const Slot *slot, int position, int32_t *counts) {
    const Sampling *sampling = &slot->sampling;
    if (sampling->repetition_penalty == 1 && sampling->presence_penalty == 0 &&
        sampling->frequency_penalty == 0)
        return;
    for (int i = 0; i < position; i++) counts[slot->history[i]] = 1;
    for (int i = slot->prompt_count; i < position; i++) counts[slot->history[i]]++;
    for (int i = 0; i < position; i++) {
        int token = slot->history[i], produced = counts[token] - 1;
        if (produced < 0) continue;
        counts[token] = 0;
        float logit = logits[token];
        logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
        if (produced > 0)
            logit = logit - sampling->frequency_penalty * (float)produced - sampling->presence_penalty;
        /* An extreme penalty must not make a token infinite, or as impossible as a masked one. */
        if (isfinite(logits[token])) logits[token] = fmaxf(fminf(logit, FLT_MAX), -FLT_MAX);
    }
}

static void adjust(float *logits, int vocab, const Slot *slot, int position, const uint32_t *mask) {
    if (mask)
        for (int token = 0; token < vocab; token++)
            if (!mask_allows(mask, token)) logits[token] = -INFINITY;
    for (int i = 0; i < slot->bias_count; i++) logits[slot->biases[i].token] += slot->biases[i].bias;
    if (position < slot->ban_until)
        for (int i = 0; i < slot->ban_count; i++) logits[slot->bans[i]] = -INFINITY;
}

void sampler_adjust(float *logits, int vocab, const Slot *slot, int position, const uint32_t *mask,
                    void *scratch) {
    adjust(logits, vocab, slot, position, mask);
    penalize(logits, slot, position, scratch);
}

static uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The bits of the largest gap that has fewer than `limit` smaller ones. Gaps are not negative, so their
 * bits sort as they do, and histograms of a few bits at a time find the edge without sorting. */
static uint32_t find_edge(const Candidates *candidates, int limit) {
    enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };
    uint32_t edge = 0;
    int below = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int histogram[DIGITS] = {0};
        for (int i = 0; i < candidates->count; i++) {
            uint32_t digit = (float_bits(candidates->gaps[i]) ^ edge) >> shift;
            if (digit < DIGITS) histogram[digit]++;
        }
        uint32_t digit = 0;
        while (digit < DIGITS - 1 && below + histogram[digit] < limit) below += histogram[digit++];
        edge |= digit << shift;
    }
    return edge;
}

static void keep_top_k(Candidates *candidates, int top_k) {
    uint32_t edge = find_edge(candidates, top_k);
    int kept = 0;
    for (int i = 0; i < candidates->count; i++) {
        float gap = candidates->gaps[i];
        candidates->gaps[kept] = gap;
        candidates->tokens[kept] = candidates->tokens[i];
        kept += float_bits(gap) <= edge;
    }
    candidates->count = kept;
}

/* At least gumbel_noise(key, token), without its logarithms: that is below -log u, and the leading zeros of
 * the random word bound u from below. */
static float noise_bound(uint64_t key, int token) {
    return 0.7F * (float)(__builtin_clzll(noise_bits(key, token) | 1) + 1);
}

/* The index of the winner among those whose gap is below `bound`. */
static int gumbel_argmax(const Candidates *candidates, uint64_t key, float bound) {
    int winner = 0;
    float best = -INFINITY;
    for (int i = 0; i < candidates->count; i++) {
        int token = candidates->tokens[i];
        if (noise_bound(key, token) - candidates->gaps[i] < best || candidates->gaps[i] >= bound) continue;
        float value = gumbel_noise(key, token) - candidates->gaps[i];
        if (value > best) {
            best = value;
            winner = i;
        }
    }
    return winner;
}

/* Several partial sums, because a compiler may not reorder a single one to vectorize it. */
static double weight_below(const Candidates *candidates, float bound) {
    enum { LANES = 16, PIECE = 32 * LANES };
    const float *gaps = candidates->gaps, *weights = candidates->weights;
    double total = 0;
    int i = 0;
    while (i + PIECE <= candidates->count) {
        float sums[LANES] = {0};
        for (int end = i + PIECE; i < end; i += LANES)
#pragma GCC unroll 1
            for (int lane = 0; lane < LANES; lane++) {
                float weight = weights[i + lane];
                sums[lane] += gaps[i + lane] < bound ? weight : 0;
            }
        for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    }
    for (; i < candidates->count; i++) total += gaps[i] < bound ? weights[i] : 0;
    return total;
}

/* A token's noise is fixed, so a winner that lies within top_p also wins among those that do, and the edge
 * need not be found. One outside rules out all that are no likelier, which halves the weight left on average.
 */
static int sample_top_p(const Kernels *kernels, Candidates *candidates, uint64_t key, float top_p) {
    for (int i = 0; i < candidates->count; i++) candidates->weights[i] = -candidates->gaps[i];
    kernels->exp_sum(candidates->weights, candidates->count, 0, candidates->weights);
    double limit = top_p * weight_below(candidates, INFINITY);
    float bound = INFINITY;
    for (;;) {
        int winner = gumbel_argmax(candidates, key, bound);
        bound = candidates->gaps[winner];
        if (bound == 0 || weight_below(candidates, bound) < limit) return winner;
    }
}

static int first_equal(const float *values, int count, float value) {
    for (int i = 0; i < count; i++)
        if (values[i] == value) return i;
    return 0;
}

/* Divides the scratch memory, with a copy of the logits in place of the gaps. */
static Candidates start_candidates(const float *logits, int vocab, void *scratch) {
    float *values = memcpy(scratch, logits, vocab * sizeof *logits);
    return (Candidates){.gaps = values, .weights = values + vocab, .tokens = (int32_t *)scratch + 2 * vocab};
}

static int choose(const Kernels *kernels, Candidates candidates, int vocab, const Sampling *sampling,
                  int position) {
    const float *values = candidates.gaps;
    float peak = kernels->largest(values, vocab);
    if (peak == -INFINITY) return 0;
    if (sampling->temperature == 0 || peak == INFINITY) return first_equal(values, vocab, peak);

    float widest = sampling->min_p > 0 ? -logf(sampling->min_p) : FLT_MAX;
    for (int token = 0; token < vocab; token++) {
        float gap = fabsf((peak - values[token]) / sampling->temperature);
        candidates.gaps[candidates.count] = gap;
        candidates.tokens[candidates.count] = token;
        candidates.count += gap <= widest;
    }
    if (sampling->top_k > 0 && sampling->top_k < candidates.count) keep_top_k(&candidates, sampling->top_k);
    uint64_t key = noise_key(sampling->seed, position);
    return candidates.tokens[sampling->top_p < 1 ? sample_top_p(kernels, &candidates, key, sampling->top_p)
                                                 : gumbel_argmax(&candidates, key, INFINITY)];
}

int sampler_sample(const Kernels *kernels, const float *logits, int vocab, const Slot *slot, int position,
                   const uint32_t *mask, void *scratch) {
    Candidates candidates = start_candidates(logits, vocab, scratch);
    sampler_adjust(candidates.gaps, vocab, slot, position, mask, candidates.tokens);
    return choose(kernels, candidates, vocab, &slot->sampling, position);
}

static Sampling bare_sampling(const Slot *slot) {
    return (Sampling){.seed = slot->sampling.seed, .temperature = slot->sampling.temperature, .top_p = 1};
}

int sampler_draft(const Kernels *kernels, const float *logits, int vocab, const Slot *slot, int position,
                  void *scratch) {
    Sampling bare = bare_sampling(slot);
    return choose(kernels, start_candidates(logits, vocab, scratch), vocab, &bare, position);
}

Nominee sampler_nominate(const Kernels *kernels, const float *logits, int vocab, const Slot *slot,
                         int position, const uint32_t *mask, bool drafts, void *scratch) {
    Candidates candidates = start_candidates(logits, vocab, scratch);
    if (!drafts) sampler_adjust(candidates.gaps, vocab, slot, position, mask, candidates.tokens);
    /* Choosing overwrites the logits, and only top-p needs the weights. */
    const float *adjusted = memcpy(candidates.weights, candidates.gaps, vocab * sizeof *logits);
    Sampling bare = bare_sampling(slot);
    int token = choose(kernels, candidates, vocab, &bare, position);
    return (Nominee){(float)token, isnan(adjusted[token]) ? -INFINITY : adjusted[token]};
}

int sampler_elect(const Nominee *nominees, int count, const Slot *slot, int position) {
    float gaps[MAX_RANKS], temperature = slot->sampling.temperature;
    int32_t tokens[MAX_RANKS];
    CHECK(count > 0 && count <= MAX_RANKS);
    Nominee best = nominees[0];
    for (int i = 1; i < count; i++)
        if (nominees[i].logit > best.logit) best = nominees[i];
    if (temperature == 0 || isinf(best.logit)) return (int)best.token;
    for (int i = 0; i < count; i++) {
        gaps[i] = fabsf((best.logit - nominees[i].logit) / temperature);
        tokens[i] = (int32_t)nominees[i].token;
    }
    Candidates candidates = {.gaps = gaps, .tokens = tokens, .count = count};
    return tokens[gumbel_argmax(&candidates, noise_key(slot->sampling.seed, position), INFINITY)];
}

/* In pieces, since a float sum of a whole vocabulary would lose its many small terms. */
static float log_total(const Kernels *kernels, const float *logits, int vocab, float peak) {
    enum { PIECE = 512 };
    float unused[PIECE];
    double total = 0;
    for (int first = 0; first < vocab; first += PIECE)
        total += kernels->exp_sum(logits + first, MIN(PIECE, vocab - first), peak, unused);
    return (float)log(total);
}

/* An insertion sort: few tokens displace one of the best so far. Leaves logits in `logprob`. */
static void list_likeliest(const float *logits, int vocab, int top, TopLogprob *best) {
    int count = 0;
    for (int token = 0; token < vocab; token++) {
        if (count == top && !(logits[token] > best[top - 1].logprob)) continue;
        float logit = isnan(logits[token]) ? -INFINITY : logits[token];
        int at = count < top ? count++ : top - 1;
        for (; at > 0 && logit > best[at - 1].logprob; at--) best[at] = best[at - 1];
        best[at] = (TopLogprob){token, logit};
    }
    for (; count < top; count++) best[count] = (TopLogprob){0, -INFINITY};
}

TokenLogprob sampler_score(const Kernels *kernels, const float *logits, int vocab, int token, int top,
                           TopLogprob *alternatives) {
    float peak = kernels->largest(logits, vocab), offset = log_total(kernels, logits, vocab, peak);
    int larger = 0;
    for (int i = 0; i < vocab; i++) larger += logits[i] > logits[token];
    if (top > 0) list_likeliest(logits, vocab, top, alternatives);
    for (int i = 0; i < top; i++) alternatives[i].logprob = alternatives[i].logprob - peak - offset;
    return (TokenLogprob){token, logits[token] - peak - offset, 1 + larger};
}
