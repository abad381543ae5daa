/* The matrix kernel for every GPU, on mma.sync. Weights are the A operand and tokens lie along N, so one
 * token wastes an eighth of the arithmetic rather than a sixteenth. Both pass through a ring of stages in
 * shared memory, and the first weights are on their way before the previous kernel has ended. */
#pragma once

#include "backend/cuda/kernels/matmul_tile.cuh"

/* A warp multiplies STRIPS strips by TILES tiles of 8 tokens, over 64 of each stage's columns. */
template <CodeType CODE_, int TILES_, int STRIPS_, int ROW_WARPS_, int COL_WARPS_, int SHARED_KB,
          bool ONE_GROUP = false>
struct MmaShape {
    using L = Layout<CODE_>;
    static constexpr CodeType CODE = CODE_;
    static constexpr int TILES = TILES_, STRIPS = STRIPS_, ROW_WARPS = ROW_WARPS_, COL_WARPS = COL_WARPS_;
    static constexpr int THREADS = 32 * ROW_WARPS * COL_WARPS, TOKENS = 8 * TILES;
    static constexpr int BLOCK_STRIPS = STRIPS * ROW_WARPS, ROWS = BLOCK_STRIPS * STRIP_ROWS;

    /* A stage is HIGH x WIDE pieces, each some strips of one tile with all its scales, and then x. */
    static constexpr int HIGH = CEIL_DIV(BLOCK_STRIPS, TILE_STRIPS), WIDE = COL_WARPS / 2;
    static constexpr int PIECE_CODE_BYTES = MIN(BLOCK_STRIPS, TILE_STRIPS) * L::STRIP_BYTES;
    static constexpr int EXTRA_BYTES = L::MAX_EXTRA_BYTES / (ONE_GROUP ? L::SPANS : 1),
                         PIECE_BYTES = PIECE_CODE_BYTES + EXTRA_BYTES;
    static constexpr int HALF_GROUPS = ONE_GROUP ? 1 : L::SPANS / 2;

    /* The same for matrices whose groups are whole tiles: fewer instructions, and room for more stages. */
    using Coarse = MmaShape<CODE, TILES, STRIPS, ROW_WARPS, COL_WARPS, SHARED_KB, true>;

    static constexpr int X_AT = ROUND_UP(HIGH * WIDE * PIECE_BYTES, 128), X_ROW_BYTES = WIDE * TILE_COLS * 2;
    static constexpr int STAGE_BYTES = X_AT + TOKENS * X_ROW_BYTES;
    static constexpr int STAGES = MAX(2, SHARED_KB * 1024 / STAGE_BYTES);
    static constexpr int SUM_BYTES = (COL_WARPS - 1) * ROWS * TOKENS * 4;
    static constexpr int SHARED_BYTES = MAX(STAGES * STAGE_BYTES, SUM_BYTES);
    static constexpr bool FITS = SHARED_BYTES <= PORTABLE_SHARED_BYTES;

    /* The registers must allow so many on a processor. */
    static constexpr int BLOCKS = STRIPS * TILES > 16 ? 1 : ONE_GROUP &&SHARED_KB <= 72 ? 3 : 2;
};

/* Each piece is copied by its own threads. */
template <typename S> struct WeightCopier {
    static constexpr int TEAM = S::THREADS / (S::HIGH * S::WIDE);
    const uint8_t *codes; /* this thread's first 16 bytes of the next stage */
    uint64_t policy;
    int to, extras_distance, extras_left, stage_step, tiles_left;

    __device__ __forceinline__ WeightCopier(const Matmul &p, const Packed &weights, int strip, int begin,
                                            int end) {
        int piece = threadIdx.x / TEAM, at = threadIdx.x % TEAM * 16;
        int row_block = strip / TILE_STRIPS + piece / S::WIDE, col_block = begin + piece % S::WIDE;
        int skipped = strip % TILE_STRIPS * S::L::STRIP_BYTES;
        codes = weights.tiles +
                ((size_t)row_block * CEIL_DIV(p.k, TILE_COLS) + col_block) * weights.tile_bytes + skipped +
                at;
        to = settled(piece * S::PIECE_BYTES + at);
        policy = weight_policy(p, S::TOKENS);
        extras_distance = S::L::CODE_BYTES - skipped;
        extras_left = weights.tile_bytes - S::L::CODE_BYTES - at;
        stage_step = S::WIDE * weights.tile_bytes;
        tiles_left = row_block * TILE_ROWS < p.n ? end - col_block : 0;
    }

    __device__ __forceinline__ void copy_next(uint32_t stage) {
        uint32_t first = whole_address(stage + to);

#pragma unroll
        for (int at = 0; at < S::PIECE_CODE_BYTES; at += TEAM * 16)
            copy_async_if(tiles_left > 0, first + at, codes + at, policy);
#pragma unroll
        for (int at = 0; at < S::EXTRA_BYTES; at += TEAM * 16)
            copy_async_if(tiles_left > 0 && at < extras_left, first + S::PIECE_CODE_BYTES + at,
                          codes + extras_distance + at, policy);
        codes += stage_step, tiles_left -= S::WIDE;
    }
};

