/* The tiled GEMM for every GPU, on mma.sync. Weights are the A operand and tokens lie along N, so one token
 * uses an eighth of the arithmetic rather than a sixteenth. Both pass through a cp.async ring of stages in
 * shared memory.
 *
 * Before the PDL wait it reads weights, and the runs if Gemm.runs_ready. */
#pragma once

#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/mma.h"
#include "backend/cuda/kernels/gemm/split_k.cuh"

/* A warp multiplies STRIPS strips by TILES tiles of 8 tokens, over 64 of each stage's columns. */
template <CodeType CODE_, int TILE_INDEX, bool ONE_GROUP> struct MmaShape {
    using L = Layout<CODE_>;
    static constexpr CodeType CODE = CODE_;
    static constexpr MmaTile TILE = MMA_TILES[TILE_INDEX];
    static constexpr MmaLayout LAYOUT = mma_layout(TILE, CODE, ONE_GROUP);

    static constexpr int TOKENS = TILE.tokens;
    static constexpr int ROWS = TILE.rows;
    static constexpr int ROW_WARPS = TILE.row_warps;
    static constexpr int COL_WARPS = TILE.col_warps;
    static constexpr int THREADS = 32 * ROW_WARPS * COL_WARPS;
    static constexpr int BLOCKS_PER_SM = LAYOUT.blocks_per_sm;
    static constexpr int TILES = TOKENS / 8;
    static constexpr int BLOCK_STRIPS = ROWS / STRIP_ROWS;
    static constexpr int STRIPS = BLOCK_STRIPS / ROW_WARPS;
    static constexpr int HALF_GROUPS = ONE_GROUP ? 1 : L::SPANS / 2; /* scales in a warp's 64 columns */

    /* A stage, as MmaLayout describes it. */
    static constexpr int HIGH = LAYOUT.high;
    static constexpr int WIDE = LAYOUT.wide;
    static constexpr int STRIP_BYTES = LAYOUT.strip_bytes;
    static constexpr bool HALF_STAGES = COL_WARPS == 1; /* a column block takes two stages */
    static constexpr int PIECE_CODE_BYTES = LAYOUT.piece_code_bytes;
    static constexpr int PIECE_BYTES = LAYOUT.piece_bytes;
    static constexpr int PARAM_BYTES = PIECE_BYTES - PIECE_CODE_BYTES;
    static constexpr int X_AT = LAYOUT.x_at;
    static constexpr int X_ROW_BYTES = LAYOUT.x_row_bytes;
    static constexpr int STAGE_BYTES = LAYOUT.stage_bytes;
    static constexpr int STAGES = LAYOUT.stages;
    static constexpr int SHALLOW_STAGES = LAYOUT.shallow_stages;
};

/* Copies the weights of the column blocks `begin` to `end` - 1, a stage at a time. Each piece has its own
 * threads. */
