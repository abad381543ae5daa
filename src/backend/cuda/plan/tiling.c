#include "backend/cuda/plan/tiling.h"

#include <math.h>
#include <string.h>

#include "backend/cuda/kernels/gemm/wgmma.h"
#include "backend/cuda/plan/gemm_cost.h"
#include "backend/cuda/plan/gemv_tiling.h"

int list_tilings(const Gpu *gpu, CodeType code, Tiling list[MAX_TILINGS]) {
    if (code == CODE_F16) code = CODE_BF16;
    int count = 0;
    list[count++] = register_gemv();
    for (int rows = STRIP_ROWS; rows <= STREAM_GEMV_ROWS; rows *= 2) {
        list[count++] = stream_gemv(rows, false);
        list[count++] = stream_gemv(rows, true);
    }
    for (int rows = 2 * STREAM_GEMV_ROWS; rows <= MAX_WARP_STRIPS * STREAM_GEMV_ROWS; rows *= 2)
        list[count++] = stream_gemv(rows, false);
    for (int i = 0; i < (int)COUNT_OF(MMA_TILES); i++)
        if (mma_is_built(MMA_TILES[i], code))
            list[count++] = (Tiling){.kernel = GEMM_MMA,
                                     .tokens = MMA_TILES[i].tokens,
                                     .rows = MMA_TILES[i].rows,
                                     .tile = i,
                                     .splits = 1};
    for (int i = 0; gpu->wgmma && i < (int)COUNT_OF(WGMMA_TILES); i++)
        if (wgmma_is_built(WGMMA_TILES[i], code))
            list[count++] = (Tiling){.kernel = GEMM_WGMMA,
                                     .tokens = WGMMA_TILES[i].tokens,
                                     .rows = WGMMA_TILES[i].rows,
                                     .tile = i,
                                     .splits = 1};
    return count;
}

bool tiling_can_take(Tiling tiling, int k, bool experts) {
    if (tiling.kernel == GEMV_STREAM && tiling.rows > STREAM_GEMV_ROWS) return experts && !has_long_rows(k);
    return tiling.kernel != GEMV_REGISTER || (!experts && k <= MAX_REGISTER_GEMV_COLS);
}

const char *gemm_kernel_label(GemmKernel kernel) {
    static const char *const LABELS[] = {
        [GEMV_REGISTER] = "held", [GEMV_STREAM] = "matvec", [GEMM_MMA] = "mma", [GEMM_WGMMA] = "wgmma"};
    return LABELS[kernel];
}

/* Half as much again as the mean, so that few experts need a second run. */
int choose_run_rows(const Gpu *gpu, int rows, int experts, unsigned codes) {
    int wanted = CEIL_DIV(3 * rows, 2 * experts);
    /* BF16 weights are dear to fetch from L2, so more tokens should share them. */
    if (gpu->wgmma && codes == CODES_BF16 && wanted > 128) return 192;
    if (wanted <= 8) return 8;
    if (wanted <= 16) return 16;
    if (wanted <= 32) return 32;
    if (!gpu->wgmma && !gpu->invariant && wanted > 96) return 128;
    if (!gpu->wgmma) return wanted <= 48 ? 32 : 64; /* a second run costs mma less than a half-empty tile */
    if (wanted < 48) return 48;
    return wanted <= 96 ? 64 : 128;
}

static bool may_use(const Gpu *gpu, const Gemm *gemm, Tiling tiling) {
    enum { INVARIANT_COL_WARPS = 2 }; /* every code has mma tiles with so many */
    if (tiling.kernel == GEMV_REGISTER || tiling.kernel == GEMV_STREAM) return false;
    if (gemm->experts && tiling.tokens < gemm->run_rows) return false;
    /* wgmma reads on into the next head's x, which only weights of zero can cancel. */
    bool ragged_heads = gemm->heads && gemm->k % TILE_COLS && gemm->weights.code != CODE_BF16;
    if (tiling.kernel == GEMM_WGMMA) return !ragged_heads;
    /* Unsplit, all wgmma tiles sum in one order, and so do all mma tiles with equally many column warps. */
    if (gpu->invariant)
        return (ragged_heads || !gpu->wgmma) && MMA_TILES[tiling.tile].col_warps == INVARIANT_COL_WARPS;
    return ragged_heads || !gpu->only_wgmma;
}

/* The cost model is fitted to matrices alone. This is the cost among a model's other kernels, where wgmma
 * exists. */
