/* The costs here were fitted to `nibble bench kernels --sweep` on an H100, as bench/fit_gemm_costs.py does.
 */
#include "backend/cuda/plan/gemm_cost.h"

#include <math.h>

/* Microseconds that a block spends on one column block of a tile, with weights of 4, 8 and 16 bits. An mma
 * tile that can share an SM counts as if two blocks did. */
typedef struct {
    int tokens, rows;
    float by_bits[3];
} TileCost;

/* In microseconds. Results count in units of 1,024. */
typedef struct {
    float launch;
    float tile, tile_results;       /* for each tile of a block: its prologue and epilogue */
    float fix_up;                   /* if there are partial sums at all */
    float partial, partial_results; /* for each set that a block adds */
    TileCost tiles[16];
} KernelCosts;

static const KernelCosts MMA_COSTS = {
    .launch = 0,
    .tile = 1.78F,
    .tile_results = 0.061F,
    .fix_up = 0.952F,
    .partial = 0.174F,
    .partial_results = 0.142F,
    .tiles =
        {
            {.tokens = 8, .rows = 64, .by_bits = {0.292F, 0.343F, 0.645F}},
            {.tokens = 16, .rows = 32, .by_bits = {0.245F, 0.245F, 0.365F}},
            {.tokens = 16, .rows = 64, .by_bits = {0.332F, 0.444F, 0.675F}},
            {.tokens = 16, .rows = 128, .by_bits = {0.692F}},
            {.tokens = 32, .rows = 32, .by_bits = {0.313F}},
            {.tokens = 32, .rows = 64, .by_bits = {0.528F, 0.615F, 0.952F}},
            {.tokens = 32, .rows = 128, .by_bits = {0.932F}},
            {.tokens = 32, .rows = 256, .by_bits = {1.621F}},
            {.tokens = 64, .rows = 64, .by_bits = {0.9F, 0.945F, 1.082F}},
            {.tokens = 64, .rows = 128, .by_bits = {1.571F, 1.775F, 2.588F}},
            {.tokens = 64, .rows = 256, .by_bits = {1.278F}},
            {.tokens = 128, .rows = 256, .by_bits = {2.092F, 2.432F, 2.592F}},
        },
};

static const KernelCosts WGMMA_COSTS = {
    .launch = 2.07F,
    .tile = 0.069F,
    .tile_results = 0.037F,
    .fix_up = 0.52F,
    .partial = 0.017F,
    .partial_results = 0.13F,
    .tiles =
        {
            {.tokens = 16, .rows = 64, .by_bits = {0.25F}},
            {.tokens = 16, .rows = 128, .by_bits = {0.342F, 0.377F, 0.604F}},
            {.tokens = 32, .rows = 64, .by_bits = {0.253F, 0.258F, 0.407F}},
            {.tokens = 32, .rows = 128, .by_bits = {0.379F, 0.406F}},
            {.tokens = 32, .rows = 192, .by_bits = {0.515F}},
            {.tokens = 48, .rows = 192, .by_bits = {0.6F}},
            {.tokens = 64, .rows = 64, .by_bits = {0.306F, 0.337F, 0.447F}},
            {.tokens = 64, .rows = 128, .by_bits = {0.512F, 0.512F, 0.583F}},
            {.tokens = 64, .rows = 192, .by_bits = {0.682F, 0.75F}},
            {.tokens = 128, .rows = 64, .by_bits = {0.436F, 0.455F, 0.52F}},
            {.tokens = 128, .rows = 128, .by_bits = {0.699F, 0.699F, 0.898F}},
            {.tokens = 128, .rows = 192, .by_bits = {1.005F, 1.005F}},
            {.tokens = 192, .rows = 128, .by_bits = {[2] = 1.06F}},
            {.tokens = 256, .rows = 128, .by_bits = {1.343F, [2] = 1.343F}},
        },
};

/* These four were chosen by hand, from the sweep's largest errors. */
static const float ALONE_ON_SM = 0.722F;    /* an mma block's time without its neighbour */
static const float STRADDLED_TILE = 0.646F; /* of a tile's overhead, for an mma block that has parts of two */

/* Stream-K blocks are at different columns, so they find each other's x in L2 only if it takes no more than a
 * share of that. Otherwise they are slower by a factor. */
static const double X_SHARE_OF_L2 = 0.32;
static const float X_FROM_MEMORY = 1.4F;

/* Not fitted: the share of its nominal bandwidth at which an H100 reads weights, and the bits of codes in a
 * byte of 4-bit weights with their scales. */
static const float READ_EFFICIENCY = 0.9056F;
static const float CODE_BITS_PER_BYTE = 7.7F;

static float column_block_cost(const KernelCosts *costs, const Gemm *gemm, Tiling tiling) {
    float cost = 0;
    for (const TileCost *tile = costs->tiles; tile < costs->tiles + COUNT_OF(costs->tiles); tile++)
        if (tile->tokens == tiling.tokens && tile->rows == tiling.rows)
            cost = tile->by_bits[code_bits(gemm->weights.code) / 8];
    CHECK(cost > 0);
    return cost;
}