/* Within a token's row, 16-byte chunk c lies at c ^ (token % 8), which spreads ldmatrix over the banks.
 * Rows past the last token keep what they held: it reaches only sums that nobody writes. */
template <typename S> struct TokenCopier {
    static constexpr int CHUNKS = S::X_ROW_BYTES / 16, TOKEN_STEP = S::THREADS / CHUNKS;
    static constexpr int COUNT = CEIL_DIV(S::TOKENS, TOKEN_STEP);
    static_assert(TOKEN_STEP % 8 == 0);
    const Bf16 *rows[COUNT];
    int to, tokens_left, col, end_col;

    __device__ __forceinline__ TokenCopier(const Matmul &p, const Job &job, int begin, int end) {
        int token = threadIdx.x / CHUNKS;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int row = job.first + min(token + i * TOKEN_STEP, job.count - 1);
            rows[i] = p.x + (size_t)(p.x_rows ? p.x_rows[row] : row) * p.x_stride + job.x_offset;
        }
        to = settled(S::X_AT + token * S::X_ROW_BYTES + (threadIdx.x % CHUNKS ^ token % 8) * 16);
        tokens_left = job.count - token;
        col = begin * TILE_COLS + threadIdx.x % CHUNKS * 8, end_col = min(p.k, end * TILE_COLS);
    }

    __device__ __forceinline__ void copy_next(uint32_t stage) {
        bool real = col < end_col;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (i * TOKEN_STEP < tokens_left)
                copy_async(stage + to + i * TOKEN_STEP * S::X_ROW_BYTES, rows[i] + (real ? col : 0), real);
        col += S::WIDE * TILE_COLS;
    }
};

/* Multiplies stages, one step of 16 columns behind: the tensor cores work on each step's operands while the
 * next are read and decoded, across the barrier between stages too. */
template <typename S> struct StageReader {
    static constexpr int PAIRS = CEIL_DIV(S::TILES, 2);
    int piece, codes_at, x_at;
    ScalePlaces<S::CODE, S::HALF_GROUPS> places;
    uint32_t a[S::STRIPS][4] = {}, b[PAIRS][4] = {};

    __device__ __forceinline__ StageReader(const Packed &format, int block_strip, int strip, int col_warp)
        : places(format, (block_strip + strip) % TILE_STRIPS * 8 + threadIdx.x % 32 / 4,
                 col_warp % 2 * S::L::SPANS / 2) {
        int lane = threadIdx.x % 32, token = (lane / 16 * 8 + lane % 8) % S::TOKENS;
        piece = uniform((strip / TILE_STRIPS * S::WIDE + col_warp / 2) * S::PIECE_BYTES);
        codes_at =
            settled(piece + (strip % TILE_STRIPS * 2 + col_warp % 2) * S::L::STRIP_BYTES / 2 + lane * 16);
        x_at = settled(S::X_AT + token * S::X_ROW_BYTES + col_warp * 128 + (lane / 8 % 2 ^ lane % 8) * 16);
    }

    __device__ __forceinline__ void multiply_strip(int s, float (&sums)[S::STRIPS][S::TILES][4]) const {
#pragma unroll
        for (int tile = 0; tile < S::TILES; tile++)
            mma(sums[s][tile], a[s], b[tile / 2][tile % 2 * 2], b[tile / 2][tile % 2 * 2 + 1]);
    }

    /* Calls `meanwhile` once the tensor cores have work to get on with. */
    template <typename F>
    __device__ __forceinline__ void multiply(const uint8_t *stage, float (&sums)[S::STRIPS][S::TILES][4],
                                             F meanwhile) {
        Codes<S::CODE> codes[S::STRIPS];
        Scales<S::CODE> scales[S::STRIPS];
#pragma unroll
        for (int s = 0; s < S::STRIPS; s++) codes[s].load(stage + codes_at + s * S::L::STRIP_BYTES);
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint32_t next[PAIRS][4];
#pragma unroll
            for (int s = 0; s < S::STRIPS && step % (4 / S::HALF_GROUPS) == 0; s++)
                scales[s] = places.load(stage + piece + S::PIECE_CODE_BYTES, step / S::L::SPAN_STEPS, s);
#pragma unroll
            for (int i = 0; i < PAIRS; i++)
                load_matrices(next[i], shared_address(stage) + (x_at ^ 32 * step) + i * 16 * S::X_ROW_BYTES);
#pragma unroll
            for (int s = 0; s < S::STRIPS; s++) {
                multiply_strip(s, sums);
                codes[s].decode(step, scales[s], a[s]);
            }
            memcpy(b, next, sizeof b);
            if (step == 0) meanwhile();
        }
    }
};

