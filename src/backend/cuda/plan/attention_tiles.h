/* Picks the kernels of attention. */
#pragma once

#include "backend/cuda/kernels/attention/paged.h"
#include "backend/cuda/plan/gpu.h"

#include "backend/backend.h"

/* By use: for one token, for a token with each number of drafts, and for a chunk of a prompt. */
typedef enum { TILES_DECODE, TILES_VERIFY, TILES_PREFILL = TILES_VERIFY + MAX_DRAFTS, TILE_KINDS } TileKind;

static inline TileKind tile_kind_of_depth(int drafts) { return (TileKind)(TILES_DECODE + drafts); }

typedef struct {
    PagedTileId id;
    int wave; /* the tiles, or splits of tiles, that the GPU runs at once for each KV head */
} TileChoice;

/* How attention layers of one shape take a step's rows. */
typedef struct {
    AttentionShape shape;
    TileChoice tiles[TILE_KINDS];
    bool has_long_chunks; /* some attend to a contiguous copy of their context instead */
    int expansion_rows;   /* for latents, chunks of so many rows are long ones at any position */
} AttentionKind;

/* `head_dim` is what contiguous attention would see, or 0 if it cannot serve. */
AttentionKind choose_attention(const Gpu *gpu, AttentionShape shape, int head_dim, const Limits *limits);

/* A chunk of so many rows is a long one if it starts below the position that this returns. That never falls
 * as the rows grow. */
int long_chunk_end(const AttentionKind *attention, int rows);

static inline bool is_long_chunk(const AttentionKind *attention, const Entry *entry) {
    return MAX(entry->position, 0) < long_chunk_end(attention, entry->rows);
}

/* Whether the GPU has a kernel for long chunks with heads of this size. */
bool has_contiguous_attention(const Gpu *gpu, int head_dim);
