/* A token's score is what the sampler compares: its adjusted logit, plus its noise unless top-k is on. Scores
 * rise with the logit, so bounds of the one give bounds of the other. A token whose upper bound is below k
 * other tokens' lower bounds is not among the best k, whichever of its two logits the sampler sees. Nothing
 * is read before the PDL waits. */
#include "backend/cuda/kernels/sampling/screen.h"

#include "backend/cuda/kernels/sampling/summary.cuh"
#include "backend/cuda/kernels/weights/dequantize.cuh"

/* Likely tokens are often neighbours. So that they spread over the blocks, the slices take turns at runs of a
 * warp's tokens. */
constexpr int RUN = WARP_THREADS;
constexpr int TOKEN_STEP = (int)VOCAB_SLICES * SUMMARIZE_THREADS; /* between a thread's tokens */

DEVICE int first_own_token() {
    return (threadIdx.x / RUN * VOCAB_SLICES + blockIdx.x) * RUN + threadIdx.x % RUN;
}

DEVICE int best_tokens_needed(const Sampling &s) { return s.temperature > 0 ? max(s.top_k, 1) : 1; }

/* The whole block calls it. The GEMV multiplies subnormal codes, whose products have an absolute error. The
 * constant covers that where x is tiny. */
DEVICE float input_norm(const Bf16 *x, int k) {
    float squares = 0;
    for (int col = 8 * threadIdx.x; col < k; col += 8 * SUMMARIZE_THREADS) {
        uint4 values = *(const uint4 *)(x + col);
        for (uint32_t pair : {values.x, values.y, values.z, values.w})
            squares += low_half(pair) * low_half(pair) + high_half(pair) * high_half(pair);
    }
    return sqrtf(block_sum(squares)) + 0x1p-6F;
}

static __global__ void __launch_bounds__(SUMMARIZE_THREADS) bound_scores(const Screen p) {
    pdl_launch_and_wait();
    SampleRow sample_row = p.sample_rows[blockIdx.y];
    if (!sample_row.samples) return;
    const GpuSlot &slot = p.slots.slots[sample_row.slot];
    const TokenRules rules = slot.rules;
    const float *logits = p.logits + (size_t)blockIdx.y * p.stride;
    float *upper_bounds = p.upper_bounds + (size_t)blockIdx.y * p.stride;
    uint64_t key = noise_key(rules.sampling.seed, sample_row.position);
    bool noisy = rules.sampling.temperature > 0 && rules.sampling.top_k <= 0;
    float factor = input_norm(p.x + (size_t)blockIdx.y * p.head.k, p.head.k) * fabsf(p.scale);

    uint64_t best = 0;
#pragma unroll 1
    for (int begin = 0; begin < p.tokens; begin += SUMMARIZE_BATCH * TOKEN_STEP) {
        auto own = [&](int i) { return begin + i * TOKEN_STEP + first_own_token(); };
        float values[SUMMARIZE_BATCH];
        float margins[SUMMARIZE_BATCH];
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++) {
            values[i] = own(i) < p.tokens ? logits[own(i)] : -INFINITY;
            margins[i] = own(i) < p.tokens ? p.head.errors[own(i)] * factor : 0;
        }

        /* Both bounds. What is not finite must be computed again, so that the sampler reports it. */
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++) {
            if (own(i) >= p.tokens) continue;
            int token = p.first_token + own(i);
            TokenAdjustment adjust(p.slots, p.masks, sample_row, rules, slot.biases, token);
            bool finite = isfinite(values[i] + margins[i]);
            float upper = finite ? adjust(values[i] + margins[i]) : INFINITY;
            upper_bounds[own(i)] = noisy && upper > -INFINITY ? upper + noise_bound(key, token) : upper;
            values[i] = finite ? adjust(values[i] - margins[i]) : -INFINITY;
        }

        /* The slice's best lower bound. */
        if (noisy) {
            best = best_with_noise(values, p.first_token + own(0), TOKEN_STEP, key, best);
        } else {
#pragma unroll
            for (float value : values) best = Max()(best, candidate(value, 0));
        }
    }
    best = block_argmax(best);
    if (threadIdx.x == 0) p.lower_bounds[blockIdx.y * VOCAB_SLICES + blockIdx.x] = best >> 32;
}

