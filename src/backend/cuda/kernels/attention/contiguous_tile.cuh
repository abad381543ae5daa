/* What both kernels of contiguous.h do around their GEMMs. A block takes 128 queries of one head. */
#pragma once

#include "backend/cuda/kernels/attention/contiguous.h"
#include "backend/cuda/kernels/attention/softmax.cuh"

/* The grid is (heads of a band, tiles, bands): the blocks in flight share few heads, whose keys and values
 * fit in L2. The last tiles see the most, so they start first. */
struct ContiguousTile {
    int head, row;
    int begin, stages; /* `begin` counts from the segment's start */

    __device__ __forceinline__ ContiguousTile(const ContiguousAttention &p, int positions) {
        head = blockIdx.z * gridDim.x + blockIdx.x;
        row = (gridDim.y - 1 - blockIdx.y) * CONTIGUOUS_QUERIES;
        begin = p.window ? max(0, p.position + row - p.window + 1 - p.first) : 0;
        int end = min(p.count, p.position + min(row + CONTIGUOUS_QUERIES, p.rows) - p.first);
        stages = CEIL_DIV(max(0, end - begin), positions);
    }
};

/* A lane's part of a tile: the rows `row` and `row` + 8. */
template <int DIM, int POSITIONS> struct ContiguousRows {
    static constexpr int TILES = POSITIONS / 8;
    const ContiguousAttention &p;
    const ContiguousTile &tile;
    int row = tile.row + (int)(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4);
    OnlineSoftmax softmax;
    float scores[TILES][4] = {};
    float acc[DIM / 8][4] = {};

    /* Turns a stage's scores into probabilities. Each team of TEAM_ROWS rows skips the mask if none of them
     * needs it. Positions here count from the segment's start. */
    template <int TEAM_ROWS> __device__ __forceinline__ void mask_and_softmax(int stage, int team) {
        int first = tile.begin + stage * POSITIONS;
        int own = p.position - p.first + tile.row + team * TEAM_ROWS; /* of the team's first row */
        if (first + POSITIONS > min(own + 1, p.count) || (p.window && first < own + TEAM_ROWS - p.window)) {
            /* From here on, the lane's first key and first row. */
            first += threadIdx.x % 4 * 2;
            own = p.position - p.first + row;
#pragma unroll
            for (int i = 0; i < 4 * TILES; i++) {
                int key = first + i / 4 * 8 + i % 2;
                unsigned age = own + i % 4 / 2 * 8 - key;
                if (age >= (p.window ? p.window : INT32_MAX) || key >= p.count)
                    scores[i / 4][i % 4] = -INFINITY;
            }
        }
        softmax.update(scores, p.score_scale * (float)M_LOG2E);
    }

    /* The epilogue of one of the two rows. With p.resumes, it merges the results with those in p.out by their
     * log-sum-exp. */
    __device__ __forceinline__ void write(int which) const {
        size_t query = (size_t)(row + 8 * which) * p.heads + tile.head;
        bool valid = row + 8 * which < p.rows;
        bool resumes = valid && p.resumes;
        float old_lse = resumes ? p.lse[query] : -INFINITY;
        float new_max = fmaxf(old_lse, softmax.running_max[which]);
        float new_factor = exp2_approx(softmax.running_max[which] - new_max);
        float old_factor = exp2_approx(old_lse - new_max);
        float total = warp_reduce<4>(softmax.running_sum[which], Add()) * new_factor + old_factor;
        __syncwarp(); /* the row's four lanes have read the old log-sum-exp */
        if (!valid) return;
        if (threadIdx.x % 4 == 0) p.lse[query] = new_max + __log2f(total);
        float factor = total > 0 ? rcp_approx(total) : 0;
        new_factor *= factor;
        old_factor *= factor;
        uint32_t *out = (uint32_t *)(p.out + query * DIM) + threadIdx.x % 4;
        uint32_t old_values[DIM / 8];
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) old_values[i] = resumes ? out[4 * i] : 0;
#pragma unroll
        for (int i = 0; i < DIM / 8; i++)
            out[4 * i] =
                to_bf16x2(acc[i][2 * which] * new_factor + low_half(old_values[i]) * old_factor,
                          acc[i][2 * which + 1] * new_factor + high_half(old_values[i]) * old_factor);
    }
};
