/* The middle phase of the kernels for few queries: the online softmax, which a block deals out by query. */
#pragma once

#include "backend/cuda/kernels/attention/paged_work.cuh"

/* A score comes as SLICES partial sums, over slices of the key. */
template <int QUERIES_, int WARPS, int POSITIONS, int SLICES_> struct SoftmaxShape {
    static constexpr int QUERIES = QUERIES_;
    static constexpr int QUERY_TILES = QUERIES / 8;
    static constexpr int SLICES = SLICES_;

    /* So many threads take a query. */
    static constexpr int QUERY_THREADS = QUERIES <= 4 * WARPS ? 8 : 4;
    static_assert(QUERIES * QUERY_THREADS <= 32 * WARPS);

    /* With one token's queries, registers are left for a block of the kernel before or after. */
    static constexpr int REGISTERS = QUERY_THREADS == 8 ? 168 : 248;

    /* What one phase hands to the next. Rows are padded to spread them over the banks. */
    struct Exchange {
        float scores[SLICES][QUERIES][POSITIONS + 4];
        Bf16 probabilities[QUERIES][POSITIONS + 8];
        float rescale_factors[QUERIES];
        float softmax_sums[QUERIES];
        QueryResult results[QUERIES]; /* found before the PDL wait */

        /* A warp's K Q^T, for 16 positions from `first` on. */
        __device__ __forceinline__ void write_scores(int slice, int first,
                                                     const float (&acc)[QUERY_TILES][4]) {
            int lane = threadIdx.x % 32;
#pragma unroll
            for (int i = 0; i < 4 * QUERY_TILES; i++)
                scores[slice][i / 4 * 8 + lane % 4 * 2 + i % 2][first + lane / 4 + i % 4 / 2 * 8] =
                    acc[i / 4][i % 4];
        }
    };
};

/* The online softmax of one query, by its threads, in base 2. It follows OnlineSoftmax. It takes scores that
 * are 2^SHIFT too small, and gives probabilities and sums that are 2^SHIFT too large. */
template <typename S, int SHIFT = 0> struct DecodeSoftmax {
    float running_max = -1e30F;
    float running_sum = 0; /* of only the thread's positions */

    /* The whole block calls it, between the scores and the results of the stage that starts at `first`. */
    __device__ __forceinline__ void run(const PagedAttention &p, const Query &query, int first, bool last,
                                        typename S::Exchange &exchange) {
        __syncthreads(); /* all slices' scores are written */
        if (warp_uniform(threadIdx.x / 32) < S::QUERIES * S::QUERY_THREADS / 32) {
            update(p, query, first, exchange);
            if (last) finish(exchange);
        }
        __syncthreads(); /* the probabilities, rescale factors and any sums are written */
    }

  private:
    __device__ __forceinline__ void update(const PagedAttention &p, const Query &query, int first,
                                           typename S::Exchange &exchange) {
        constexpr int RUN = 4 * S::QUERY_THREADS; /* positions that the query's threads take at a time */
        constexpr int RUNS = S::POSITIONS / RUN;
        int index = threadIdx.x / S::QUERY_THREADS;
        int own = threadIdx.x % S::QUERY_THREADS * 4;
        float scores[RUNS][4] = {};
        float new_max = -INFINITY;
        float scale = p.score_scale * (float)(M_LOG2E * (1ULL << SHIFT));

        /* Add up the slices. */
#pragma unroll
        for (int i = 0; i < RUNS * S::SLICES; i++) {
            float4 partial = *(const float4 *)&exchange.scores[i / RUNS][index][i % RUNS * RUN + own];
            float(&sum)[4] = scores[i % RUNS];
            sum[0] += partial.x;
            sum[1] += partial.y;
            sum[2] += partial.z;
            sum[3] += partial.w;
        }

        /* Mask, and update the running max. */
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            if (!query.sees(p, first + i / 4 * RUN + own + i % 4)) scores[i / 4][i % 4] = -INFINITY;
            new_max = fmaxf(new_max, scores[i / 4][i % 4]);
        }
        new_max = fmaxf(running_max, warp_reduce<S::QUERY_THREADS>(new_max, Max()) * scale - SHIFT);
        float rescale_factor = exp2_approx(running_max - new_max);
        running_max = new_max;
        running_sum *= rescale_factor;
        if (own == 0) exchange.rescale_factors[index] = rescale_factor;

            /* The probabilities, not yet divided by their sum. */
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            float(&values)[4] = scores[run];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] = exp2_approx(values[i] * scale - new_max);
                running_sum += values[i];
            }
            *(uint2 *)&exchange.probabilities[index][run * RUN + own] = {to_bf16x2(values[0], values[1]),
                                                                         to_bf16x2(values[2], values[3])};
        }
    }

    /* After the last stage. */
    __device__ __forceinline__ void finish(typename S::Exchange &exchange) {
        int index = threadIdx.x / S::QUERY_THREADS;
        running_sum = warp_reduce<S::QUERY_THREADS>(running_sum, Add());
        if (threadIdx.x % S::QUERY_THREADS) return;
        exchange.softmax_sums[index] = running_sum;
        exchange.results[index].write_lse(running_max, running_sum);
    }
};
