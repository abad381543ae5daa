#include "backend/cuda/plan/attention_tiles.h"

enum { LEAST_LONG_CHUNK_ROWS = 256 };

bool has_contiguous_attention(const Gpu *gpu, int head_dim) {
    return head_dim == 256 || (gpu->wgmma && head_dim == 128);
}

/* Two small blocks hide each other's barriers. The others take most of an SM's registers. */
static int wanted_blocks_per_sm(PagedTileId id) { return PAGED_TILES[id].warps <= 4 ? 2 : 1; }

static int resident_blocks(const Gpu *gpu, PagedTileId id) {
    return gpu_resident_blocks(gpu, paged_shared_bytes(PAGED_TILES[id]), wanted_blocks_per_sm(id));
}

static PagedTileId deepest(const Gpu *gpu, PagedTileId deep, PagedTileId shallow) {
    return resident_blocks(gpu, deep) == wanted_blocks_per_sm(deep) ? deep : shallow;
}

static PagedTileId choose_mma_tile(const Gpu *gpu, const AttentionShape *shape, TileKind kind) {
    if (shape->latent) {
        if (kind == TILES_PREFILL) return PAGED_LATENT_64;
        if (kind != TILES_DECODE) return deepest(gpu, PAGED_LATENT_40_DEEP, PAGED_LATENT_40);
        return deepest(gpu, PAGED_LATENT_24_DEEP, PAGED_LATENT_24);
    }
    if (shape->key_dim > 128) return kind == TILES_DECODE ? PAGED_HEAD_256_16 : PAGED_HEAD_256_64;
    if (kind == TILES_PREFILL) return PAGED_HEAD_128_128;
    if (kind != TILES_DECODE) return PAGED_HEAD_128_64;
    return deepest(gpu, PAGED_HEAD_128_16_DEEP, PAGED_HEAD_128_16);
}

static bool suits(PagedTileId id, const AttentionShape *shape) {
    return shape->key_dim == PAGED_TILES[id].key_dim && shape->value_dim == PAGED_TILES[id].value_dim &&
           shape->latent == (shape->key_dim != shape->value_dim);
}

/* Of the tiles that take the queries in equally few parts, the smallest. */
static PagedTileId choose_latent_code_tile(int queries) {
    int parts = CEIL_DIV(queries, PAGED_TILES[PAGED_LATENT_64_WGMMA_CODES].queries);
    PagedTileId id = PAGED_LATENT_24_WGMMA_CODES;
    while (PAGED_TILES[id].queries < CEIL_DIV(queries, parts)) id++;
    return id;
}

static int queries_of(const AttentionShape *shape, TileKind kind) {
    enum { MANY = 1 << 20 };
    return kind == TILES_PREFILL ? MANY : (1 + (int)kind - TILES_DECODE) * shape->heads / shape->kv_heads;
}

/* Two small tiles over the codes beat one large tile that widens them into shared memory. With heads of 256,
 * any number do. */
static PagedTileId choose_gqa_code_tile(const AttentionShape *shape, int queries, PagedTileId large) {
    bool wide = shape->key_dim == 256;
    PagedTileId least = wide ? PAGED_HEAD_256_16_CODES : PAGED_HEAD_128_16_CODES;
    PagedTileId larger = wide ? PAGED_HEAD_256_32_CODES : PAGED_HEAD_128_32_CODES;
    if (queries <= PAGED_TILES[least].queries) return least;
    return wide || queries <= 2 * PAGED_TILES[larger].queries ? larger : large;
}

