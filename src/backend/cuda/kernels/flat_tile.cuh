/* What both kernels of flat_attention.h do around their products. A block takes 128 queries of one head. */
#pragma once

#include "backend/cuda/kernels/flat_attention.h"
#include "backend/cuda/kernels/softmax.cuh"

constexpr int FLAT_QUERIES = 128, BAND_KV_HEADS = 4;

static dim3 flat_grid(const FlatAttention *p) {
    int band = MIN(p->heads, BAND_KV_HEADS * p->heads / p->kv_heads);
    while (p->heads % band) band--;
    return dim3(band, CEIL_DIV(p->rows, FLAT_QUERIES), p->heads / band);
}

/* The grid is (heads of a band, tiles, bands): the blocks in flight share few heads, whose keys and values
 * fit in L2. The last tiles see the most, so they start first. */
struct FlatTile {
    int head, row;
    int begin, stages; /* `begin` counts from the stretch's start */

    __device__ __forceinline__ FlatTile(const FlatAttention &p, int positions) {
        head = blockIdx.z * gridDim.x + blockIdx.x, row = (gridDim.y - 1 - blockIdx.y) * FLAT_QUERIES;
        begin = p.window ? max(0, p.position + row - p.window + 1 - p.first) : 0;
        int end = min(p.count, p.position + min(row + FLAT_QUERIES, p.rows) - p.first);
        stages = CEIL_DIV(max(0, end - begin), positions);
    }
};

/* A lane's part of a tile: the rows `row` and `row` + 8. */
template <int DIM, int POSITIONS> struct FlatRows {
    static constexpr int TILES = POSITIONS / 8;
    const FlatAttention &p;
    const FlatTile &tile;
    int row = tile.row + (int)(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4);
    Softmax softmax;
    float scores[TILES][4] = {}, results[DIM / 8][4] = {};

    /* Turns a stage's scores into weights. Each team of TEAM_ROWS rows skips the mask if none of them needs
     * it. */
    template <int TEAM_ROWS> __device__ __forceinline__ void weigh_scores(int stage, int team) {
        int first = tile.begin + stage * POSITIONS, own = p.position - p.first + tile.row + team * TEAM_ROWS;
        if (first + POSITIONS > min(own + 1, p.count) || (p.window && first < own + TEAM_ROWS - p.window)) {
            first += threadIdx.x % 4 * 2, own = p.position - p.first + row;
#pragma unroll
            for (int i = 0; i < 4 * TILES; i++) {
                int place = first + i / 4 * 8 + i % 2;
                unsigned age = own + i % 4 / 2 * 8 - place;
                if (age >= (p.window ? p.window : INT32_MAX) || place >= p.count)
                    scores[i / 4][i % 4] = -INFINITY;
            }
        }
        softmax.weigh(scores, p.score_scale * (float)M_LOG2E);
    }

    __device__ __forceinline__ void write(int which) const {
        size_t query = (size_t)(row + 8 * which) * p.heads + tile.head;
        bool real = row + 8 * which < p.rows, resumes = real && p.resumes;
        float level = resumes ? p.levels[query] : -INFINITY, top = fmaxf(level, softmax.largest[which]);
        float fresh = power_of_two(softmax.largest[which] - top), old = power_of_two(level - top);
        float total = warp_reduce<4>(softmax.total[which], Add()) * fresh + old;
        __syncwarp();
        if (!real) return;
        if (threadIdx.x % 4 == 0) p.levels[query] = top + __log2f(total);
        float factor = total > 0 ? reciprocal(total) : 0;
        fresh *= factor, old *= factor;
        uint32_t *out = (uint32_t *)(p.out + query * DIM) + threadIdx.x % 4, before[DIM / 8];
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) before[i] = resumes ? out[4 * i] : 0;
#pragma unroll
        for (int i = 0; i < DIM / 8; i++)
            out[4 * i] = narrow_pair(results[i][2 * which] * fresh + low_half(before[i]) * old,
                                     results[i][2 * which + 1] * fresh + high_half(before[i]) * old);
    }
};

void launch_flat_attention_mma(const Gpu *gpu, const FlatAttention *attention);
