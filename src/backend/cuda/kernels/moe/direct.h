/* An MoE layer for a few tokens in two kernels. Nothing is sorted: each block of the first finds its token's
 * top-k from the router's logits, and runs that one token through the expert. */
#pragma once

#include "backend/cuda/kernels/attention/kv_prefetch.h"
#include "backend/cuda/kernels/gemm/gemv.h"
#include "backend/cuda/kernels/moe/notice.h"
#include "backend/cuda/kernels/moe/route.h"

C_BEGIN

enum { MAX_UP_WARPS = 12, MAX_DOWN_WARPS = 12 };
enum { DIRECT_BLOCKS_PER_SM = 2 }; /* of the largest size, by their registers */

/* Experts that are alike and evenly spaced are found without a read of the table. */
typedef struct {
    const TiledMatrix *table;
    TiledMatrix first;
    size_t step; /* bytes from one to the next; 0 if they differ */
} ExpertSet;

typedef struct {
    Route route;        /* of its outputs, only top_k_ids and top_k_weights are used */
    ExpertSet up, down; /* `up` has gate and up rows in turn; none has a column order */
    int hidden, inner;
    float limit; /* as in Mlp */

    const Bf16 *x; /* [tokens][hidden], unless there is a norm */
    InputNorm norm;
    bool x_ready;      /* scheduled: the input may be read before the PDL wait */
    Bf16 *activations; /* [tokens][top_k][inner], from the first kernel to the second */
    float *residual;   /* the weighted results are added to it */

    /* The down matrix of a shared expert, and its input [tokens][inner]; or NULL. */
    TiledMatrix shared;
    const Bf16 *shared_activations;
    const float *shared_gate; /* NULL, or among a token's logits the one whose sigmoid is its weight */
} DirectMoe;

/* For a layer in host memory, whose top-k comes from fetch_experts. Zeroed for any other. */
typedef struct {
    NoticeBoard board;
    bool polls; /* false if a notice of this layer could be an old one */
    bool alike; /* all experts have the first one's format */
} FetchedExperts;

/* The grid is (blocks, tokens). It triggers the next launch after its PDL wait, and after writing any top-k.
 */
typedef struct {
    DirectMoe moe;
    int team; /* warps that share a strip */
    bool writes_top_k;
    bool prefetches_down;      /* into L2, where the second kernel has no room to start early */
    KvPrefetch next_attention; /* not with `fetched` */
    FetchedExperts fetched;
} DirectUp;

static inline int direct_up_shared_bytes(int warps, int hidden) {
    return warps * STRIP_RING_BYTES + ROUND_UP(hidden, TILE_COLS) * (int)sizeof(Bf16);
}

void launch_direct_up(const Launch *launch, const DirectUp *up);

/* A block takes `strips` strips. Its first warps divide the shared expert's columns among them, and then a
 * team those of each routed one. */
typedef struct {
    int shared_team, routed_team, strips;
} DownGrid;

/* The grid is (blocks, tokens). It reads the top-k, or else the logits, before its PDL wait. */
typedef struct {
    DirectMoe moe;
    DownGrid grid;
    bool repeats_top_k;
} DirectDown;

/* The rings, each warp's partial sums, and the activations. */
static inline int direct_down_shared_bytes(int warps, int strips, int top_k, int inner) {
    return warps * (STRIP_RING_BYTES + strips * STRIP_ROWS * (int)sizeof(float)) +
           (top_k + 1) * ROUND_UP(inner, TILE_COLS) * (int)sizeof(Bf16);
}

void launch_direct_down(const Launch *launch, const DirectDown *down);
C_END