/* A warp's product of x and one row. A tile has 32 pieces of 16 bytes with that row and its neighbour, one
 * for each lane: piece t of an mma's step. */
DEVICE float exact_logit(const ScreenedHead &head, int row, const Bf16 *x) {
    using L = Layout<CODE_BF16>;
    int step = threadIdx.x % 32 / 4;
    int t = threadIdx.x % 4;
    int col_blocks = head.k / TILE_COLS;
    int pair = row % TILE_ROWS / 2;
    const uint8_t *tiles = head.exact.tiles + (size_t)(row / TILE_ROWS) * col_blocks * L::CODE_BYTES;
    const uint4 *pieces = (const uint4 *)(tiles + pair / 8 * L::STRIP_BYTES) + step * 32 + pair % 8 * 4 + t;
    const uint32_t *inputs = (const uint32_t *)x + step * 8 + t;
    float sum = 0;
#pragma unroll 16
    for (int block = 0; block < col_blocks; block++) {
        uint4 piece = pieces[block * (L::CODE_BYTES / sizeof(uint4))];
        uint32_t weights[2] = {row % 2 ? piece.y : piece.x, row % 2 ? piece.w : piece.z};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t input = inputs[block * (TILE_COLS / 2) + 4 * i];
            sum += low_half(weights[i]) * low_half(input) + high_half(weights[i]) * high_half(input);
        }
    }
    return warp_reduce(sum, Add());
}

static __global__ void __launch_bounds__(SUMMARIZE_THREADS) refine_logits(const Screen p) {
    __shared__ int candidates[SUMMARIZE_BATCH * SUMMARIZE_THREADS];
    __shared__ int count;
    pdl_launch_and_wait();
    SampleRow sample_row = p.sample_rows[blockIdx.y];
    if (!sample_row.samples) return;
    const float *upper_bounds = p.upper_bounds + (size_t)blockIdx.y * p.stride;
    const uint32_t *lower_bounds = p.lower_bounds + blockIdx.y * VOCAB_SLICES + threadIdx.x % 32;
    uint32_t threshold = bound_of_kth_key({lower_bounds[0], lower_bounds[32]},
                                          best_tokens_needed(p.slots.slots[sample_row.slot].rules.sampling));
#pragma unroll 1
    for (int begin = 0; begin < p.tokens; begin += SUMMARIZE_BATCH * TOKEN_STEP) {
        /* List the tokens that have a chance. */
        auto own = [&](int i) { return begin + i * TOKEN_STEP + first_own_token(); };
        float bounds[SUMMARIZE_BATCH];
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++)
            bounds[i] = own(i) < p.tokens ? upper_bounds[own(i)] : -INFINITY;
        __syncthreads(); /* no warp still reads the last list */
        if (threadIdx.x == 0) count = 0;
        __syncthreads(); /* it is empty */
#pragma unroll
        for (int i = 0; i < SUMMARIZE_BATCH; i++)
            if (bounds[i] > -INFINITY && ordered_bits(bounds[i]) >= threshold)
                candidates[atomicAdd(&count, 1)] = own(i);
        __syncthreads(); /* it is complete */

        /* The warps take them in turn. */
        for (int i = threadIdx.x / 32; i < count; i += SUMMARIZE_THREADS / 32) {
            float logit = p.scale * exact_logit(p.head, candidates[i], p.x + (size_t)blockIdx.y * p.head.k);
            if (threadIdx.x % 32 == 0) p.logits[(size_t)blockIdx.y * p.stride + candidates[i]] = logit;
        }
    }
}

void launch_bound_scores(const Launch *launch, const Screen *p) { launch_kernel<bound_scores>(launch, *p); }
void launch_refine_logits(const Launch *launch, const Screen *p) { launch_kernel<refine_logits>(launch, *p); }
