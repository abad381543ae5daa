#include "backend/cuda/kernels/sampling/drafts.h"

#include "backend/cuda/kernels/sampling/argmax.cuh"

/* The spare slot is never admitted, and counts as one token long. */
DEVICE int length_of(const GpuSlots &s, int slot) { return max(1, s.slots[slot].length); }
DEVICE int32_t *history_of(const GpuSlots &s, int slot) {
    return s.history + (size_t)slot * s.history_stride;
}

static __global__ void add_lengths(const AddLengths p) {
    const GpuSlots &s = p.slots;
    pdl_launch_and_wait();
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < p.tile_count) p.tiles[i].position += length_of(s, p.tiles[i].slot);
    if (i >= p.row_count) return;
    int length = length_of(s, p.rows[i].slot);
    p.rows[i].position += length;
    p.sample_rows[i].position += length;
}

void launch_add_lengths(const Launch *launch, const AddLengths *p) { launch_kernel<add_lengths>(launch, *p); }

/* A warp for each drafter, and a lane for each of its samples. */
static __global__ void accept_drafts(const __grid_constant__ Drafting p) {
    pdl_launch_and_wait();
    Drafter own = p.drafters[blockIdx.x];
    int lane = threadIdx.x;
    int length = length_of(p.slots, own.slot);
    int32_t *history_entry = history_of(p.slots, own.slot) + length + lane;
    int token = lane < own.samples ? p.scores[own.sample + lane].token : 0;
    if (p.rules.forces && own.verifies && lane < min(own.samples, p.drafts)) {
        uint64_t seed = p.slots.slots[own.slot].rules.sampling.seed;
        token = forced_token(&p.rules, lane, seed, length + lane, token, *history_entry);
        p.scores[own.sample + lane].token = token;
    }

    /* Samples count up to and including the first that differs from its draft. */
    bool stops = own.padding || lane >= own.samples - 1 || token != *history_entry;
    int accepted = __ffs(__ballot_sync(ALL_LANES, stops));
    if (lane == 0) p.last_rows[blockIdx.x] = own.row + accepted - 1;
    if (own.padding || lane >= own.samples) return;
    if (lane >= accepted) {
        p.scores[own.sample + lane].token = REJECTED;
        return;
    }

    /* Append the accepted ones. */
    token = max(token, 0); /* after NOT_FINITE, the host ends the sequence */
    *history_entry = token;
    atomicAdd(p.slots.token_states + (size_t)own.slot * p.slots.vocab + token, TOKEN_ONE_USE);
    if (lane == 0) p.slots.slots[own.slot].length = length + accepted;
}

void launch_accept_drafts(const Launch *launch, const Drafting *p) {
    launch_kernel<accept_drafts>(launch, *p);
}

/* The longest match among this thread's ends, and the latest of those: its length, and then its end. Few ends
 * match even in their last token, so the time goes to fetching that, which is done for several at once. */
DEVICE uint64_t find_own_match(const int32_t *history, int length, int most) {
    enum { AT_ONCE = 8 };
    int threads = blockDim.x;
    int last = history[length - 1];
    int best_length = 0;
    int best_end = 0;
    for (int top = length - 1 - (int)threadIdx.x; top > 0 && best_length < most; top -= AT_ONCE * threads) {
        int tokens[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int end = top - i * threads;
            tokens[i] = end > 0 ? history[end - 1] : NO_DRAFT;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int end = top - i * threads;
            int alike = tokens[i] == last ? match_length(history, end, length, most) : 0;
            if (alike <= best_length) continue;
            best_length = alike;
            best_end = end;
        }
    }
    return (uint64_t)best_length << 32 | (uint32_t)best_end;
}

static __global__ void __launch_bounds__(1024) look_up_drafts(const __grid_constant__ Drafting p) {
    pdl_launch_and_wait();
    Drafter own = p.drafters[blockIdx.x];
    if (own.padding) return;
    int32_t *history = history_of(p.slots, own.slot);
    int length = length_of(p.slots, own.slot);
    Match match = {};
    if (own.mtp_drafts < p.drafts) {
        uint64_t best = block_argmax(find_own_match(history, length, p.rules.ngram_max));
        match.end = (int32_t)(uint32_t)best;
        match.length = (int32_t)(best >> 32);
        match.drafts = match_drafts(&p.rules, match.length, p.drafts);
    }

    /* The first warp has a lane for each draft. */
    int j = threadIdx.x;
    if (j >= WARP_THREADS) return;
    int offered = match_draft(match, history, length, j);
    int draft = j < own.mtp_drafts ? history[length + j] : offered;
    bool agrees = __all_sync(ALL_LANES, draft == offered);
    if (j >= p.drafts) return;
    if (j >= own.mtp_drafts && !agrees) draft = NO_DRAFT;
    history[length + j] = draft;
    p.out[own.entry].tokens[j] = draft;
    p.out[own.entry].looked_up[j] = offered;
    if (j == 0) p.out[own.entry].match_length = match.length;
}

void launch_look_up_drafts(const Launch *launch, const Drafting *p) {
    launch_kernel<look_up_drafts>(launch, *p);
}

/* The grid is (slices, drafters). */
static __global__ void __launch_bounds__(1024) summarize_draft_logits(const DraftSampler sample) {
    const Drafting &p = sample.drafting;
    pdl_launch_and_wait();
    int slot = p.drafters[sample.first + blockIdx.y].slot;
    const Sampling &s = p.slots.slots[slot].rules.sampling;
    const float *logits = sample.logits + (size_t)blockIdx.y * sample.stride;
    uint64_t key = noise_key(s.seed, length_of(p.slots, slot) + sample.index);
    uint64_t best = 0;
    for (int token = sample.first_token + blockIdx.x * blockDim.x + threadIdx.x; token < sample.end_token;
         token += gridDim.x * blockDim.x) {
        float value =
            s.temperature > 0 ? logits[token] / s.temperature + gumbel_noise(key, token) : logits[token];
        best = Max()(best, candidate(value, token));
    }
    best = block_argmax(best);
    if (threadIdx.x == 0) sample.summaries[blockIdx.y * VOCAB_SLICES + blockIdx.x].best = best;
}

static __global__ void sample_drafts(const DraftSampler sample) {
    const Drafting &p = sample.drafting;
    int index = sample.index;
    pdl_launch_and_wait();
    int i = sample.first + blockIdx.x;
    int draft = token_of(block_argmax(sample.summaries[blockIdx.x * VOCAB_SLICES + threadIdx.x].best));
    Drafter own = p.drafters[i];
    int position = length_of(p.slots, own.slot) + index;
    for (int tile = threadIdx.x; tile < sample.tiles_each; tile += blockDim.x)
        sample.tiles[i * sample.tiles_each + tile].position = position - 1;
    if (threadIdx.x) return;
    sample.rows[i].position = position - 1;
    history_of(p.slots, own.slot)[position] = draft;
}

void launch_summarize_draft_logits(const Launch *launch, const DraftSampler *p) {
    launch_kernel<summarize_draft_logits>(launch, *p);
}

void launch_sample_drafts(const Launch *launch, const DraftSampler *p) {
    launch_kernel<sample_drafts>(launch, *p);
}
