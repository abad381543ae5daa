#include "backend/cuda/plan/attention_tiles.h"

/* Two small blocks hide each other's barriers. The others take most of an SM's registers. */
static int wanted_blocks_per_sm(const AttentionShape *shape, TileKind kind) {
    return shape->latent || kind == TILES_PREFILL ? 1 : MAX_PAGED_BLOCKS_PER_SM;
}

static int resident_blocks(const Gpu *gpu, PagedTileId tile, int wanted) {
    return gpu_resident_blocks(gpu, paged_shared_bytes(PAGED_TILES[tile]), wanted);
}

PagedTileId choose_paged_tile(const Gpu *gpu, const AttentionShape *shape, TileKind kind) {
    int wanted = wanted_blocks_per_sm(shape, kind);
    if (shape->latent) {
        if (kind == TILES_PREFILL) return PAGED_LATENT_64;
        if (kind == TILES_VERIFY)
            return resident_blocks(gpu, PAGED_LATENT_40_DEEP, wanted) ? PAGED_LATENT_40_DEEP
                                                                      : PAGED_LATENT_40;
        return resident_blocks(gpu, PAGED_LATENT_24_DEEP, wanted) ? PAGED_LATENT_24_DEEP : PAGED_LATENT_24;
    }
    if (shape->key_dim > 128) return kind == TILES_DECODE ? PAGED_HEAD_256_16 : PAGED_HEAD_256_64;
    if (kind == TILES_PREFILL) return PAGED_HEAD_128_128;
    if (kind == TILES_VERIFY) return PAGED_HEAD_128_64;
    if (resident_blocks(gpu, PAGED_HEAD_128_16_DEEP, wanted) == wanted) return PAGED_HEAD_128_16_DEEP;
    return PAGED_HEAD_128_16;
}

int paged_blocks_per_sm(const Gpu *gpu, const AttentionShape *shape, TileKind kind) {
    return resident_blocks(gpu, choose_paged_tile(gpu, shape, kind), wanted_blocks_per_sm(shape, kind));
}
