/* The thresholds here are where `nibble bench kernels --sweep` showed one kernel overtake another on an H100.
 * Where a matrix alone and a whole model disagreed, the model decided. */
#include "backend/cuda/plan/tiling.h"

#include <math.h>
#include <string.h>

#include "backend/cuda/kernels/gemm/gemv.h"
#include "backend/cuda/kernels/gemm/wgmma.h"
#include "backend/cuda/plan/gemm_cost.h"

enum {
    MAX_STAGED_VALUES = 12288,     /* of x, for a streaming GEMV that must not split k */
    MAX_STAGED_RUN_VALUES = 24576, /* of an expert's run, so that two blocks fit an SM */
    MAX_GEMV_COLS = 16384,         /* beyond it, staging x takes longer than mma's ring */
    SMALL_MATRIX_BYTES = 24 << 20, /* up to it, the streaming GEMV wins for 4 tokens; beyond it, for 2 */
    STREAM_BLOCKS_PER_SM = 3,      /* of the streaming GEMV, by their registers */
    INVARIANT_COL_WARPS = 2,       /* every code has mma tiles with so many */
};

static const Tiling REGISTER_GEMV = {
    .kernel = GEMV_REGISTER, .tokens = GEMV_TOKENS, .rows = STRIP_ROWS, .splits = 1};

static Tiling stream_gemv(int rows, bool deep_ring) {
    return (Tiling){
        .kernel = GEMV_STREAM, .tokens = GEMV_TOKENS, .rows = rows, .deep_ring = deep_ring, .splits = 1};
}

int list_tilings(const Gpu *gpu, CodeType code, Tiling list[MAX_TILINGS]) {
    if (code == CODE_F16) code = CODE_BF16;
    int count = 0;
    list[count++] = REGISTER_GEMV;
    for (int rows = STRIP_ROWS; rows <= STREAM_GEMV_WARPS * STRIP_ROWS; rows *= 2) {
        list[count++] = stream_gemv(rows, false);
        list[count++] = stream_gemv(rows, true);
    }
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
    return tiling.kernel != GEMV_REGISTER || (!experts && k <= 4 * REGISTER_GEMV_WARPS * REGISTER_GEMV_COLS);
}

const char *gemm_kernel_label(GemmKernel kernel) {
    static const char *const LABELS[] = {
        [GEMV_REGISTER] = "held", [GEMV_STREAM] = "matvec", [GEMM_MMA] = "mma", [GEMM_WGMMA] = "wgmma"};
    return LABELS[kernel];
}

bool uses_gemv(const Gpu *gpu) { return !gpu->only_wgmma && !gpu->invariant; }

/* Whether a kernel can hold many weights before its input exists. */
static bool loads_deeply(const Gpu *gpu) { return gpu->pdl && !gpu_has_small_sms(gpu); }

/* Eight warps take a third of an SM's registers, so two more such kernels can load their weights meanwhile. A
 * matrix that ends an operation may take two thirds, since the short kernels before it need few. */
enum { HELD_WARPS_PER_SM = 10, LAST_HELD_WARPS_PER_SM = 16 };

static bool fits_registers(const Gpu *gpu, int m, int n, int k, int warps_per_sm) {
    int warps = CEIL_DIV(k, REGISTER_GEMV_COLS) * CEIL_DIV(n, STRIP_ROWS) * CEIL_DIV(m, GEMV_TOKENS);
    return tiling_can_take(REGISTER_GEMV, k, false) && warps <= warps_per_sm * gpu->sms;
}

/* Whether x leaves room for only one block of the streaming GEMV on an SM. The memory then idles while that
 * block starts and ends, so mma, which does not stage all of x, is up to 30% faster. */
static bool stream_gemv_runs_alone(const Gpu *gpu, int m, int k) {
    int staged_bytes = m * staged_stride(CEIL_DIV(k, TILE_COLS)) * (int)sizeof(Bf16);
    int bytes = STREAM_GEMV_WARPS * STRIP_RING_BYTES + staged_bytes + STATIC_SHARED_BYTES;
    return gpu_resident_blocks(gpu, bytes, 2) < 2;
}