/* Leaves the block's sums with the warps of the first columns. */
template <typename S>
DEVICE void join_warps(float4 *space, int row_warp, int col_warp, float (&sums)[S::STRIPS][S::TILES][4]) {
    constexpr int COUNT = S::STRIPS * S::TILES, PLANE = S::ROW_WARPS * COUNT * 32;
    space += row_warp * COUNT * 32 + threadIdx.x % 32;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        float(&sum)[4] = sums[i / S::TILES][i % S::TILES];
        if (col_warp) space[(col_warp - 1) * PLANE + i * 32] = {sum[0], sum[1], sum[2], sum[3]};
    }
    __syncthreads();
    if (col_warp) return;
#pragma unroll
    for (int plane = 0; plane < S::COL_WARPS - 1; plane++) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float(&sum)[4] = sums[i / S::TILES][i % S::TILES];
            float4 part = space[plane * PLANE + i * 32];
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
    }
}

/* The sums of some columns of a tile, for the warps of the first columns. */
template <typename S>
DEVICE void multiply_stretch(const Matmul &p, const Job &job, int block_strip, int begin, int end,
                             int row_warp, int col_warp, float (&sums)[S::STRIPS][S::TILES][4]) {
    extern __shared__ __align__(128) uint8_t ring[];
    uint32_t base = shared_address(ring);
    StageReader<S> reader(job.weights, block_strip, row_warp * S::STRIPS, col_warp);
    WeightCopier<S> weights(p, job.weights, block_strip, begin, end);
    if (!must_await_runs(p)) {
#pragma unroll 1
        for (int stage = 0; stage < S::STAGES - 1; stage++) weights.copy_next(base + stage * S::STAGE_BYTES);
        await_inputs();
    }
    TokenCopier<S> tokens(p, job, begin, end);
#pragma unroll 1
    for (int stage = 0; stage < S::STAGES - 1; stage++) {
        if (must_await_runs(p)) weights.copy_next(base + stage * S::STAGE_BYTES);
        tokens.copy_next(base + stage * S::STAGE_BYTES);
        commit_copies();
    }

    int full = 0, vacant = (S::STAGES - 1) * S::STAGE_BYTES;
#pragma unroll 1
    for (int col_block = begin; col_block < end; col_block += S::WIDE) {
        await_copies<S::STAGES - 2>();
        __syncthreads();
        auto refill = [&] {
            weights.copy_next(base + vacant);
            tokens.copy_next(base + vacant);
            commit_copies();
        };
        /* Only the last stage can be short, and nothing follows it. */
        if (S::WIDE == 1 || col_block + col_warp / 2 < end) reader.multiply(ring + full, sums, refill);
        vacant = full;
        full = full == (S::STAGES - 1) * S::STAGE_BYTES ? 0 : full + S::STAGE_BYTES;
    }

#pragma unroll
    for (int s = 0; s < S::STRIPS; s++) reader.multiply_strip(s, sums);
    commit_copies();
    await_copies<0>();
    join_warps<S>((float4 *)ring, row_warp, col_warp, sums);
}

