/* Splits the tiles of paged attention along their positions, so that all SMs finish together however much the
 * sequences' lengths differ. */
#pragma once

#include "backend/cuda/kernels/attention/paged.h"

/* The splits of tiles that have several make at most so many waves. */
enum { MAX_SPLIT_WAVES = 8 };

/* A latent tile's partial results are large, and would take room from the KV cache of a small card. */
static inline int max_split_waves(const AttentionShape *shape) {
    return shape->latent ? MAX_SPLIT_WAVES / 2 : MAX_SPLIT_WAVES;
}

typedef struct {
    int tile, stages; /* at least one stage */
    int splits;       /* out */
} TileLength;

/* Sorts the tiles, the longest first, and gives them at most `max_work` splits in all, which must be at least
 * `count` rounded up to whole waves. `max_waves` is from max_split_waves. */
void choose_kv_splits(TileLength *tiles, int count, int wave, int max_waves, int max_work);

/* Lists every split in the order in which they should start, and returns their number. */
int list_kv_splits(const TileLength *tiles, int count, TileSplit *work);

/* Lists the first split of each tile that has several, and returns their number. */
int list_kv_merges(const TileLength *tiles, int count, TileSplit *merges);