template <typename S> struct WeightCopier {
    static constexpr int PIECE_THREADS = S::THREADS / (S::HIGH * S::WIDE);
    const uint8_t *codes; /* this thread's first 16 bytes of the next stage */
    uint64_t policy;
    int to;              /* where those go in a stage */
    int params_distance; /* from the piece's codes to the tile's params */
    int params_left;     /* bytes of params from this thread's first on */
    int stage_step;
    int tiles_left;
    int tile_bytes;
    bool second_half = false; /* with half stages: the next one is */

    /* The bytes of a tile that a half stage leaves out before its own byte `at`. */
    DEVICE int other_halves(int at) { return S::HALF_STAGES ? at / S::STRIP_BYTES * S::STRIP_BYTES : 0; }

    __device__ __forceinline__ WeightCopier(const Gemm &p, const TiledMatrix &weights, int strip, int begin,
                                            int end) {
        int piece = threadIdx.x / PIECE_THREADS;
        int at = threadIdx.x % PIECE_THREADS * 16;
        int row_block = strip / TILE_STRIPS + piece / S::WIDE;
        int col_block = begin + piece % S::WIDE;
        int skipped = strip % TILE_STRIPS * S::L::STRIP_BYTES + other_halves(at);
        codes = weights.tiles +
                ((size_t)row_block * CEIL_DIV(p.k, TILE_COLS) + col_block) * weights.tile_bytes + skipped +
                at;
        to = keep_in_register(piece * S::PIECE_BYTES + at);
        policy = weight_policy(p, S::TOKENS);
        params_distance = S::L::CODE_BYTES - skipped;
        params_left = weights.tile_bytes - S::L::CODE_BYTES - at;
        stage_step = S::HALF_STAGES ? S::STRIP_BYTES : S::WIDE * weights.tile_bytes;
        tile_bytes = weights.tile_bytes;
        tiles_left = row_block * TILE_ROWS < p.n ? end - col_block : 0;
    }

    __device__ __forceinline__ void copy_next(uint32_t stage) {
        uint32_t first = per_thread_address(stage + to);

#pragma unroll
        for (int at = 0; at < S::PIECE_CODE_BYTES; at += PIECE_THREADS * 16)
            cp_async_if(tiles_left > 0, first + at, codes + at + other_halves(at), policy);
#pragma unroll
        for (int at = 0; at < S::PARAM_BYTES; at += PIECE_THREADS * 16)
            cp_async_if(tiles_left > 0 && at < params_left, first + S::PIECE_CODE_BYTES + at,
                        codes + params_distance + at, policy);
        codes += stage_step;
        if constexpr (S::HALF_STAGES) {
            tiles_left -= second_half;
            params_distance += second_half ? S::STRIP_BYTES : -S::STRIP_BYTES;
            stage_step = tile_bytes - stage_step;
            second_half = !second_half;
        } else {
            tiles_left -= S::WIDE;
        }
    }
};

/* Copies x likewise. Within a token's row, 16-byte chunk c lies at c ^ (token % 8), which spreads ldmatrix
 * over the banks. Rows past the last token keep their old bytes, which reach only accumulators that nobody
 * writes. */
template <typename S> struct TokenCopier {
    static constexpr int CHUNKS = S::X_ROW_BYTES / 16;
    static constexpr int TOKEN_STEP = S::THREADS / CHUNKS;
    static constexpr int COUNT = CEIL_DIV(S::TOKENS, TOKEN_STEP); /* tokens of a thread */
    static_assert(TOKEN_STEP % 8 == 0);
    const Bf16 *rows[COUNT];
    int to;
    int tokens_left;
    int col, end_col;

    __device__ __forceinline__ TokenCopier(const Gemm &p, const TokenTile &token_tile, int begin, int end) {
        int token = threadIdx.x / CHUNKS;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int row = token_tile.first + min(token + i * TOKEN_STEP, token_tile.count - 1);
            rows[i] = p.x + (size_t)(p.x_rows ? p.x_rows[row] : row) * p.x_stride + token_tile.x_offset;
        }
        to = keep_in_register(S::X_AT + token * S::X_ROW_BYTES + ((threadIdx.x % CHUNKS) ^ (token % 8)) * 16);
        tokens_left = token_tile.count - token;
        col = begin * TILE_COLS + threadIdx.x % CHUNKS * 8;
        end_col = min(p.k, end * TILE_COLS);
    }

    __device__ __forceinline__ void copy_next(uint32_t stage) {
        bool valid = col < end_col;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (i * TOKEN_STEP < tokens_left)
                cp_async(stage + to + i * TOKEN_STEP * S::X_ROW_BYTES, rows[i] + (valid ? col : 0), valid);
        col += S::X_ROW_BYTES / (int)sizeof(Bf16);
    }
};

/* Multiplies stages, one step of 16 columns behind: the tensor cores work on each step's operands while the
 * next are read and dequantized, across the barrier between stages too. */