/* Tiles count through row blocks, then jobs, and units through their column blocks. While the tiles fill
 * whole waves, each has a block. The units of the rest are dealt out evenly among the `sharers`. */
struct MmaGrid {
    unsigned row_blocks, col_blocks, whole_tiles, shared_units, sharers;

    __device__ __forceinline__ unsigned first_unit(unsigned block) const {
        unsigned whole = min(block, whole_tiles);
        return whole * col_blocks + (block - whole) * shared_units / sharers;
    }
    __device__ __forceinline__ unsigned first_sharer(unsigned tile) const {
        return (((tile - whole_tiles) * col_blocks + 1) * sharers - 1) / shared_units;
    }
};

/* Of the blocks that share a tile, the last takes the others' sums, since they are sure to have started. A
 * block with parts of two tiles does the later one first, so that it gives before it takes. */
template <typename S>
__global__ __launch_bounds__(S::THREADS, S::BLOCKS) void matmul_mma(const Matmul p, const MmaGrid grid) {
    int warp = uniform(threadIdx.x / 32), row_warp = warp % S::ROW_WARPS, col_warp = warp / S::ROW_WARPS;
    int first_unit = grid.first_unit(blockIdx.x), end_unit = grid.first_unit(blockIdx.x + 1);
    int tile = (end_unit - 1) / grid.col_blocks;
    if (p.release_late) await_inputs();
    release_successor();
    await_runs(p);
#pragma unroll 1
    for (;; tile--) {
        int start = tile * grid.col_blocks, begin = max(first_unit - start, 0),
            end = min(end_unit - start, grid.col_blocks);
        int block_strip = tile % grid.row_blocks * S::BLOCK_STRIPS;
        Job job = find_job(p, tile / grid.row_blocks, S::TOKENS);
        float sums[S::STRIPS][S::TILES][4] = {};
        if (job.count) multiply_stretch<S>(p, job, block_strip, begin, end, row_warp, col_warp, sums);
        int sharer = blockIdx.x - grid.whole_tiles, own_part = row_warp * grid.sharers + sharer;
        bool has_sums = job.count && !col_warp;
        if (has_sums && end < grid.col_blocks) {
            give_part(p.split, own_part, job.count, sums);
        } else if (has_sums) {
            int parts = begin ? sharer - grid.first_sharer(tile) : 0;
            take_parts<S::BLOCKS == 1 ? 16 : 8>(p.split, own_part - parts, parts, job.count, sums);
#pragma unroll
            for (int s = 0; s < S::STRIPS; s++)
                write_strip(p, job, block_strip + row_warp * S::STRIPS + s, sums[s]);
        }
        if (start <= first_unit) return await_inputs(); /* in case the block had no rows */
        __syncthreads();
    }
}

template <typename S> static void launch_mma(const Gpu *gpu, const Matmul *p, int splits) {
    if constexpr (S::CODE == CODE_INT4 && S::HALF_GROUPS > 1) {
        if (!p->experts && 1 << p->weights.group_shift == TILE_COLS)
            return launch_mma<typename S::Coarse>(gpu, p, splits);
    }
    unsigned row_blocks = CEIL_DIV(p->n, S::ROWS), col_blocks = CEIL_DIV(p->k, TILE_COLS);
    unsigned tiles = row_blocks * count_jobs(p, S::TOKENS), places = S::BLOCKS * gpu->processors;
    unsigned left = tiles % places, sharers = MIN(places, left * MIN((unsigned)splits, col_blocks));
    CHECK(sharers * S::ROWS * S::TOKENS <= SPLIT_FLOATS);
    int blocks = tiles - left + sharers;
    /* Where two blocks for each processor suffice, a third would finish long after the rest. */
    int bytes = MAX(S::SHARED_BYTES, gpu->overlap && blocks <= 2 * gpu->processors ? gpu->seat_bytes : 0);
    launch(gpu, matmul_mma<S>, blocks, S::THREADS, bytes, *p,
           MmaGrid{row_blocks, col_blocks, tiles - left, left * col_blocks, MAX(sharers, 1)});
}
