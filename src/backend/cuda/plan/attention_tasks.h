/* The tasks of attention over the KV cache. */
#pragma once

#include "backend/cuda/plan/batch.h"
#include "backend/cuda/plan/planner.h"

typedef struct {
    const AttentionKind *kind;
    float score_scale;
    int window; /* 0 for none */
    CacheView cache;
    GpuSlots slots;
    View q, out; /* a row for each of the step's */
    int q_stride;
    View lse; /* with a split cache: [row][heads], for the ranks' merge */
} AttentionOp;

/* For tiles whose queries lie in the first `rows` rows. `context` is as in StepClass. On an invariant Gpu the
 * splits are fixed, so a query's result depends on the kind of its tile alone. */
void plan_paged_attention(Planner *planner, const AttentionOp *op, const TileList *list, TileKind kind,
                          int rows, int context);

/* A chunk of many rows, for which it pays to copy the context out of its pages first, a segment at a time. */
typedef struct {
    const Entry *entry;
    int row; /* the entry's first in the step */
    int segment_positions;
    /* NULL, or the matrix that expands latents to each head's keys and values, which halves the arithmetic.
     * Queries and results are then as wide as the expanded heads. */
    const GpuMatrix *kv_b;
} LongChunk;

/* Results are rounded to BF16 after each segment, so there should be few. */
enum { SEGMENT_POSITIONS = 16384 };

void plan_long_chunk(Planner *planner, const AttentionOp *op, LongChunk chunk);
