/* The fix-up of split-K and stream-K: one warp adds the partial sums of the warps that had the other columns
 * of its strips, in a fixed order.
 *
 * The workspace is an array of partials, each the accumulators of one warp. An unwritten value holds a
 * sentinel, so the adding warp polls the values themselves: a flag would cost two more trips to memory. Only
 * the tokens that exist are passed. */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/gemm/gemm.h"

/* No sum has all bits set. */
constexpr uint32_t SENTINEL = 0xFFFFFFFF;

/* A poll is a trip to L2, of about half a microsecond. Counting them delays the next less than a clock would.
 */
constexpr uint32_t POLLS_PER_PERIOD = 1 << 23;

DEVICE void give_up(const SpinGuard &guard) {
    *(volatile uint32_t *)guard.fault = SPIN_FAULT_SPLIT_K;
    __threadfence_system();
    __trap();
}

/* The lane's first vector of a partial, which is [VECTORS][lane]. */
template <int VECTORS> DEVICE uint4 *find_partial(float *workspace, int partial) {
    return (uint4 *)workspace + (size_t)partial * VECTORS * 32 + threadIdx.x % 32;
}

template <int STRIPS, int TILES>
DEVICE void publish_partial_sums(float *workspace, int partial, int tokens,
                                 const float (&acc)[STRIPS][TILES][4]) {
    uint4 *to = find_partial<STRIPS * TILES>(workspace, partial);
#pragma unroll
    for (int i = 0; i < STRIPS * TILES; i++) {
        const float(&sum)[4] = acc[i / TILES][i % TILES];
        /* Adding 0 turns any NaN into the canonical one, which is not the sentinel. */
        if (i % TILES * 8 + threadIdx.x % 4 * 2 < tokens)
            asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i * 32),
                         "f"(sum[0] + 0), "f"(sum[1] + 0), "f"(sum[2] + 0), "f"(sum[3] + 0));
    }
    __syncwarp();
}

/* Waits for `count` partials and adds them in order. The blocks that publish them must be running, or sure to
 * start. A lane has up to MAX_LOADS loads in flight: BATCH_VECTORS from each of BATCH_PARTIALS. */
template <int MAX_LOADS = 8, int STRIPS, int TILES>
DEVICE void add_partial_sums(const Gemm &p, int first_partial, int count, int tokens,
                             float (&acc)[STRIPS][TILES][4]) {
    constexpr int VECTORS = STRIPS * TILES;
    constexpr int BATCH_VECTORS = MIN(VECTORS, MAX_LOADS);
    constexpr int BATCH_PARTIALS = MAX_LOADS / BATCH_VECTORS;
    constexpr int LOADS = BATCH_VECTORS * BATCH_PARTIALS;
    uint32_t max_polls = p.guard.limit * POLLS_PER_PERIOD;
#pragma unroll 1
    for (int partial = 0; partial < count; partial += BATCH_PARTIALS) {
#pragma unroll
        for (int first = 0; first < VECTORS; first += BATCH_VECTORS) {
            uint4 *from = find_partial<VECTORS>(p.split_k, first_partial + partial) + first * 32;
            uint4 loaded[LOADS];
            auto wanted = [&](int i) {
                return partial + i / BATCH_VECTORS < count &&
                       (first + i % BATCH_VECTORS) % TILES * 8 + threadIdx.x % 4 * 2 < tokens;
            };

            /* Poll until no lane sees the sentinel, which is the highest word there can be. */
            uint32_t highest;
            uint32_t polls = 0;
            do {
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    loaded[i] = {};
                    if (wanted(i))
                        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                                     : "=r"(loaded[i].x), "=r"(loaded[i].y), "=r"(loaded[i].z),
                                       "=r"(loaded[i].w)
                                     : "l"(from + i * 32));
                }
                highest = 0;
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    highest = max(max(highest, max(loaded[i].x, loaded[i].y)), max(loaded[i].z, loaded[i].w));
            } while (__any_sync(ALL_LANES, highest == SENTINEL) && ++polls != max_polls);
            /* Inside the loop, the trap would make ptxas treat the whole kernel's warps as divergent. */
            if (polls == max_polls) give_up(p.guard);

                /* Add, and restore the sentinel for the next launch. */
#pragma unroll
            for (int i = 0; i < LOADS; i++) {
                int vector = first + i % BATCH_VECTORS;
                float(&sum)[4] = acc[vector / TILES][vector % TILES];
                sum[0] += __uint_as_float(loaded[i].x);
                sum[1] += __uint_as_float(loaded[i].y);
                sum[2] += __uint_as_float(loaded[i].z);
                sum[3] += __uint_as_float(loaded[i].w);
                if (wanted(i)) from[i * 32] = {SENTINEL, SENTINEL, SENTINEL, SENTINEL};
            }
        }
    }
    __syncwarp();
}

/* Plain split-K, for the warps that share output number `output`. The last split's block must start last. It
 * adds the others' partial sums, and gets true. */
template <int STRIPS, int TILES>
DEVICE bool reduce_split_k(const Gemm &p, int output, int split, int splits, int tokens,
                           float (&acc)[STRIPS][TILES][4]) {
    int others = splits - 1;
    if (split < others) {
        publish_partial_sums(p.split_k, output * others + split, tokens, acc);
        return false;
    }
    add_partial_sums(p, output * others, others, tokens, acc);
    return true;
}
