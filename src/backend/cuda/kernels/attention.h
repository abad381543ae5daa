/* Causal attention over the paged cache, for grouped heads and for latents alike.
 *
 * The query heads that share a KV head are lined up token by token, and a block takes a tile of that line, so
 * it reads each record once for all of them. Where tiles are too few to fill the GPU, the positions are split
 * among blocks as well, and a second kernel merges their results. On an invariant Gpu the splits are fixed,
 * so a query's result depends on the kind of its tile alone. */
#pragma once

#include "backend/cuda/kernels/cache.h"

C_BEGIN

/* Queries first to first + count - 1 of the line that starts at the step's row `row`, which is at `position`.
 */
typedef struct {
    int32_t slot, row, position, first, count;
} QueryTile;

typedef struct {
    bool latent; /* the value is the start of the key */
    int heads, kv_heads;
    int key_dim, value_dim;
    int most_tiled_rows; /* longer chunks get no tiles; see long_chunk.h */
    bool one_kind;       /* every row gets TILES_VERIFY, the middle size */
} AttentionShape;

/* By size: for one token, for a token with its drafts, and for a chunk of a prompt. */
typedef enum { TILES_DECODE, TILES_VERIFY, TILES_PREFILL, TILE_KINDS } TileKind;

typedef struct {
    AttentionShape shape;
    const QueryTile *tiles;
    int tile_count;
    TileKind kind;
    int context; /* about the most positions that a query sees, or 0 for any number. Only speed depends on it
                  */
    bool read_once; /* no two tiles see the same records */

    const Bf16 *q; /* [row][heads][key_dim] */
    int q_stride;
    float score_scale;
    int window; /* 0 for none */

    CacheView cache;
    Slots slots;
    Bf16 *out;   /* [row][heads][value_dim] */
    void *parts; /* attention_part_bytes of scratch */
} Attention;

int attention_tile_queries(const AttentionShape *shape, TileKind kind);
size_t attention_part_bytes(const Gpu *gpu);
void launch_attention(const Gpu *gpu, const Attention *attention);
C_END
