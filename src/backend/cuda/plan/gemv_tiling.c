/* The thresholds here are where `nibble bench kernels --sweep` showed one kernel overtake another on an H100.
 * Where a matrix alone and a whole model disagreed, the model decided. */
#include "backend/cuda/plan/gemv_tiling.h"

enum {
    MAX_STAGED_VALUES = 12288,     /* of x, for a streaming GEMV that must not split k */
    MAX_STAGED_RUN_VALUES = 24576, /* of an expert's run, so that two blocks fit an H100's SM */
    MAX_GEMV_COLS = 16384,         /* beyond it, staging x takes longer than mma's ring */
    SMALL_MATRIX_BYTES = 24 << 20, /* up to it, the streaming GEMV wins for 4 tokens, except in 8 bits */
};

Tiling register_gemv(void) {
    return (Tiling){.kernel = GEMV_REGISTER, .tokens = GEMV_TOKENS, .rows = STRIP_ROWS, .splits = 1};
}

Tiling stream_gemv(int rows, bool deep_ring) {
    return (Tiling){
        .kernel = GEMV_STREAM, .tokens = GEMV_TOKENS, .rows = rows, .deep_ring = deep_ring, .splits = 1};
}

bool uses_gemv(const Gpu *gpu) { return !gpu->only_wgmma && !gpu->invariant; }

/* Eight warps take a third of an SM's registers, so two more such kernels can load their weights meanwhile. A
 * matrix that ends an operation may take two thirds, since the short kernels before it need few. So may any
 * with two tiles of tokens, for which the other kernels are slower by more than the neighbours lose. */
enum { HELD_WARPS_PER_SM = 10, MOST_HELD_WARPS_PER_SM = 16 };

static bool fits_registers(const Gpu *gpu, int m, int n, int k, int warps_per_sm) {
    int warps = CEIL_DIV(k, REGISTER_GEMV_COLS) * CEIL_DIV(n, STRIP_ROWS) * CEIL_DIV(m, GEMV_TOKENS);
    return k <= MAX_REGISTER_GEMV_COLS && warps <= warps_per_sm * gpu->sms;
}

static int stream_gemv_bytes(int tokens, int k, Tiling tiling) {
    int staged_values = tokens * staged_stride(CEIL_DIV(k, tiling.splits * TILE_COLS));
    return STREAM_GEMV_WARPS * (tiling.deep_ring ? DEEP_STRIP_RING_BYTES : STRIP_RING_BYTES) +
           staged_values * (int)sizeof(Bf16) + STATIC_SHARED_BYTES;
}

/* Whether x can be staged without more splits than the tiling has. */
static bool stream_gemv_fits(const Gemm *gemm, Tiling tiling) {
    return stream_gemv_bytes(gemm->experts ? gemm->run_rows : gemm->m, gemm->k, tiling) <=
           MAX_STREAM_GEMV_BYTES;
}

/* Whether x leaves room for only one block of the streaming GEMV on an SM. The memory then idles while that
 * block starts and ends, so mma, which does not stage all of x, is up to 30% faster. */
static bool stream_gemv_runs_alone(const Gpu *gpu, int m, int k) {
    return gpu_resident_blocks(gpu, stream_gemv_bytes(m, k, stream_gemv(STRIP_ROWS, false)), 2) < 2;
}

bool can_fuse_norm(const Gpu *gpu, int m, int n, int k) {
    if (!uses_gemv(gpu)) return false;
    if (n && k <= REGISTER_GEMV_WARPS * REGISTER_GEMV_COLS && fits_registers(gpu, m, n, k, HELD_WARPS_PER_SM))
        return m <= REGISTER_GEMV_NORM_TOKENS;
    return m <= STREAM_GEMV_NORM_TOKENS && m * k <= MAX_STAGED_VALUES && !stream_gemv_runs_alone(gpu, m, k);
}

bool has_long_rows(int k) { return GEMV_TOKENS * k > MAX_STAGED_RUN_VALUES; }

