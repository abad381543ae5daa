/* How a block of any GEMM or GEMV kernel finds its tokens and their matrix. */
#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"
#include "backend/cuda/kernels/weights/dequantize.cuh"

/* Consecutive tokens that go through one matrix: an expert's run, or a part of m for one head. */
struct TokenTile {
    TiledMatrix weights;
    int first, count;       /* rows of x and y; a count of 0 leaves nothing to do */
    int x_offset, y_offset; /* the head's first column */
};

/* A grouped GEMM whose runs come from the previous kernel cannot know its weights before the PDL wait. */
DEVICE bool must_wait_for_runs(const Gemm &p) { return p.experts && !p.runs_ready; }

DEVICE void wait_for_runs(const Gemm &p) {
    if (must_wait_for_runs(p)) pdl_wait();
}

/* Memory would idle while the runs are made. So a block guesses that run i will be expert i's, and asks L2
 * for its first weights. */
DEVICE void prefetch_expert(const Gemm &p, int expert, int row_block, int col_block) {
    size_t tile = row_block * CEIL_DIV(p.k, TILE_COLS) + col_block;
    if (p.expert_step && expert < p.likely_experts && row_block * TILE_ROWS < p.n)
        prefetch_l2(p.weights.tiles + expert * p.expert_step + tile * p.weights.tile_bytes,
                    p.weights.tile_bytes);
}

/* `index` is below gemm_token_tiles(p, tokens). Must follow wait_for_runs. */
DEVICE TokenTile find_token_tile(const Gemm &p, int index, int tokens) {
    if (p.experts) {
        ExpertRun run = p.runs[index];
        TiledMatrix weights = p.expert_step ? p.weights : p.experts[run.expert];
        weights.tiles += run.expert * p.expert_step;
        return {.weights = weights,
                .first = run.first,
                .count = weights.code == p.weights.code ? run.count : 0,
                .x_offset = 0,
                .y_offset = 0};
    }
    int head = 0;
    TiledMatrix weights = p.weights;
    if (p.heads) {
        if (p.m <= tokens) { /* spares a division */
            head = index;
            index = 0;
        } else {
            head = index % p.heads;
            index /= p.heads;
        }
        weights.tiles +=
            (size_t)head * CEIL_DIV(p.n, TILE_ROWS) * CEIL_DIV(p.k, TILE_COLS) * weights.tile_bytes;
    }
    return {.weights = weights,
            .first = index * tokens,
            .count = min(tokens, p.m - index * tokens),
            .x_offset = head * p.x_head_step,
            .y_offset = head * p.y_head_step};
}

/* Weights are read once if one token tile covers m. An expert with a small tile seldom has a second run. */
DEVICE uint64_t weight_policy(const Gemm &p, int tokens) {
    return cache_policy(p.experts ? tokens <= 64 : p.m <= tokens);
}