/* The tile that does the work of `id` faster over an 8-bit cache, or else `id`. */
static PagedTileId tile_for_codes(const Gpu *gpu, const AttentionShape *shape, TileKind kind,
                                  PagedTileId id) {
    if (!suits(id, shape)) return id;
    int queries = queries_of(shape, kind);
    if (shape->latent) {
        if (gpu->wgmma && !gpu->invariant) return choose_latent_code_tile(queries);
        if (id == PAGED_LATENT_64) return id;
        return kind == TILES_DECODE ? PAGED_LATENT_24_CODES : PAGED_LATENT_40_CODES;
    }
    if (id == PAGED_HEAD_128_WGMMA) id = PAGED_HEAD_128_WGMMA_CODES;
    return kind == TILES_PREFILL || gpu->invariant ? id : choose_gqa_code_tile(shape, queries, id);
}

/* Where one mma tile holds a sequence's queries, it keeps up with memory and leaves room for other kernels.
 */
static PagedTileId choose_tile(const Gpu *gpu, const AttentionShape *shape, TileKind kind) {
    PagedTileId mma = choose_mma_tile(gpu, shape, kind);
    int queries = queries_of(shape, kind);
    if (gpu->invariant || queries <= PAGED_TILES[mma].queries) return mma;
    if (gpu->wgmma && suits(PAGED_HEAD_128_WGMMA, shape)) return PAGED_HEAD_128_WGMMA;
    if (!gpu->wgmma || !suits(PAGED_LATENT_64_WGMMA, shape)) {
        /* Each tile reads the cache once more. */
        PagedTileId large = choose_mma_tile(gpu, shape, TILES_PREFILL);
        bool fewer = kind == TILES_VERIFY && CEIL_DIV(queries, PAGED_TILES[large].queries) <
                                                 CEIL_DIV(queries, PAGED_TILES[mma].queries);
        return fewer ? large : mma;
    }
    return queries <= PAGED_TILES[PAGED_LATENT_64_WGMMA].queries ? PAGED_LATENT_64_WGMMA
                                                                 : PAGED_LATENT_128_WGMMA;
}

/* Expanding a position's latents costs as much as it saves so many rows. It is where the two ways took
 * equally long on an H100. */
static int expansion_rows(const Gpu *gpu, PagedTileId prefill_tile) {
    if (PAGED_TILES[prefill_tile].wgmma && !PAGED_TILES[prefill_tile].codes) return 700;
    return gpu->wgmma ? LEAST_LONG_CHUNK_ROWS : 520;
}

AttentionKind choose_attention(const Gpu *gpu, AttentionShape shape, int head_dim, const Limits *limits) {
    AttentionKind attention = {.shape = shape,
                               .has_long_chunks = !gpu->invariant && has_contiguous_attention(gpu, head_dim)};
    for (TileKind kind = 0; kind < TILE_KINDS; kind++) {
        PagedTileId id = choose_tile(gpu, &shape, kind);
        if (limits->cache_type != CACHE_WIDE) id = tile_for_codes(gpu, &shape, kind, id);
        int blocks = gpu->sms * resident_blocks(gpu, id) / (1 + PAGED_TILES[id].pair);
        attention.tiles[kind] = (TileChoice){.id = id, .wave = MAX(1, blocks / shape.kv_heads)};
    }
    attention.expansion_rows = expansion_rows(gpu, attention.tiles[TILES_PREFILL].id);
    return attention;
}

/* The numbers are where the two ways took equally long on an H100. */
int long_chunk_end(const AttentionKind *attention, int rows) {
    enum { LATENT_POSITIONS = 2000, GQA_ROWS = 1024, GQA_POSITIONS = 8192 };
    if (!attention->has_long_chunks || rows < LEAST_LONG_CHUNK_ROWS) return 0;
    if (attention->shape.latent) {
        /* Absorbing has a cost for each row too, so at the start of a context fewer rows suffice. */
        int missing = attention->expansion_rows - rows;
        return missing <= 0 ? INT32_MAX : LATENT_POSITIONS * rows / missing;
    }
    if (attention->tiles[TILES_PREFILL].id != PAGED_HEAD_128_WGMMA) return INT32_MAX;

    /* Blocks over the pages take longer to start, which shows only if there are many short ones. */
    return rows < GQA_ROWS ? 0 : GQA_POSITIONS;
}
