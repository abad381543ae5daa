/* Queues the kernels of a step. Nothing here waits for the GPU, so a pass can be captured in a graph. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/kernels/clock.h"
#include "backend/cuda/kernels/drafts.h"
#include "backend/cuda/kernels/norm.h"
#include "backend/cuda/kernels/route.h"
#include "backend/cuda/kernels/sample.h"
#include "backend/cuda/long_chunk.h"
#include "backend/cuda/nccl.h"
#include "backend/cuda/network.h"

typedef struct {
    QueryTile *tiles;
    int count;
    bool overlap; /* some see the same records */
} TileList;

/* The rows of a step, in device memory. The GPU fills in the positions that only it knows. */
typedef struct {
    const Entry *entries; /* on the host; those of long chunks are read */
    int entry_count;
    Row *rows;
    int row_count;
    QueryTile *tiles; /* in the order of the rows; each list is a stretch of them */
    int tile_count;
    TileList lists[TILE_KINDS];
    int context;    /* as in Attention */
    int tiled_rows; /* no later row has a tile */
    Draw *draws;
    const int32_t *draw_rows; /* draws[i] is for the row draw_rows[i] */
    int draw_count;
    bool whole_rows; /* a draw needs_whole_row */
    Verifying verifying;
    const Drafter *drafters; /* for the rows of further drafts: one each */
    Clock clock;
} Rows;

typedef struct {
    TapFunction *function; /* or NULL */
    void *context;
} Tap;

/* Everything but the weights: the slots, the cache and the scratch. */
typedef struct {
    const Network *network;
    const CudaDevice *device;
    Multiplier multiplier;
    Multiplier aside; /* on the device's side stream, for shared experts without a column order */
    Slots slots;
    uint8_t *cache; /* set by the caller, once it knows what memory is left */
    int cache_value_bytes;

    RowFacts facts;
    float *residual;
    void *attention_parts;
    Bf16 *normed, *work[3];
    Stretch stretch;
    Route route; /* its buffers only */
    Sample sample;
    int draws_at_once;
    Drafting drafting; /* its settings and buffers only */
    float *draft_states;

    /* With several ranks; else NULL. */
    const Nccl *nccl;
    float *terms; /* this rank's part of the next sum; zeros between operations */
    Bf16 *sent;

    Tap tap; /* set by the caller; with one, calls wait for the GPU */
} Forward;

static inline int cache_value_bytes(const Limits *limits) { return limits->fp8_cache ? 1 : sizeof(Bf16); }

/* The room that any rank's logits take in a row. */
static inline int logit_share_stride(const Program *program) {
    return ROUND_UP(CEIL_DIV(program->vocab, program->ranks), TOKEN_UNIT);
}

/* Takes the memory. There is one slot more than the plan's, for the rows that pad a graph's batch. */
void forward_open(Forward *forward, const Network *network, CudaDevice *device, const Plan *plan,
                  const Nccl *nccl);

/* All operations but the head. */
void forward_layers(const Forward *forward, const Rows *rows);

/* The head, the sampler and new drafts, for which `further` has a row for each entry that samples. Results go
 * to sample.scores, sample.top and drafting.out. */
void forward_draws(const Forward *forward, const Rows *rows, const Rows *further);