template <typename S> struct StageReader {
    static constexpr int PAIRS = CEIL_DIV(S::TILES, 2); /* one ldmatrix brings two B operands */
    int piece, codes_at, x_at;                          /* offsets in a stage */
    ScaleOffsets<S::CODE, S::HALF_GROUPS> scale_offsets;
    int groups_to_next; /* with half stages: from this one's first group to the next one's */
    /* The operands of the step that is still to be multiplied; zeros before the first. */
    uint32_t a[S::STRIPS][4] = {};
    uint32_t b[PAIRS][4] = {};

    __device__ __forceinline__ StageReader(const TiledMatrix &format, int block_strip, int strip,
                                           int col_warp)
        : scale_offsets(format, (block_strip + strip) % TILE_STRIPS * 8 + threadIdx.x % 32 / 4,
                        col_warp % 2 * S::L::SPANS / 2),
          groups_to_next((TILE_COLS / 2) >> format.group_shift) {
        int lane = threadIdx.x % 32;
        int token = (lane / 16 * 8 + lane % 8) % S::TOKENS;
        piece = warp_uniform((strip / TILE_STRIPS * S::WIDE + col_warp / 2) * S::PIECE_BYTES);
        codes_at = keep_in_register(
            piece + (strip % TILE_STRIPS * (S::HALF_STAGES ? 1 : 2) + col_warp % 2) * S::L::STRIP_BYTES / 2 +
            lane * 16);
        x_at = keep_in_register(S::X_AT + token * S::X_ROW_BYTES + col_warp * 128 +
                                ((lane / 8 % 2) ^ (lane % 8)) * 16);
    }

    __device__ __forceinline__ void multiply_strip(int s, float (&acc)[S::STRIPS][S::TILES][4]) const {
#pragma unroll
        for (int tile = 0; tile < S::TILES; tile++)
            mma(acc[s][tile], a[s], b[tile / 2][tile % 2 * 2], b[tile / 2][tile % 2 * 2 + 1]);
    }

    /* Multiplies the last step, and loads this one's operands. */
    __device__ __forceinline__ void advance(uint32_t x, int step, const Codes<S::CODE> (&codes)[S::STRIPS],
                                            const Scales<S::CODE> (&scales)[S::STRIPS],
                                            float (&acc)[S::STRIPS][S::TILES][4]) {
        uint32_t next[PAIRS][4];
#pragma unroll
        for (int i = 0; i < PAIRS; i++) ldmatrix(next[i], x + i * 16 * S::X_ROW_BYTES);
#pragma unroll
        for (int s = 0; s < S::STRIPS; s++) {
            multiply_strip(s, acc);
            codes[s].dequantize(step, scales[s], a[s]);
        }
        memcpy(b, next, sizeof b);
    }

    /* The same for the first USED_PAIRS of so many tokens that their operands cannot be held twice. */
    template <int USED_PAIRS>
    __device__ __forceinline__ void
    advance_in_place(uint32_t x, int step, const Codes<S::CODE> (&codes)[S::STRIPS],
                     const Scales<S::CODE> (&scales)[S::STRIPS], float (&acc)[S::STRIPS][S::TILES][4]) {
        uint32_t next[S::STRIPS][4];
#pragma unroll
        for (int s = 0; s < S::STRIPS; s++) codes[s].dequantize(step, scales[s], next[s]);
#pragma unroll
        for (int i = 0; i < USED_PAIRS; i++) {
#pragma unroll
            for (int s = 0; s < S::STRIPS; s++) {
                mma(acc[s][2 * i], a[s], b[i][0], b[i][1]);
                mma(acc[s][2 * i + 1], a[s], b[i][2], b[i][3]);
            }
            ldmatrix(b[i], x + i * 16 * S::X_ROW_BYTES);
        }
        memcpy(a, next, sizeof a);
    }

    /* Calls `refill` once the tensor cores have work to get on with. */
    template <int USED_PAIRS = PAIRS, typename F>
    __device__ __forceinline__ void multiply(const uint8_t *stage, float (&acc)[S::STRIPS][S::TILES][4],
                                             F refill) {
        Codes<S::CODE> codes[S::STRIPS];
        Scales<S::CODE> scales[S::STRIPS];
#pragma unroll
        for (int s = 0; s < S::STRIPS; s++) codes[s].load(stage + codes_at + s * S::STRIP_BYTES);
#pragma unroll
        for (int step = 0; step < 4; step++) {
#pragma unroll
            for (int s = 0; s < S::STRIPS && step % (4 / S::HALF_GROUPS) == 0; s++)
                scales[s] =
                    scale_offsets.load(stage + piece + S::PIECE_CODE_BYTES, step / S::L::SPAN_STEPS, s);
            uint32_t x = shared_address(stage) + (x_at ^ (32 * step));
            if constexpr (S::HALF_STAGES)
                advance_in_place<USED_PAIRS>(x, step, codes, scales, acc);
            else
                advance(x, step, codes, scales, acc);
            if (step == 0) refill();
        }
        if constexpr (S::HALF_STAGES && S::HALF_GROUPS > 1) {
            scale_offsets.advance(groups_to_next);
            groups_to_next = -groups_to_next;
        }
    }
};