static float cost_in_model(const Gpu *gpu, const Gemm *gemm, Tiling tiling) {
    enum { LIGHT_MATRIX_BYTES = 12 << 20, LATE_START_MICROSECONDS = 2 };
    float cost = gemm_cost(gpu, gemm, tiling);

    /* The estimates for mma err more, so it must win clearly. But few tokens would half fill a wgmma tile,
     * and there a model does better with mma. Weights of 4 bits have the smallest such tiles. */
    int few = gemm->weights.code == CODE_INT4 || gemm->experts ? 8 : 16;
    if (tiling.kernel == GEMM_MMA) return cost * (gemm->m <= few ? 0.875F : 1.25F);

    /* Blocks start at different times, so a fix-up waits about twice as long. A light matrix in 4 bits makes
     * up for that, since its splits let the rings hold more of it early. */
    bool is_light = !gemm->experts && gemm_code_bytes(gemm) <= LIGHT_MATRIX_BYTES;
    int tokens = gemm->experts ? gemm->run_rows : gemm->m;
    if (tokens > 32 && !(is_light && gemm->weights.code == CODE_INT4))
        cost += gemm_fix_up_cost(gpu, gemm, tiling);

    /* A tile that takes a whole SM cannot load early, which shows when there is little to do. */
    bool is_short = tokens <= 16 || (is_light && tokens <= 128);
    return is_short && WGMMA_TILES[tiling.tile].blocks_per_sm == 1 ? cost + LATE_START_MICROSECONDS : cost;
}

static Tiling choose_gemm(const Gpu *gpu, const Gemm *gemm) {
    Tiling list[MAX_TILINGS];
    int count = list_tilings(gpu, gemm->weights.code, list);
    int max_splits = gpu->invariant ? 1 : MAX(1, CEIL_DIV(gemm->k, TILE_COLS) / 2);
    Tiling best = {0};
    float least = INFINITY;
    for (Tiling *tiling = list; tiling < list + count; tiling++) {
        if (!may_use(gpu, gemm, *tiling)) continue;
        for (size_t i = 0; i < COUNT_OF(SPLIT_K_CHOICES) && SPLIT_K_CHOICES[i] <= max_splits; i++) {
            tiling->splits = SPLIT_K_CHOICES[i];
            float cost = (gpu->wgmma ? cost_in_model : gemm_cost)(gpu, gemm, *tiling);
            if (cost >= least) continue;
            least = cost;
            best = *tiling;
        }
    }
    return best;
}

/* As attention's last matrix in GLM-4.7-Flash, for a few sequences. Small tiles leave room for its
 * neighbours. */
static bool ends_narrow_attention(const Gpu *gpu, const Gemm *gemm) {
    int col_blocks = CEIL_DIV(gemm->k, TILE_COLS);
    return gemm->epilogue == EPILOGUE_ADD && gemm->weights.code == CODE_INT4 && gpu_loads_deeply(gpu) &&
           gemm->m >= 4 && gemm->m <= 16 && col_blocks > 32 && col_blocks <= 48 &&
           CEIL_DIV(gemm->n, STRIP_ROWS) <= gpu->sms;
}

static Tiling smallest_mma(int splits) {
    enum { TILE = 1 };
    return (Tiling){.kernel = GEMM_MMA,
                    .tokens = MMA_TILES[TILE].tokens,
                    .rows = MMA_TILES[TILE].rows,
                    .tile = TILE,
                    .splits = splits};
}

static Tiling choose_anew(const Gpu *gpu, const Gemm *gemm) {
    if (!uses_gemv(gpu)) return choose_gemm(gpu, gemm);
    if (ends_narrow_attention(gpu, gemm)) return smallest_mma(3);
    Tiling gemv;
    return choose_gemv(gpu, gemm, &gemv) ? gemv : choose_gemm(gpu, gemm);
}

Tiling choose_tiling(const Gpu *gpu, const Gemm *gemm, TilingCache *cache) {
    int variant = (gemm->norm.weight != NULL) + 2 * mma_has_one_group(gemm) + 4 * (int)gemm->epilogue;
    int key[TILING_KEY_INTS] = {gemm->m,         gemm->n,        gemm->k, gemm->heads, gemm->weights.code,
                                gemm->run_count, gemm->run_rows, variant};
    for (unsigned i = 0; i < MIN(cache->added, CACHED_TILINGS); i++)
        if (memcmp(cache->keys[i], key, sizeof key) == 0) return cache->tilings[i];
    unsigned oldest = cache->added++ % CACHED_TILINGS;
    memcpy(cache->keys[oldest], key, sizeof key);
    cache->tilings[oldest] = choose_anew(gpu, gemm);
    return cache->tilings[oldest];
}

Tiling choose_paired_tiling(const Gpu *gpu, const Gemm *gemm, TilingCache *cache) {
    Tiling alone = choose_tiling(gpu, gemm, cache);
    bool suits =
        alone.kernel == GEMM_MMA && gemm->m <= GEMV_TOKENS && uses_gemv(gpu) && gpu_loads_deeply(gpu);
    return suits ? tall_stream_gemv(gemm) : alone;
}
