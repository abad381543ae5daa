#include "backend/cuda/tiling.h"

#include <math.h>

/* Microseconds that a block spends on one column block of a tile, with weights of 4, 8 and 16 bits. These and
 * the overheads were fitted to a sweep on Hopper; only their ratios matter. */
static const struct {
    Family family;
    int tokens, rows;
    float steps[3];
} STEPS[] = {
    {FAMILY_MMA, 8, 64, {0.292F, 0.343F, 0.645F}},
    {FAMILY_MMA, 16, 32, {0.245F, 0.245F, 0.365F}},
    {FAMILY_MMA, 16, 64, {0.332F, 0.444F, 0.675F}},
    {FAMILY_MMA, 16, 128, {0.692F}},
    {FAMILY_MMA, 32, 32, {0.313F}},
    {FAMILY_MMA, 32, 64, {0.528F, 0.615F, 0.952F}},
    {FAMILY_MMA, 32, 128, {0.932F}},
    {FAMILY_MMA, 32, 256, {1.621F}},
    {FAMILY_MMA, 64, 64, {0.9F, 0.945F, 1.082F}},
    {FAMILY_MMA, 64, 128, {1.571F, 1.775F, 2.588F}},
    {FAMILY_MMA, 64, 256, {1.278F}},
    {FAMILY_WGMMA, 16, 64, {0.25F}},
    {FAMILY_WGMMA, 16, 128, {0.342F, 0.377F, 0.604F}},
    {FAMILY_WGMMA, 32, 64, {0.253F, 0.258F, 0.407F}},
    {FAMILY_WGMMA, 32, 128, {0.379F, 0.406F}},
    {FAMILY_WGMMA, 32, 192, {0.515F}},
    {FAMILY_WGMMA, 48, 192, {0.6F}},
    {FAMILY_WGMMA, 64, 64, {0.306F, 0.337F, 0.447F}},
    {FAMILY_WGMMA, 64, 128, {0.512F, 0.512F, 0.583F}},
    {FAMILY_WGMMA, 64, 192, {0.682F, 0.75F}},
    {FAMILY_WGMMA, 128, 64, {0.436F, 0.455F, 0.52F}},
    {FAMILY_WGMMA, 128, 128, {0.699F, 0.699F, 0.898F}},
    {FAMILY_WGMMA, 128, 192, {1.005F, 1.005F}},
    {FAMILY_WGMMA, 192, 128, {[2] = 1.06F}},
    {FAMILY_WGMMA, 256, 128, {1.343F, [2] = 1.343F}},
};

/* Microseconds of a launch, of each tile, of joining sums at all, and of each part that is joined. Tiles and
 * parts also cost by their results. */
static const struct Overheads {
    float launch, tile, tile_results, join, part, part_results;
} MMA_OVERHEADS = {0, 1.78F, 0.061F, 0.952F, 0.174F, 0.142F},
  WGMMA_OVERHEADS = {2.07F, 0.069F, 0.037F, 0.52F, 0.017F, 0.13F};

static const Tiling HELD = {FAMILY_HELD, HELD_TOKENS, STRIP_ROWS, 0, 1};

static const int SPLITS[] = {1, 2, 3, 4, 6, 8, 16};

/* A product as one tiling sees it. */
typedef struct {
    int tiles, col_blocks;
    float step, results; /* of a tile, in units of 1024 */
    bool x_fits_l2;
    bool shares; /* two blocks fit on a processor */
} Load;

int list_tilings(const Gpu *gpu, CodeType code, Tiling list[MAX_TILINGS]) {
    if (code == CODE_F16) code = CODE_BF16;
    list[0] = HELD;
    int count = mma_tilings(code, list, matvec_tilings(list, 1));
    return gpu->wgmma ? wgmma_tilings(code, list, count) : count;
}

bool can_take(Tiling tiling, int k, bool experts) {
    return tiling.family != FAMILY_HELD || (!experts && k <= HELD_TEAM * HELD_COLS);
}

void launch_tiled(const Gpu *gpu, const Matmul *matmul, Tiling tiling) {
    switch (tiling.family) {
    case FAMILY_HELD: launch_held(gpu, matmul); break;
    case FAMILY_MATVEC: launch_matvec(gpu, matmul, tiling); break;
    case FAMILY_MMA: launch_matmul_mma(gpu, matmul, tiling); break;
    case FAMILY_WGMMA: launch_matmul_wgmma(gpu, matmul, tiling); break;
    }
}

const char *family_name(Family family) {
    static const char *const NAMES[] = {"held", "matvec", "mma", "wgmma"};
    return NAMES[family];
}

bool uses_matvec(const Gpu *gpu) { return !gpu->only_wgmma && !gpu->invariant; }

