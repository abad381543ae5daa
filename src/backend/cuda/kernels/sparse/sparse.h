/* Pooled sparse attention over latents (Indexer in model/program.h): pool the keys, score the blocks, choose
 * the best, and attend to their positions.
 *
 * A layer's part of a page is its KV_PAGE_TOKENS latents and then their pooled keys, so hits and the cache's
 * tiers carry both. Every kernel may read the rows and the page tables before its PDL wait. */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.h"

C_BEGIN

enum { INDEX_MAX_DIM = 128, INDEX_MAX_HEADS = 32 };

/* What the kernels share. */
typedef struct {
    const BatchRow *rows;
    int count;
    GpuSlots slots;
    CacheView cache;
    int heads, dim; /* the indexer's; dim is a multiple of 16 */
    int block_shift, top_blocks;
} SparseRows;

/* Caches the pooled key of each block that the rows complete. A warp for each row.
 *
 * The inputs of the unfinished block stay with the slot, in a ring by position that is long enough to outlast
 * rejected drafts. A sequence resumes only at the end of a page, so no snapshot holds them. */
typedef struct {
    SparseRows rows;
    const float *inputs; /* a row is the key and then the gates, on 16-byte boundaries */
    int input_stride;
    Norm norm; /* a layer norm */
    const float *bias, *gate_bias;
    float *rings; /* [slot][ring_rows][2 * dim] */
    int ring_rows;
} PoolKeys;

void launch_pool_keys(const Launch *launch, const PoolKeys *pool);

enum { SCORE_WARPS = 8, SCORE_KEYS = 32 * SCORE_WARPS, SCORE_MAX_ROWS = 32 };

/* Only for rows with more than top_blocks complete blocks. The grid is (any number of blocks, groups of
 * block_rows rows). */
typedef struct {
    SparseRows rows;
    int block_rows;
    const Bf16 *q;             /* [row][heads][dim] */
    const float *head_weights; /* [row], weight_stride apart */
    int weight_stride;
    float scale;
    float *scores; /* [row][score_stride] */
    int score_stride;
} ScoreBlocks;

void launch_score_blocks(const Launch *launch, const ScoreBlocks *score);

enum { CHOOSE_THREAD_SCORES = 32 };

/* For the same rows, a block for each. A choice is the cache index of a block's first record, as in
 * RowMetadata. They are in order, and the unfinished block's comes last. */
typedef struct {
    SparseRows rows;
    const float *scores;
    int score_stride;
    int32_t *choices; /* [row][top_blocks + 1] */
} ChooseBlocks;

void launch_choose_blocks(const Launch *launch, const ChooseBlocks *choose);

enum { SPARSE_QUERIES = 16, SPARSE_WARPS = 4, SPARSE_POSITIONS = 16, SPARSE_STAGES = 4 };
enum { SPARSE_MAX_SPLITS = 32 };

/* The ring, and two stages' partial scores. */
enum {
    SPARSE_SHARED_BYTES =
        SPARSE_POSITIONS * (2 * MAX_LATENT_DIM * SPARSE_STAGES + 2 * SPARSE_WARPS * SPARSE_QUERIES * 4)
};

/* A split's result for one query, already divided by the softmax's sum, and the log-sum-exp in base 2. */
typedef struct __attribute__((aligned(32))) {
    Bf16 values[MAX_LATENT_DIM];
    float lse;
} SparsePartial;

/* The grid is (rows * tiles of SPARSE_QUERIES heads, splits). With several splits a merge follows, whose grid
 * is (rows * heads), with a thread for four values. */
typedef struct {
    SparseRows rows;
    const int32_t *choices; /* NULL if every row sees everything */
    int heads, splits;
    const Bf16 *q; /* [row][heads][latent] */
    float score_scale;
    Bf16 *out;               /* the same shape */
    SparsePartial *partials; /* [row][heads][splits] */
} SparseAttention;

void launch_sparse_attention(const Launch *launch, const SparseAttention *attention);
void launch_sparse_merge(const Launch *launch, const SparseAttention *attention);
C_END
