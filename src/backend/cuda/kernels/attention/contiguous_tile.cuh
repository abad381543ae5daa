/* What the kernels of contiguous.h do around their GEMMs. */
#pragma once

#include "backend/cuda/kernels/attention/contiguous.h"
#include "backend/cuda/kernels/attention/softmax.cuh"

/* The tiles in flight share few heads, whose keys and values fit in L2. The last rows see the most, so they
 * start first. */
struct TilePlace {
    int head, row;

    __device__ __forceinline__ TilePlace(const ContiguousAttention &p, int tile) {
        int row_tiles = CEIL_DIV(p.rows, CONTIGUOUS_QUERIES);
        head = tile / p.band / row_tiles * p.band + tile % p.band;
        row = (row_tiles - 1 - tile / p.band % row_tiles) * CONTIGUOUS_QUERIES;
    }
};

/* A block's tile, or its split of one. */
struct ContiguousTile : TilePlace {
    int begin, stages; /* `begin` counts from the segment's start */

    DEVICE int partial(const ContiguousAttention &p) { return (int)blockIdx.x - p.whole_tiles; }

    /* The last key that a row sees, counted from the segment's start. */
    DEVICE int last_key(const ContiguousAttention &p, int row) {
        return share_last(p.share, p.position + row) - p.first;
    }

    __device__ __forceinline__ ContiguousTile(const ContiguousAttention &p, int positions)
        : TilePlace(p, partial(p) < 0 ? blockIdx.x : p.whole_tiles + partial(p) % p.split_tiles) {
        begin = p.window ? max(0, p.position + row - p.window + 1 - p.first) : 0;
        int end = min(p.count, last_key(p, min(row + CONTIGUOUS_QUERIES, p.rows) - 1) + 1);
        stages = CEIL_DIV(max(0, end - begin), positions);
        if (partial(p) < 0) return;
        int split = partial(p) / p.split_tiles;
        int skipped = stages * split / p.splits;
        begin += skipped * positions;
        stages = stages * (split + 1) / p.splits - skipped;
    }

    /* A lane has this row, and the eighth after it. */
    __device__ __forceinline__ int own_row() const {
        return row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    }

    /* The causal mask and the window. Each team of TEAM_ROWS rows skips it if none of them needs it.
     * Positions here count from the segment's start. */
    template <int TEAM_ROWS, int TILES>
    __device__ __forceinline__ void mask(const ContiguousAttention &p, int stage, int team,
                                         float (&scores)[TILES][4]) const {
        int first = begin + stage * 8 * TILES;
        int own = last_key(p, row + team * TEAM_ROWS); /* of the team's first row */
        if (first + 8 * TILES > min(own + 1, p.count) || (p.window && first < own + TEAM_ROWS - p.window)) {
            /* From here on, the lane's first key and first row. */
            first += threadIdx.x % 4 * 2;
            own = last_key(p, own_row());
            int eighth = last_key(p, own_row() + 8);
#pragma unroll
            for (int i = 0; i < 4 * TILES; i++) {
                int key = first + i / 4 * 8 + i % 2;
                unsigned age = (i % 4 / 2 ? eighth : own) - key;
                if (age >= (p.window ? p.window : INT32_MAX) || key >= p.count)
                    scores[i / 4][i % 4] = -INFINITY;
            }
        }
    }

    /* The epilogue. With p.resumes, a whole tile merges its results with those in p.out by their log-sum-exp.
     */
    template <int TILES>
    __device__ __forceinline__ void write(const ContiguousAttention &p, const OnlineSoftmax &softmax,
                                          const float (&acc)[TILES][4]) const {
        bool whole = partial(p) < 0;
#pragma unroll
        for (int which = 0; which < 2; which++) {
            int own = own_row() + 8 * which;
            size_t query = whole ? (size_t)own * p.heads + head : partial(p) * CONTIGUOUS_QUERIES + own - row;
            float *lse = (whole ? p.lse : p.partial_lse) + query;
            uint4 *out = (uint4 *)((whole ? p.out : p.partials) + query * 8 * TILES) + threadIdx.x % 4;
            bool resumes = own < p.rows && whole && p.resumes;
            float old_lse = resumes ? *lse : -INFINITY;
            uint4 old_vectors[TILES / 4];
#pragma unroll
            for (int i = 0; i < TILES; i += 4) old_vectors[i / 4] = resumes ? out[i] : uint4{};
            float new_max = fmaxf(old_lse, softmax.running_max[which]);
            float new_factor = exp2_approx(softmax.running_max[which] - new_max);
            float old_factor = exp2_approx(old_lse - new_max);
            float total = warp_reduce<4>(softmax.running_sum[which], Add()) * new_factor + old_factor;
            __syncwarp(); /* the row's four lanes have read the old log-sum-exp */
            if (own < p.rows && threadIdx.x % 4 == 0) *lse = new_max + __log2f(total);
            float factor = total > 0 ? rcp_approx(total) : 0;
            new_factor *= factor;
            old_factor *= factor;
            auto pair = [&](int i, uint32_t old) {
                return to_bf16x2(acc[i][2 * which] * new_factor + low_half(old) * old_factor,
                                 acc[i][2 * which + 1] * new_factor + high_half(old) * old_factor);
            };
#pragma unroll
            for (int i = 0; i < TILES; i += 4) {
                uint4 old = transpose_quad(old_vectors[i / 4]);
                uint4 vector = transpose_quad(
                    {pair(i, old.x), pair(i + 1, old.y), pair(i + 2, old.z), pair(i + 3, old.w)});
                if (own < p.rows) out[i] = vector;
            }
        }
    }
};
