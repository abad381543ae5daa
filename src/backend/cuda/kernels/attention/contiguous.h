/* Causal attention of one sequence's rows over a segment of its positions, whose keys and values lie in a
 * contiguous array. A longer context takes several launches, each of which merges its results into those of
 * the one before by their log-sum-exp. */
#pragma once

#include "backend/cuda/kernels/launch.h"
#include "model/cache_share.h"

C_BEGIN

enum { ROPE_KEY_DIM = 64, CONTIGUOUS_QUERIES = 128 };

/* A tile is CONTIGUOUS_QUERIES rows of one head. Tiles count through the heads of a band, then the rows from
 * the last on, and then the bands. The first `whole_tiles` have a block each. The others would leave the last
 * wave partly empty, so each is split along its positions, and a second kernel merges the splits. */
typedef struct {
    int heads, kv_heads, dim; /* queries, keys and values are equally wide */
    float score_scale;
    int window; /* 0 for none */

    const Bf16 *q; /* [rows][heads][dim] */
    int q_stride, rows, position;
    CacheShare share; /* `first` and `count` are of the rank's records */

    const Bf16 *kv; /* [count][kv_heads]: a key, then a value */
    int first, count;
    const Bf16 *rope_key; /* [count][ROPE_KEY_DIM]: the end of every head's key, which kv lacks; or NULL */
    int rope_key_stride;

    Bf16 *out;    /* [rows][heads][dim] */
    float *lse;   /* [rows][heads]: the log-sum-exp, in base 2, of the scores that `out` stands for */
    bool resumes; /* both hold the results of other positions */

    int band, whole_tiles, split_tiles, splits;
    Bf16 *partials;     /* [split][split_tiles][CONTIGUOUS_QUERIES][dim] */
    float *partial_lse; /* [split][split_tiles][CONTIGUOUS_QUERIES] */
    SpinGuard guard;
} ContiguousAttention;

/* A thread for 8 values of the split tiles. */
void launch_contiguous_merge(const Launch *launch, const ContiguousAttention *attention);

/* On Hopper, for heads of 128 and 256: the queries, two stages each of keys and values, and five pairs of
 * mbarriers. */
enum { CONTIGUOUS_WGMMA_THREADS = 384 };

SHAPE_FUNCTION int contiguous_wgmma_positions(int dim) { return dim == 128 ? 128 : 80; }

SHAPE_FUNCTION int contiguous_wgmma_shared_bytes(int dim) {
    return (CONTIGUOUS_QUERIES + 4 * contiguous_wgmma_positions(dim)) * dim * 2 + 5 * 16;
}

void launch_contiguous_wgmma(const Launch *launch, const ContiguousAttention *attention);

/* On every GPU, for heads of 256. */
enum { CONTIGUOUS_MMA_THREADS = 256, CONTIGUOUS_MMA_SHARED_BYTES = 96 * 1024 };

void launch_contiguous_mma(const Launch *launch, const ContiguousAttention *attention);
C_END
