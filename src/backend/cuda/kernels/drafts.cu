#include "backend/cuda/kernels/drafts.h"

#include "backend/cuda/kernels/candidate.cuh"
#include "backend/noise.h"

/* The spare slot is never admitted, and counts as one token long. */
DEVICE int length_of(const Slots &s, int slot) { return max(1, s.slots[slot].length); }
DEVICE int32_t *history_of(const Slots &s, int slot) { return s.history + (size_t)slot * s.history_stride; }

static __global__ void add_lengths(const Slots s, const Verifying p) {
    enter_kernel();
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < p.tile_count) p.tiles[i].position += length_of(s, p.tiles[i].slot);
    if (i >= p.row_count) return;
    int length = length_of(s, p.rows[i].slot);
    p.rows[i].position += length, p.draws[i].position += length;
}

void launch_add_lengths(const Gpu *gpu, const Slots *slots, const Verifying *p) {
    launch(gpu, add_lengths, CEIL_DIV(MAX(p->row_count, p->tile_count), 256), 256, 0, *slots, *p);
}

/* A warp for each drafter, and a lane for each of its draws. */
static __global__ void accept(const Drafting p, Score *scores) {
    enter_kernel();
    Drafter own = p.drafters[blockIdx.x];
    int lane = threadIdx.x, length = length_of(p.slots, own.slot);
    int32_t *place = history_of(p.slots, own.slot) + length + lane;
    int token = lane < own.draws ? scores[own.draw + lane].token : 0;
    int accepted = __ffs(__ballot_sync(ALL_LANES, own.padding || lane >= own.draws - 1 || token != *place));
    if (lane == 0) p.last_rows[blockIdx.x] = own.row + accepted - 1;
    if (own.padding || lane >= own.draws) return;
    if (lane >= accepted) {
        scores[own.draw + lane].token = REJECTED;
        return;
    }
    *place = token;
    atomicAdd(p.slots.marks + (size_t)own.slot * p.slots.vocab + token, MARK_ONE_OUTPUT);
    if (lane == 0) p.slots.slots[own.slot].length = length + accepted;
}

void launch_accept(const Gpu *gpu, const Drafting *p, Score *scores) {
    launch(gpu, accept, p->count, 32, 0, *p, scores);
}

static __global__ __launch_bounds__(1024) void look_up_drafts(const Drafting p) {
    enter_kernel();
    Drafter own = p.drafters[blockIdx.x];
    int32_t *history = history_of(p.slots, own.slot);
    int length = length_of(p.slots, own.slot), j = threadIdx.x;
    uint64_t best = 0;
    for (int end = threadIdx.x; end < length; end += blockDim.x) {
        int alike = 0;
        while (alike < min(p.ngram_max, end) && history[end - 1 - alike] == history[length - 1 - alike])
            alike++;
        best = Max()(best, candidate(alike, end));
    }
    best = block_best(best);
    if (j >= p.drafts) return;
    int end = token_of(best);
    p.out[own.entry * p.drafts + j] = history[length + j] =
        from_ordered(best >> 32) < p.ngram_min ? NO_DRAFT : history[end + j % (length - end)];
}

void launch_look_up_drafts(const Gpu *gpu, const Drafting *p) {
    launch(gpu, look_up_drafts, p->count, 1024, 0, *p);
}

/* The grid is (slices, drafters). */
static __global__ __launch_bounds__(1024) void search_slices(const Drafting p, const Sample sample, int first,
                                                             int index) {
    enter_kernel();
    int slot = p.drafters[first + blockIdx.y].slot;
    const Sampling &s = p.slots.slots[slot].sampling;
    const float *logits = sample.logits + (size_t)blockIdx.y * sample.stride;
    uint64_t key = noise_key(s.seed, length_of(p.slots, slot) + index), best = 0;
    for (int token = sample.first_token + blockIdx.x * blockDim.x + threadIdx.x; token < sample.end_token;
         token += gridDim.x * blockDim.x)
        best =
            Max()(best, candidate(s.temperature > 0 ? logits[token] / s.temperature + gumbel_noise(key, token)
                                                    : logits[token],
                                  token));
    best = block_best(best);
    if (threadIdx.x == 0) sample.summaries[blockIdx.y * VOCAB_SLICES + blockIdx.x].best = best;
}

static __global__ void write_drafts(const Drafting p, const SliceSummary *summaries, int first, int index) {
    enter_kernel();
    int i = first + blockIdx.x,
        draft = token_of(block_best(summaries[blockIdx.x * VOCAB_SLICES + threadIdx.x].best));
    Drafter own = p.drafters[i];
    int position = length_of(p.slots, own.slot) + index;
    for (int tile = threadIdx.x; tile < p.tiles_each; tile += blockDim.x)
        p.tiles[i * p.tiles_each + tile].position = position - 1;
    if (threadIdx.x) return;
    p.rows[i].position = position - 1;
    p.out[own.entry * p.drafts + index] = history_of(p.slots, own.slot)[position] = draft;
}

void launch_search_drafts(const Gpu *gpu, const Drafting *p, const Sample *sample, int first, int count,
                          int index) {
    launch(gpu, search_slices, dim3(VOCAB_SLICES, count), 1024, 0, *p, *sample, first, index);
}

void launch_write_drafts(const Gpu *gpu, const Drafting *p, const Sample *sample, int first, int count,
                         int index) {
    launch(gpu, write_drafts, count, VOCAB_SLICES, 0, *p, sample->summaries, first, index);
}

/* The grid is (rows, the two halves). Two RMS norms in a row need only one pass, for two sums of squares. */
static __global__ __launch_bounds__(1024) void eh_proj_rows(const EhProjRows p) {
    enter_kernel();
    const float *x = (blockIdx.y ? p.states : p.embedded) + (size_t)blockIdx.x * p.hidden;
    const float *before = blockIdx.y && p.first_norm.kind != NORM_NONE ? p.first_norm.weight : nullptr;
    Norm norm = blockIdx.y ? p.state_norm : p.embed_norm;
    auto weighted = [&](int i) { return before ? x[i] * before[i] : x[i]; };
    float squares = 0, weighted_squares = 0;
    for (int i = threadIdx.x; i < p.hidden; i += blockDim.x)
        squares += x[i] * x[i], weighted_squares += weighted(i) * weighted(i);
    float factor = before ? rsqrtf(block_sum(squares) / p.hidden + p.first_norm.eps) : 1;
    factor *= rsqrtf(factor * factor * block_sum(weighted_squares) / p.hidden + norm.eps);
    for (int i = threadIdx.x; i < p.hidden; i += blockDim.x)
        p.out[((size_t)blockIdx.x * 2 + blockIdx.y) * p.hidden + i] =
            narrow(factor * weighted(i) * norm.weight[i]);
}

void launch_eh_proj(const Gpu *gpu, const EhProjRows *p) {
    launch(gpu, eh_proj_rows, dim3(p->count, 2), 1024, 0, *p);
}