/* A third of the registers, so that two more such kernels can load their weights meanwhile. */
static bool fits_registers(const Gpu *gpu, int m, int n, int k) {
    int team = CEIL_DIV(k, HELD_COLS);
    return m <= HELD_TOKENS && team <= HELD_TEAM && CEIL_DIV(n, STRIP_ROWS) * team <= 8 * gpu->processors;
}

bool can_fuse_norm(const Gpu *gpu, int m, int n, int k) {
    if (!uses_matvec(gpu)) return false;
    return n && fits_registers(gpu, m, n, k) ? m <= HELD_NORMED_TOKENS : m <= 2 && m * k <= 12288;
}

bool runs_experts_directly(const Gpu *gpu, int tokens) { return uses_matvec(gpu) && tokens <= 4; }

/* Half as much again as the mean, so that few experts need a second run. */
int choose_run_rows(const Gpu *gpu, int rows, int experts, unsigned codes) {
    int wanted = CEIL_DIV(3 * rows, 2 * experts);
    /* BF16 weights are dear to fetch from L2, so more tokens should share them. */
    if (gpu->wgmma && codes == 1U << CODE_BF16 && wanted > 128) return 192;
    if (wanted <= 32) return wanted <= 8 ? 8 : wanted <= 16 ? 16 : 32;
    if (!gpu->wgmma) return wanted <= 48 ? 32 : 64; /* a second run costs mma less than a half-empty tile */
    return wanted <= 48 ? 48 : wanted <= 96 ? 64 : 128;
}

static Load load_of(const Matmul *p, Tiling tiling) {
    int tokens = p->experts ? p->run_rows : MIN(p->m, tiling.tokens);
    int jobs = p->experts ? p->run_count : CEIL_DIV(p->m, tiling.tokens) * MAX(p->heads, 1);
    Load load = {jobs * CEIL_DIV(p->n, tiling.rows),
                 CEIL_DIV(p->k, TILE_COLS),
                 0,
                 (float)(tokens * tiling.rows) / 1024,
                 (int64_t)p->m * p->k <= 8 << 20,
                 tiling.tokens * tiling.rows <= (tiling.family == FAMILY_WGMMA ? 4096 : 8192)};
    for (size_t i = 0; i < COUNT_OF(STEPS); i++)
        if (STEPS[i].family == tiling.family && STEPS[i].tokens == tiling.tokens &&
            STEPS[i].rows == tiling.rows)
            load.step = STEPS[i].steps[code_bits(p->weights.code) / 8];
    CHECK(load.step > 0);
    return load;
}

/* The work and the reading of the weights overlap, but not quite. */
static float overlapped(float work, float reading) { return sqrtf(hypotf(work * work, reading * reading)); }

/* Both families give whole tiles to blocks in waves, and deal out the column blocks of those that are left.
 */
static float estimate(const Gpu *gpu, bool wgmma, Load load, int splits, float reading) {
    /* With some processors idle, the next kernel's blocks would land two on one. */
    if (wgmma && load.shares && splits > 1 && load.tiles * splits < gpu->processors) return INFINITY;
    int places = gpu->processors * (!wgmma && load.shares ? 2 : 1), waves = load.tiles / places,
        left = load.tiles % places;
    int sharers = MAX(1, MIN(places, left * splits)), last_steps = CEIL_DIV(left * load.col_blocks, sharers);
    bool uneven = left && sharers % left;
    int others = left ? CEIL_DIV(sharers, left) - 1 : 0;
    float last = (float)last_steps, parts = (float)others + (uneven ? 0.5F : 0);
    float tiles = (float)(waves + (left > 0)) + (uneven && !wgmma ? 0.646F : 0);
    /* Blocks that share tiles are at different columns, so they no longer find each other's x in L2. */
    if (sharers > left && !load.x_fits_l2) last *= 1.4F;
    if (places > gpu->processors && sharers <= gpu->processors)
        last *= 0.722F; /* each has a processor to itself */

    struct Overheads cost = wgmma ? WGMMA_OVERHEADS : MMA_OVERHEADS;
    float work = ((float)(waves * load.col_blocks) + last) * load.step +
                 tiles * (cost.tile + cost.tile_results * load.results);
    return cost.launch + overlapped(work, reading) + (parts > 0 ? cost.join : 0) +
           parts * (cost.part + cost.part_results * load.results);
}

