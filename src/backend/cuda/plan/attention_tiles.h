/* Picks the tile of paged attention. */
#pragma once

#include "backend/cuda/plan/layers.h"

/* By size: for one token, for a token with its drafts, and for a chunk of a prompt. */
typedef enum { TILES_DECODE, TILES_VERIFY, TILES_PREFILL, TILE_KINDS } TileKind;

PagedTileId choose_paged_tile(const Gpu *gpu, const AttentionShape *shape, TileKind kind);

/* The blocks of that tile that an SM should run at once. */
enum { MAX_PAGED_BLOCKS_PER_SM = 2 };
int paged_blocks_per_sm(const Gpu *gpu, const AttentionShape *shape, TileKind kind);