/* Adds the accumulators of the other column warps to those of column warp 0, through the ring's memory. */
template <typename S>
DEVICE void reduce_column_warps(float4 *shared, int row_warp, int col_warp,
                                float (&acc)[S::STRIPS][S::TILES][4]) {
    constexpr int COUNT = S::STRIPS * S::TILES;
    constexpr int PLANE = S::ROW_WARPS * COUNT * 32; /* vectors of one column warp */
    shared += row_warp * COUNT * 32 + threadIdx.x % 32;
    __syncthreads(); /* no warp still reads the ring */
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        float(&sum)[4] = acc[i / S::TILES][i % S::TILES];
        if (col_warp) shared[(col_warp - 1) * PLANE + i * 32] = {sum[0], sum[1], sum[2], sum[3]};
    }
    __syncthreads(); /* all planes are written */
    if (col_warp) return;
#pragma unroll
    for (int plane = 0; plane < S::COL_WARPS - 1; plane++) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float(&sum)[4] = acc[i / S::TILES][i % S::TILES];
            float4 partial = shared[plane * PLANE + i * 32];
            sum[0] += partial.x;
            sum[1] += partial.y;
            sum[2] += partial.z;
            sum[3] += partial.w;
        }
    }
}

/* Multiplies the column blocks `begin` to `end` - 1 of an output tile. Column warp 0 gets the results. */
template <typename S>
DEVICE void main_loop(const Gemm &p, const TokenTile &token_tile, int stages, int block_strip, int begin,
                      int end, int row_warp, int col_warp, float (&acc)[S::STRIPS][S::TILES][4]) {
    extern __shared__ __align__(128) uint8_t ring[];
    uint32_t base = shared_address(ring);

    /* Prologue: fill all stages but one. The weights start before the PDL wait, unless that is past. */
    StageReader<S> reader(token_tile.weights, block_strip, row_warp * S::STRIPS, col_warp);
    WeightCopier<S> weights(p, token_tile.weights, block_strip, begin, end);
    if (!must_wait_for_runs(p)) {
#pragma unroll 1
        for (int stage = 0; stage < stages - 1; stage++) weights.copy_next(base + stage * S::STAGE_BYTES);
        pdl_wait();
        pdl_launch_dependents(); /* for late_trigger; a second trigger does nothing */
    }
    TokenCopier<S> tokens(p, token_tile, begin, end);
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; stage++) {
        if (must_wait_for_runs(p)) weights.copy_next(base + stage * S::STAGE_BYTES);
        tokens.copy_next(base + stage * S::STAGE_BYTES);
        cp_async_commit();
    }

    /* Each iteration multiplies the stage at `full`, and refills the one before it, at `empty`. */
    auto run_stages = [&](auto used_pairs) {
        constexpr int REPEATS = S::HALF_STAGES ? 2 : 1;
        int full = 0;
        int empty = (stages - 1) * S::STAGE_BYTES;
#pragma unroll 1
        for (int col_block = REPEATS * begin; col_block < REPEATS * end; col_block += S::WIDE) {
            cp_async_wait<S::STAGES - 2>();
            if (stages < S::STAGES) cp_async_wait<S::SHALLOW_STAGES - 2>();
            __syncthreads(); /* every thread's copies to `full` have landed, and no warp still reads `empty`
                              */
            auto refill = [&] {
                weights.copy_next(base + empty);
                tokens.copy_next(base + empty);
                cp_async_commit();
            };
            /* Only the last stage can be short, and nothing follows it. */
            if (S::WIDE == 1 || col_block + col_warp / 2 < end)
                reader.template multiply<used_pairs.value>(ring + full, acc, refill);
            empty = full;
            full = full == (stages - 1) * S::STAGE_BYTES ? 0 : full + S::STAGE_BYTES;
        }
    };
    /* An expert's last run often fills under half of the widest tile. */
    constexpr int PAIRS = StageReader<S>::PAIRS;
    if (S::HALF_STAGES && token_tile.count <= S::TOKENS / 2)
        run_stages(std::integral_constant < int, S::HALF_STAGES ? PAIRS / 2 : PAIRS > ());
    else
        run_stages(std::integral_constant<int, PAIRS>());

        /* The last step, and the reduction within the block. No copy may land in the ring after it begins. */