static bool may_use(const Gpu *gpu, const Matmul *p, Tiling tiling) {
    if (tiling.family == FAMILY_HELD || tiling.family == FAMILY_MATVEC ||
        (p->experts && tiling.tokens < p->run_rows))
        return false;
    /* wgmma reads on into the next head's x, which only weights of zero can cancel. */
    bool ragged_heads = p->heads && p->k % TILE_COLS && p->weights.code != CODE_BF16;
    if (tiling.family == FAMILY_WGMMA) return !ragged_heads;
    /* Unsplit, all wgmma tiles sum in one order, and so do all mma tiles of one variant. */
    if (gpu->invariant) return (ragged_heads || !gpu->wgmma) && tiling.variant == MMA_TWO_SUMS;
    return ragged_heads || !gpu->only_wgmma;
}

/* The estimates for mma err more, so where there is a choice it must win clearly. But up to 8 tokens would
 * half fill a wgmma tile, and there a model does better with mma. */
static float mma_handicap(const Matmul *p) { return p->m <= 8 ? 0.875F : 1.25F; }

static Tiling choose_tiles(const Gpu *gpu, const Matmul *p) {
    Tiling list[MAX_TILINGS], best = {0};
    int count = list_tilings(gpu, p->weights.code, list),
        matrices = p->experts ? p->run_count : MAX(p->heads, 1);
    float bytes = (float)p->n * (float)p->k * (float)(matrices * code_bits(p->weights.code)) / 7.7F;
    float reading = p->experts && p->run_rows > 64 ? 0 : bytes / (23000.0F * (float)gpu->processors),
          least = INFINITY;
    for (Tiling *tiling = list; tiling < list + count; tiling++) {
        if (!may_use(gpu, p, *tiling)) continue;
        Load load = load_of(p, *tiling);
        int most_splits = gpu->invariant ? 1 : MAX(1, load.col_blocks / 2);
        for (size_t i = 0; i < COUNT_OF(SPLITS) && SPLITS[i] <= most_splits; i++) {
            float time = estimate(gpu, tiling->family == FAMILY_WGMMA, load, SPLITS[i], reading);
            if (gpu->wgmma && tiling->family == FAMILY_MMA) time *= mma_handicap(p);
            if (time < least) least = time, best = *tiling, best.splits = SPLITS[i];
        }
    }
    return best;
}

/* Each warp costs a few hundred instructions before it starts, so it should get several tiles; and about
 * three blocks on a processor keep the memory busy. */
static Tiling choose_matvec(const Gpu *gpu, const Matmul *p) {
    for (int rows = STRIP_ROWS; !p->experts && rows <= 8 * STRIP_ROWS; rows *= 2) {
        int tiles = rows / STRIP_ROWS * CEIL_DIV(p->k, TILE_COLS);
        if (CEIL_DIV(p->n, rows) * MAX(p->heads, 1) <= gpu->processors && tiles >= 8 &&
            tiles * code_bits(p->weights.code) <= 4 * 80 && p->m * p->k <= 12288)
            return (Tiling){FAMILY_MATVEC, MATVEC_TOKENS, rows, 1, 1};
    }
    int jobs = p->experts ? p->run_count : MAX(p->heads, 1), strips = jobs * CEIL_DIV(p->n, STRIP_ROWS);
    int col_blocks = CEIL_DIV(p->k, TILE_COLS), length = col_blocks * code_bits(p->weights.code) / 4,
        warps = 8;
    while (warps > 1 && (warps > col_blocks || 3 * warps > length ||
                         (strips * warps > 22 * gpu->processors && length < 12 * warps)))
        warps /= 2;
    Tiling tiling = {FAMILY_MATVEC, MATVEC_TOKENS, 8 * STRIP_ROWS / warps, 0, 1};
    if (p->experts) {
        if (strips > 16 * gpu->processors) tiling.rows = 8 * STRIP_ROWS;
        return tiling;
    }
    if (!p->norm.weight && strips <= gpu->processors && col_blocks >= 64)
        tiling.rows = 64, tiling.splits = 6;
    else if (!p->norm.weight && strips <= gpu->processors && col_blocks >= 32)
        tiling.splits = 3;
    else
        tiling.variant = p->weights.code == CODE_BF16;
    return tiling;
}

Tiling choose_tiling(const Gpu *gpu, const Matmul *p) {
    bool small = (int64_t)p->n * p->k * MAX(p->heads, 1) * code_bits(p->weights.code) <= 24 << 23;
    /* With few columns, an expert's warps would do little but start and end. */
    bool suits_experts = p->run_rows <= MATVEC_TOKENS && p->k <= 3072 && (p->k >= 1024 || !gpu->wgmma);
    bool few = p->experts ? suits_experts : p->m <= (small ? 4 : 2) && p->k <= 16384;
    if (!uses_matvec(gpu)) return choose_tiles(gpu, p);
    if (!p->experts && fits_registers(gpu, p->m, p->n * MAX(p->heads, 1), p->k)) return HELD;
    return few ? choose_matvec(gpu, p) : choose_tiles(gpu, p);
}