bool can_fuse_norm(const Gpu *gpu, int m, int n, int k) {
    if (!uses_gemv(gpu)) return false;
    if (n && k <= REGISTER_GEMV_WARPS * REGISTER_GEMV_COLS && fits_registers(gpu, m, n, k, HELD_WARPS_PER_SM))
        return m <= REGISTER_GEMV_NORM_TOKENS;
    return m <= STREAM_GEMV_NORM_TOKENS && m * k <= MAX_STAGED_VALUES && !stream_gemv_runs_alone(gpu, m, k);
}

/* Half as much again as the mean, so that few experts need a second run. */
int choose_run_rows(const Gpu *gpu, int rows, int experts, int k, unsigned codes) {
    int wanted = CEIL_DIV(3 * rows, 2 * experts);
    /* The streaming GEMV has room for only half as many long rows. */
    if (uses_gemv(gpu) && wanted <= GEMV_TOKENS / 2 && GEMV_TOKENS * k > MAX_STAGED_RUN_VALUES)
        return GEMV_TOKENS / 2;
    /* BF16 weights are dear to fetch from L2, so more tokens should share them. */
    if (gpu->wgmma && codes == CODES_BF16 && wanted > 128) return 192;
    if (wanted <= 8) return 8;
    if (wanted <= 16) return 16;
    if (wanted <= 32) return 32;
    if (!gpu->wgmma && !gpu->invariant && wanted > 96) return 128;
    if (!gpu->wgmma) return wanted <= 48 ? 32 : 64; /* a second run costs mma less than a half-empty tile */
    if (wanted <= 48) return 48;
    return wanted <= 96 ? 64 : 128;
}