/* The fewest rows with which one block for each SM can hold most of its weights in deep rings; or 0. */
static int rows_for_one_wave(const Gpu *gpu, const Gemm *gemm) {
    enum { MAX_BLOCK_BYTES = 80 * 1024 };
    if (gemm->experts || gemm->m * gemm->k > MAX_STAGED_VALUES) return 0;
    for (int rows = STRIP_ROWS; rows <= STREAM_GEMV_ROWS; rows *= 2) {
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

/* Whether an MLP's blocks leave no registers for a neighbour anyway, and deep rings would cost no second
 * wave. */
static bool fills_one_deep_wave(const Gpu *gpu, const Gemm *gemm, int rows) {
    int bytes = stream_gemv_bytes(gemm->m, gemm->k, stream_gemv(rows, true));
    return gemm->epilogue == EPILOGUE_GLU &&
           CEIL_DIV(CEIL_DIV(gemm->n, rows), gpu->sms) == STREAM_BLOCKS_PER_SM &&
           gpu_resident_blocks(gpu, bytes, STREAM_BLOCKS_PER_SM) == STREAM_BLOCKS_PER_SM;
}

static Tiling adapt_to_experts(const Gpu *gpu, const Gemm *gemm, Tiling tiling, int strips) {
    enum { LEAST_WARP_BYTES = 12 * 1024 };
    if (strips <= 16 * gpu->sms) return tiling;
    /* Smaller blocks shorten the last wave, which shows where the waves are few. */
    bool gates = gemm->epilogue == EPILOGUE_GLU;
    if (gates && strips < 64 * gpu->sms) return stream_gemv(STREAM_GEMV_ROWS / 2, false);

    /* With one short strip, a warp would do little but start and end. */
    int strip_bytes = CEIL_DIV(gemm->k, TILE_COLS) * layout_strip_bytes(gemm->weights.code);
    int warp_strips = 1;
    while (warp_strips < MAX_WARP_STRIPS && warp_strips * strip_bytes < LEAST_WARP_BYTES) warp_strips *= 2;
    bool deep = gates && warp_strips == 1 && stream_gemv_fits(gemm, stream_gemv(STREAM_GEMV_ROWS, true));
    return stream_gemv(warp_strips * STREAM_GEMV_ROWS, deep);
}

static Tiling choose_stream_gemv(const Gpu *gpu, const Gemm *gemm) {
    /* A deep ring holds more of a block's weights before its input exists. But the kernels before and after
     * need room to do likewise. */
    bool deep = !gpu_has_small_sms(gpu);
    int rows = rows_for_one_wave(gpu, gemm);
    if (rows) return stream_gemv(rows, deep);

    int strips = (gemm->experts ? gemm->run_count : MAX(gemm->heads, 1)) * CEIL_DIV(gemm->n, STRIP_ROWS);
    if (gpu_loads_deeply(gpu) && lands_before_its_norm(gpu, gemm)) return stream_gemv(STRIP_ROWS, true);
    Tiling tiling = stream_gemv(STREAM_GEMV_ROWS / warps_per_strip(gpu, gemm, strips), false);
    if (gemm->experts) return adapt_to_experts(gpu, gemm, tiling, strips);

    /* Few, long rows fill the GPU only with split-K. */
    int col_blocks = CEIL_DIV(gemm->k, TILE_COLS);
    if (has_few_long_rows(gpu, gemm)) {
        tiling.rows = 2 * STRIP_ROWS;
        tiling.splits =
            (gemm->k > MAX_GEMV_COLS ? 2 : 1) * MAX(1, STREAM_BLOCKS_PER_SM * gpu->sms / CEIL_DIV(strips, 2));
    } else if (gemm->norm.weight || strips > gpu->sms || col_blocks < 32) {
        tiling.deep_ring =
            deep && (gemm->weights.code == CODE_BF16 || fills_one_deep_wave(gpu, gemm, tiling.rows));
    } else if (col_blocks < 64) {
        tiling.splits = 3;
    } else {
        tiling.rows = 64;
        tiling.splits = 6;
    }
    return tiling;
}

static bool suits_stream_gemv(const Gpu *gpu, const Gemm *gemm) {
    if (gemm->experts) return gemm->run_rows <= GEMV_TOKENS && !has_long_rows(gemm->k);
    if (stream_gemv_runs_alone(gpu, gemm->m, gemm->k) && !rows_for_one_wave(gpu, gemm)) return false;
    if (has_few_long_rows(gpu, gemm)) return gemm->m <= 2;
    bool is_light = gemm_code_bytes(gemm) <= SMALL_MATRIX_BYTES && code_bits(gemm->weights.code) != 8;
    return gemm->m <= (is_light ? 4 : 2) && gemm->k <= MAX_GEMV_COLS;
}

/* On a small SM, one wave of tall blocks with split-K stages little of x, and leaves room for deep rings.
 * That suits a matrix that ends an operation, and 8-bit weights for several tokens. Others get no splits. */
static Tiling split_tall_gemv(const Gpu *gpu, const Gemm *gemm) {
    enum { MAX_SPLITS = 6, LEAST_SPLIT_COLS = 4 * TILE_COLS };
    Tiling tiling = stream_gemv(STREAM_GEMV_ROWS, true);
    int row_blocks = CEIL_DIV(gemm->n, tiling.rows);
    int splits = gpu->sms / row_blocks;
    bool suits = gemm->epilogue == EPILOGUE_ADD || (code_bits(gemm->weights.code) == 8 && gemm->m > 2);
    bool plain = !gemm->experts && !gemm->heads && !gemm->norm.weight && gemm->m <= GEMV_TOKENS;
    bool fills_wave = 6 * row_blocks * splits >= 5 * gpu->sms;
    if (!gpu_has_small_sms(gpu) || !suits || !plain || !fills_wave ||
        splits > MIN(MAX_SPLITS, gemm->k / LEAST_SPLIT_COLS))
        return tiling;
    tiling.splits = splits;
    if (!stream_gemv_fits(gemm, tiling)) tiling.splits = 1;
    return tiling;
}

/* Each head's values, after latent attention. There the streaming GEMV is faster, though not alone. */
static bool follows_attention(const Gpu *gpu, const Gemm *gemm) {
    enum { LATENT_COLS = 512 };
    return gemm->heads && gemm->k == LATENT_COLS && gemm->m == 1 && gpu_loads_deeply(gpu);
}

static bool suits_register_gemv(const Gpu *gpu, const Gemm *gemm) {
    bool splits = gemm->k > REGISTER_GEMV_WARPS * REGISTER_GEMV_COLS;
    if (gemm->experts || (splits && gemm->norm.weight)) return false;
    bool is_last = gemm->epilogue == EPILOGUE_ADD && gpu_loads_deeply(gpu) && gemm->m <= 2 * GEMV_TOKENS;
    bool has_two_tiles = CEIL_DIV(gemm->m, GEMV_TOKENS) == 2 && !splits;
    int warps_per_sm = is_last || has_two_tiles ? MOST_HELD_WARPS_PER_SM : HELD_WARPS_PER_SM;
    return fits_registers(gpu, gemm->m, gemm->n * MAX(gemm->heads, 1), gemm->k, warps_per_sm);
}

bool choose_gemv(const Gpu *gpu, const Gemm *gemm, Tiling *tiling) {
    Tiling tall = split_tall_gemv(gpu, gemm);
    if (follows_attention(gpu, gemm))
        *tiling = stream_gemv(STRIP_ROWS, true);
    else if (suits_register_gemv(gpu, gemm))
        *tiling = register_gemv();
    else if (tall.splits > 1)
        *tiling = tall;
    else if (suits_stream_gemv(gpu, gemm))
        *tiling = choose_stream_gemv(gpu, gemm);
    else
        return false;
    return true;
}

Tiling tall_stream_gemv(const Gemm *gemm) {
    if (stream_gemv_fits(gemm, stream_gemv(TILE_ROWS, true))) return stream_gemv(TILE_ROWS, true);
    return gemm->m <= GEMV_TOKENS / 2 ? stream_gemv(TILE_ROWS, false) : stream_gemv(STREAM_GEMV_ROWS, true);
}
