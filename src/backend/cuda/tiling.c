#include "backend/cuda/tiling.h"

#include <math.h>

/* Microseconds that a processor spends on one column block of a tile, with 4-bit weights. These and the
 * constants in the estimates were fitted to a sweep on Hopper; only their ratios matter. */
static const struct {
    Family family;
    int tokens, rows;
    float step;
} STEPS[] = {
    {FAMILY_WGMMA, 16, 64, 0.25F},    {FAMILY_WGMMA, 16, 128, 0.342F},  {FAMILY_WGMMA, 32, 64, 0.253F},
    {FAMILY_WGMMA, 32, 128, 0.379F},  {FAMILY_WGMMA, 48, 192, 0.6F},    {FAMILY_WGMMA, 64, 64, 0.306F},
    {FAMILY_WGMMA, 64, 128, 0.512F},  {FAMILY_WGMMA, 64, 192, 0.682F},  {FAMILY_WGMMA, 128, 64, 0.436F},
    {FAMILY_WGMMA, 128, 128, 0.699F}, {FAMILY_WGMMA, 128, 192, 1.005F}, {FAMILY_WGMMA, 256, 128, 1.343F},
    {FAMILY_WGMMA, 192, 128, 1.02F},  {FAMILY_MMA, 8, 64, 0.143F},      {FAMILY_MMA, 16, 32, 0.11F},
    {FAMILY_MMA, 16, 64, 0.181F},     {FAMILY_MMA, 16, 128, 0.32F},     {FAMILY_MMA, 32, 32, 0.171F},
    {FAMILY_MMA, 32, 64, 0.262F},     {FAMILY_MMA, 32, 128, 0.46F},     {FAMILY_MMA, 64, 64, 0.465F},
    {FAMILY_MMA, 64, 128, 0.774F},    {FAMILY_MMA, 64, 256, 1.489F},
};

static const Tiling HELD = {FAMILY_HELD, HELD_TOKENS, STRIP_ROWS, 0, 1};

static const int SPLITS[] = {1, 2, 3, 4, 6, 8, 16};

/* The estimates for mma err more, so where there is a choice it must win clearly. */
static const float MMA_HANDICAP = 1.25F;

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

void launch_tiled(const Gpu *gpu, const Matmul *matmul, Tiling tiling) {
    if (tiling.family == FAMILY_HELD && (matmul->experts || matmul->k > HELD_TEAM * HELD_COLS))
        tiling.family = FAMILY_MATVEC;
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
    return !gpu->wgmma ? 64 : wanted <= 48 ? 48 : wanted <= 96 ? 64 : 128;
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
            load.step = STEPS[i].step;
    CHECK(load.step > 0);
    return load;
}

/* The work and the reading of the weights overlap, but not quite. */
static float overlapped(float work, float reading) { return sqrtf(hypotf(work * work, reading * reading)); }

static float estimate_wgmma(const Gpu *gpu, Load load, int splits, float reading) {
    int blocks = MIN(gpu->processors, load.tiles * splits), waves = load.tiles / blocks,
        left = load.tiles % blocks;
    /* With some processors idle, the next kernel's blocks would land two on one. */
    if (load.shares && splits > 1 && blocks < gpu->processors) return INFINITY;
    int sharers = MAX(1, MIN(blocks, left * splits)),
        steps = waves * load.col_blocks + CEIL_DIV(left * load.col_blocks, sharers);
    int others = left ? CEIL_DIV(sharers, left) - 1 : 0;
    float parts = (float)others + (left && sharers % left ? 0.5F : 0);
    float work = (float)steps * load.step + (float)(waves + (left > 0)) * (0.069F + 0.037F * load.results);
    /* Blocks that share tiles are at different columns, so they no longer find each other's x in L2. */
    if (sharers > left && !load.x_fits_l2)
        work += 0.4F * (float)(steps - waves * load.col_blocks) * load.step;
    return 2.07F + overlapped(work, reading) + (parts > 0 ? 0.52F : 0) +
           parts * (0.017F + 0.13F * load.results);
}

static float estimate_mma(const Gpu *gpu, Load load, int splits, float reading) {
    int turns = CEIL_DIV(load.tiles * splits, gpu->processors), steps = CEIL_DIV(load.col_blocks, splits);
    /* A block or two cannot hide their latencies. */
    float idling = !load.shares || turns > 2 ? 0 : turns == 1 ? 0.73F : 0.3F;
    float work =
        ((float)turns + idling) * (float)steps * load.step + (float)turns * (0.636F + 0.147F * load.results);
    return 0.75F + overlapped(work, reading) + (splits > 1 ? 0.85F : 0) +
           (float)(splits - 1) * (0.175F + 0.101F * load.results);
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
            float time = (tiling->family == FAMILY_WGMMA ? estimate_wgmma : estimate_mma)(gpu, load,
                                                                                          SPLITS[i], reading);
            if (gpu->wgmma && tiling->family == FAMILY_MMA) time *= MMA_HANDICAP;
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

/* Decoding 4-bit weights sets the pace, and small mma tiles bring the most warps to it. The splits fill one
 * wave of three blocks on a processor. */
static Tiling choose_for_large_int4(const Gpu *gpu, const Matmul *p) {
    int tiles = CEIL_DIV(p->n, TILE_ROWS), splits = MAX(1, 3 * gpu->processors / tiles);
    /* The smallest tile is too short to hide its latencies unless that wave is nearly full. */
    if (p->m <= 8 && tiles * splits < 2 * gpu->processors) splits *= 4;
    return (Tiling){FAMILY_MMA, ROUND_UP(p->m, 8), TILE_ROWS, .splits = splits};
}

Tiling choose_tiling(const Gpu *gpu, const Matmul *p) {
    bool small = (int64_t)p->n * p->k * MAX(p->heads, 1) * code_bits(p->weights.code) <= 24 << 23;
    bool few = p->experts ? p->run_rows <= MATVEC_TOKENS && p->k <= 3072 : p->m <= (small ? 4 : 2);
    if (p->k > 16384) few = false;
    if (!uses_matvec(gpu)) return choose_tiles(gpu, p);
    if (!p->experts && fits_registers(gpu, p->m, p->n * MAX(p->heads, 1), p->k)) return HELD;
    if (few) return choose_matvec(gpu, p);
    return is_large(p) && p->m <= 16 && p->weights.code == CODE_INT4 ? choose_for_large_int4(gpu, p)
                                                                     : choose_tiles(gpu, p);
}