#pragma unroll
    for (int s = 0; s < S::STRIPS; s++) reader.multiply_strip(s, acc);
    cp_async_commit();
    cp_async_wait<0>();
    if constexpr (S::COL_WARPS > 1) reduce_column_warps<S>((float4 *)ring, row_warp, col_warp, acc);
}

/* Units count through all output tiles, a column block at a time. */
DEVICE unsigned first_unit_of(const MmaGrid &grid, unsigned block) {
    unsigned whole = min(block, grid.whole_tiles);
    return whole * grid.col_blocks + (block - whole) * grid.stream_k_units / grid.stream_k_blocks;
}

/* Among the stream-K blocks, the first that has some of the tile. */
DEVICE unsigned first_block_of(const MmaGrid &grid, unsigned tile) {
    return (((tile - grid.whole_tiles) * grid.col_blocks + 1) * grid.stream_k_blocks - 1) /
           grid.stream_k_units;
}

/* Of the blocks that share a tile, the last does the fix-up, since the others are sure to have started. A
 * block with parts of two tiles does the later one first, so that it publishes its partial sums before it
 * waits for any. */
template <typename S>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_SM) mma_gemm(const Gemm p, const MmaGrid grid) {
    int warp = warp_uniform(threadIdx.x / 32);
    int row_warp = warp % S::ROW_WARPS;
    int col_warp = warp / S::ROW_WARPS;
    int first_unit = first_unit_of(grid, blockIdx.x);
    int end_unit = first_unit_of(grid, blockIdx.x + 1);
    int tile = (end_unit - 1) / grid.col_blocks;
    int stages = S::STAGES == S::SHALLOW_STAGES ? S::STAGES : grid.stages;
    if (!p.late_trigger) pdl_launch_dependents();
    wait_for_runs(p);
#pragma unroll 1
    for (;; tile--) {
        /* The block's part of this tile. */
        int start = tile * grid.col_blocks;
        int begin = max(first_unit - start, 0);
        int end = min(end_unit - start, grid.col_blocks);
        int block_strip = tile % grid.row_blocks * S::BLOCK_STRIPS;
        TokenTile token_tile = find_token_tile(p, tile / grid.row_blocks, S::TOKENS);
        float acc[S::STRIPS][S::TILES][4] = {};
        if (token_tile.count)
            main_loop<S>(p, token_tile, stages, block_strip, begin, end, row_warp, col_warp, acc);

        /* Publish partial sums, or else do the fix-up and the epilogue. */
        int stream_k_block = blockIdx.x - grid.whole_tiles;
        int own_partial = row_warp * grid.stream_k_blocks + stream_k_block;
        bool has_results = token_tile.count && !col_warp;
        if (has_results && end < grid.col_blocks) {
            publish_partial_sums(p.split_k, own_partial, token_tile.count, acc);
        } else if (has_results) {
            int partials = begin ? stream_k_block - first_block_of(grid, tile) : 0;
            add_partial_sums<S::BLOCKS_PER_SM == 1 ? 16 : 8>(p, own_partial - partials, partials,
                                                             token_tile.count, acc);
#pragma unroll
            for (int s = 0; s < S::STRIPS; s++)
                epilogue(p, token_tile, block_strip + row_warp * S::STRIPS + s, acc[s]);
        }
        if (start <= first_unit) return pdl_wait(); /* in case the block had no rows */
        __syncthreads(); /* the reduction has left the ring before the next tile's copies start */
    }
}