/* Long runs of experts are bound by arithmetic, and most of them find their weights in L2. */
static float reading_cost(const Gpu *gpu, const Gemm *gemm) {
    if (gemm->experts && gemm->run_rows > 64) return 0;
    int matrices = gemm->experts ? gemm->run_count : MAX(gemm->heads, 1);
    float bytes = (float)gemm->n * (float)gemm->k * (float)(matrices * code_bits(gemm->weights.code)) /
                  CODE_BITS_PER_BYTE;
    return bytes / (READ_EFFICIENCY * (float)(gpu->bandwidth / 1e6));
}

/* Arithmetic and reading overlap, but not quite: this is their 4-norm. */
static float overlapped(float work, float reading) { return sqrtf(hypotf(work * work, reading * reading)); }

/* Whether two blocks of the tile fit an H100's SM. */
static bool can_share_sm(Tiling tiling) {
    return tiling.tokens * tiling.rows <= (tiling.kernel == GEMM_WGMMA ? 4096 : 8192);
}

static int output_tiles(const Gemm *gemm, Tiling tiling) {
    return gemm_token_tiles(gemm, tiling.tokens) * CEIL_DIV(gemm->n, tiling.rows);
}

/* Both kernels give whole tiles to blocks in waves, and deal out the column blocks of those that are left. */
GemmWork gemm_work(const Gpu *gpu, const Gemm *gemm, Tiling tiling) {
    bool mma = tiling.kernel == GEMM_MMA;
    bool timed_in_pairs = mma && can_share_sm(tiling);
    bool runs_in_pairs = timed_in_pairs && mma_occupancy(gpu, gemm, tiling.tile).blocks_per_sm > 1;
    int tiles = output_tiles(gemm, tiling);
    int col_blocks = CEIL_DIV(gemm->k, TILE_COLS);
    int wave = gpu->sms * (runs_in_pairs ? 2 : 1);
    int waves = tiles / wave;
    int left = tiles % wave;

    int stream_k_blocks = MAX(1, MIN(wave, left * tiling.splits));
    bool uneven = left && stream_k_blocks % left;
    int other_blocks = left ? CEIL_DIV(stream_k_blocks, left) - 1 : 0;
    int last_col_blocks = CEIL_DIV(left * col_blocks, stream_k_blocks);

    float last_wave = (float)last_col_blocks;
    bool x_fits_l2 = (double)gemm->m * gemm->k * sizeof(Bf16) <= X_SHARE_OF_L2 * (double)gpu->l2_bytes;
    if (stream_k_blocks > left && !x_fits_l2) last_wave *= X_FROM_MEMORY;
    if (wave > gpu->sms && stream_k_blocks <= gpu->sms) last_wave *= ALONE_ON_SM;

    int tokens = gemm->experts ? gemm->run_rows : MIN(gemm->m, tiling.tokens);
    return (GemmWork){.col_blocks = ((float)(waves * col_blocks) + last_wave) *
                                    (timed_in_pairs && !runs_in_pairs ? ALONE_ON_SM : 1),
                      .tiles = (float)(waves + (left > 0)) + (uneven && mma ? STRADDLED_TILE : 0),
                      .partials = (float)other_blocks + (uneven ? 0.5F : 0),
                      .results = (float)(tokens * tiling.rows) / 1024,
                      .reading = reading_cost(gpu, gemm)};
}

static const KernelCosts *costs_of(Tiling tiling) {
    return tiling.kernel == GEMM_WGMMA ? &WGMMA_COSTS : &MMA_COSTS;
}

static float fix_up_cost(const KernelCosts *cost, GemmWork work) {
    return (work.partials > 0 ? cost->fix_up : 0) +
           work.partials * (cost->partial + cost->partial_results * work.results);
}

float gemm_fix_up_cost(const Gpu *gpu, const Gemm *gemm, Tiling tiling) {
    return fix_up_cost(costs_of(tiling), gemm_work(gpu, gemm, tiling));
}

float gemm_cost(const Gpu *gpu, const Gemm *gemm, Tiling tiling) {
    GemmWork work = gemm_work(gpu, gemm, tiling);
    const KernelCosts *cost = costs_of(tiling);
    float arithmetic = work.col_blocks * column_block_cost(cost, gemm, tiling) +
                       work.tiles * (cost->tile + cost->tile_results * work.results);
    return cost->launch + overlapped(arithmetic, work.reading) + fix_up_cost(cost, work);
}

/* A second block hides more latency than the stages that it displaces, as long as three are left. */
MmaOccupancy mma_occupancy(const Gpu *gpu, const Gemm *gemm, int tile) {
    MmaLayout layout = mma_layout(MMA_TILES[tile], gemm->weights.code, mma_has_one_group(gemm));
    MmaOccupancy deep = {.stages = layout.stages, .shared_bytes = mma_shared_bytes(layout, layout.stages)};
    MmaOccupancy shallow = {.stages = layout.shallow_stages,
                            .shared_bytes = mma_shared_bytes(layout, layout.shallow_stages)};
    deep.blocks_per_sm = gpu_resident_blocks(gpu, deep.shared_bytes, layout.blocks_per_sm);
    shallow.blocks_per_sm = gpu_resident_blocks(gpu, shallow.shared_bytes, layout.blocks_per_sm);
    return deep.blocks_per_sm == 1 && shallow.blocks_per_sm > 1 && shallow.stages >= 3 ? shallow : deep;
}