static bool may_use(const Gpu *gpu, const Gemm *gemm, Tiling tiling) {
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

/* The estimates for mma err more, so where there is a choice it must win clearly. But up to 8 tokens would
 * half fill a wgmma tile, and there a model does better with mma. */
static float mma_handicap(const Gemm *gemm) { return gemm->m <= 8 ? 0.875F : 1.25F; }

static Tiling choose_gemm(const Gpu *gpu, const Gemm *gemm) {
    static const int SPLITS[] = {1, 2, 3, 4, 6, 8, 16};
    Tiling list[MAX_TILINGS];
    int count = list_tilings(gpu, gemm->weights.code, list);
    int max_splits = gpu->invariant ? 1 : MAX(1, CEIL_DIV(gemm->k, TILE_COLS) / 2);
    Tiling best = {0};
    float least = INFINITY;
    for (Tiling *tiling = list; tiling < list + count; tiling++) {
        if (!may_use(gpu, gemm, *tiling)) continue;
        for (size_t i = 0; i < COUNT_OF(SPLITS) && SPLITS[i] <= max_splits; i++) {
            tiling->splits = SPLITS[i];
            float cost = gemm_cost(gpu, gemm, *tiling);
            if (gpu->wgmma && tiling->kernel == GEMM_MMA) cost *= mma_handicap(gemm);
            if (cost >= least) continue;
            least = cost;
            best = *tiling;
        }
    }
    return best;
}

/* The fewest rows with which one block for each SM can hold most of its weights in deep rings; or 0. */
static int rows_for_one_wave(const Gpu *gpu, const Gemm *gemm) {
    enum { MAX_BLOCK_BYTES = 80 * 1024 };
    if (gemm->experts || gemm->m * gemm->k > MAX_STAGED_VALUES) return 0;
    for (int rows = STRIP_ROWS; rows <= STREAM_GEMV_WARPS * STRIP_ROWS; rows *= 2) {
        int strip_tiles = rows / STRIP_ROWS * CEIL_DIV(gemm->k, TILE_COLS);
        if (CEIL_DIV(gemm->n, rows) * MAX(gemm->heads, 1) <= gpu->sms && strip_tiles >= STREAM_GEMV_WARPS &&
            strip_tiles * layout_strip_bytes(gemm->weights.code) <= MAX_BLOCK_BYTES)
            return rows;
    }
    return 0;
}

/* Each warp costs a few hundred instructions before it starts, so it should get several KB of weights; and
 * about three blocks on an SM keep the memory busy. */
static int warps_per_strip(const Gpu *gpu, const Gemm *gemm, int strips) {
    enum {
        LEAST_WARP_KB = 3,
        BUSY_WARPS_PER_SM = 22,
        WAVE_WARPS_PER_SM = STREAM_BLOCKS_PER_SM * STREAM_GEMV_WARPS
    };
    /* The first is fitted to Qwen3.8-27B as a whole, and the second to matrices alone. */
    int ample_warp_kb = gemm->norm.weight ? 10 : 12;
    int busy_warps = BUSY_WARPS_PER_SM * gpu->sms;
    /* Qwen3.6-35B-A3B does better with a full wave. */
    if (gemm->norm.weight && gemm->weights.code == CODE_FP8) busy_warps = WAVE_WARPS_PER_SM * gpu->sms;
    int col_blocks = CEIL_DIV(gemm->k, TILE_COLS);
    int strip_kb = col_blocks * layout_strip_bytes(gemm->weights.code) / 1024;
    int warps = STREAM_GEMV_WARPS;
    while (warps > 1 && (warps > col_blocks || strip_kb < LEAST_WARP_KB * warps ||
                         (strips * warps > busy_warps && strip_kb < ample_warp_kb * warps)))
        warps /= 2;
    return warps;
}

/* A matrix that ends an operation with about one wave of blocks, each of which would stage all of a long x.
 */
static bool has_few_long_rows(const Gpu *gpu, const Gemm *gemm) {
    enum { LONG_COLS = 6144 };
    int strips = CEIL_DIV(gemm->n, STRIP_ROWS);
    return gemm->epilogue == EPILOGUE_ADD && gemm->k >= LONG_COLS && strips > gpu->sms &&
           strips <= STREAM_BLOCKS_PER_SM * gpu->sms;
}

/* Whether one wave of blocks, with a strip each, can hold an operation's whole first matrix early. */
static bool lands_before_its_norm(const Gpu *gpu, const Gemm *gemm) {
    enum { MAX_STRIP_BYTES = 32 * 1024 };
    return gemm->norm.weight && gemm->m == 1 &&
           CEIL_DIV(gemm->n, STRIP_ROWS) <= STREAM_BLOCKS_PER_SM * gpu->sms &&
           CEIL_DIV(gemm->k, TILE_COLS) * layout_strip_bytes(gemm->weights.code) <= MAX_STRIP_BYTES;
}

static Tiling choose_stream_gemv(const Gpu *gpu, const Gemm *gemm) {
    /* A deep ring holds more of a block's weights before its input exists. But the kernels before and after
     * need room to do likewise. */
    bool deep = !gpu_has_small_sms(gpu);
    int rows = rows_for_one_wave(gpu, gemm);
    if (rows) return stream_gemv(rows, deep);

    int max_rows = STREAM_GEMV_WARPS * STRIP_ROWS;
    int strips = (gemm->experts ? gemm->run_count : MAX(gemm->heads, 1)) * CEIL_DIV(gemm->n, STRIP_ROWS);
    if (loads_deeply(gpu) && lands_before_its_norm(gpu, gemm)) return stream_gemv(STRIP_ROWS, true);
    Tiling tiling = stream_gemv(max_rows / warps_per_strip(gpu, gemm, strips), false);
    if (gemm->experts) {
        /* Smaller blocks shorten the last wave, which shows where the waves are few or the rows long. */
        bool halves =
            gemm->run_rows < GEMV_TOKENS || (gemm->epilogue == EPILOGUE_GLU && strips < 64 * gpu->sms);
        if (strips > 16 * gpu->sms) tiling.rows = halves ? max_rows / 2 : max_rows;
        return tiling;
    }

    /* Few, long rows fill the GPU only with split-K. */
    int col_blocks = CEIL_DIV(gemm->k, TILE_COLS);
    if (has_few_long_rows(gpu, gemm)) {
        tiling.rows = 2 * STRIP_ROWS;
        tiling.splits =
            (gemm->k > MAX_GEMV_COLS ? 2 : 1) * MAX(1, STREAM_BLOCKS_PER_SM * gpu->sms / CEIL_DIV(strips, 2));
    } else if (gemm->norm.weight || strips > gpu->sms || col_blocks < 32) {
        tiling.deep_ring = deep && gemm->weights.code == CODE_BF16;
    } else if (col_blocks < 64) {
        tiling.splits = 3;
    } else {
        tiling.rows = 64;
        tiling.splits = 6;
    }
    return tiling;
}

static bool suits_stream_gemv(const Gpu *gpu, const Gemm *gemm) {
    /* With few columns, an expert's warps would do little but start and end. */
    if (gemm->experts)
        return gemm->run_rows <= GEMV_TOKENS && gemm->run_rows * gemm->k <= MAX_STAGED_RUN_VALUES &&
               (gemm->k >= 1024 || !gpu->wgmma);
    if (stream_gemv_runs_alone(gpu, gemm->m, gemm->k) && !rows_for_one_wave(gpu, gemm)) return false;
    if (has_few_long_rows(gpu, gemm)) return gemm->m <= 2;
    int64_t bytes = (int64_t)gemm->n * gemm->k * MAX(gemm->heads, 1) * code_bits(gemm->weights.code) / 8;
    return gemm->m <= (bytes <= SMALL_MATRIX_BYTES ? 4 : 2) && gemm->k <= MAX_GEMV_COLS;
}

/* Each head's values, after latent attention. There the streaming GEMV is faster, though not alone. */
static bool follows_attention(const Gpu *gpu, const Gemm *gemm) {
    enum { LATENT_COLS = 512 };
    return gemm->heads && gemm->k == LATENT_COLS && gemm->m == 1 && loads_deeply(gpu);
}

/* As attention's last matrix in GLM-4.7-Flash, for a few sequences. Small tiles leave room for its
 * neighbours. */
static bool ends_narrow_attention(const Gpu *gpu, const Gemm *gemm) {
    int col_blocks = CEIL_DIV(gemm->k, TILE_COLS);
    return gemm->epilogue == EPILOGUE_ADD && gemm->weights.code == CODE_INT4 && loads_deeply(gpu) &&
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
    if (follows_attention(gpu, gemm)) return stream_gemv(STRIP_ROWS, true);
    if (ends_narrow_attention(gpu, gemm)) return smallest_mma(3);
    bool splits_norm = gemm->norm.weight && gemm->k > REGISTER_GEMV_WARPS * REGISTER_GEMV_COLS;
    bool is_last = gemm->epilogue == EPILOGUE_ADD && loads_deeply(gpu) &&
                   (gemm->m == 1 || CEIL_DIV(gemm->m, GEMV_TOKENS) == 2);
    int held_warps = is_last ? LAST_HELD_WARPS_PER_SM : HELD_WARPS_PER_SM;
    if (!gemm->experts && !splits_norm &&
        fits_registers(gpu, gemm->m, gemm->n * MAX(gemm->heads, 1), gemm->k, held_warps))
        return REGISTER_GEMV;
    return suits_stream_gemv(gpu, gemm) ? choose_stream_gemv(gpu, gemm) : choose_gemm(gpu, gemm);
}

Tiling choose_tiling(const Gpu *gpu, const Gemm *gemm, TilingCache *cache) {
    int variant =
        (gemm->norm.weight != NULL) + 2 * mma_has_one_group(gemm) + 4 * (gemm->epilogue == EPILOGUE_ADD);
    int key[TILING_KEY_INTS] = {gemm->m,         gemm->n,        gemm->k, gemm->heads, gemm->weights.code,
                                gemm->run_count, gemm->run_rows, variant};
    for (unsigned i = 0; i < MIN(cache->added, CACHED_TILINGS); i++)
        if (memcmp(cache->keys[i], key, sizeof key) == 0) return cache->tilings[i];
    unsigned oldest = cache->added++ % CACHED_TILINGS;
    memcpy(cache->keys[oldest], key, sizeof key);
    cache->tilings[oldest] = choose_anew(gpu, gemm);
    return cache->tilings[oldest];
}
