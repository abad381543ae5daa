/* The matrix kernel for Hopper. Blocks stay resident and walk a list of output tiles. One warpgroup feeds a
 * ring of stages with bulk copies; the others decode weights into registers and multiply them with wgmma,
 * decoding the next columns while the tensor cores work on these. */
#pragma once

#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/matmul_tile.cuh"

/* Each of GROUPS warpgroups multiplies STRIPS tiles of weights by TILES tiles of 8 tokens. */
template <CodeType CODE_, int TILES_, int STRIPS_, int GROUPS_, int SHARED_KB, int BLOCKS_>
struct WgmmaShape {
    using L = Layout<CODE_>;
    static constexpr CodeType CODE = CODE_;
    static constexpr int TILES = TILES_, STRIPS = STRIPS_, GROUPS = GROUPS_, BLOCKS = BLOCKS_;
    static constexpr int TOKENS = 8 * TILES, HIGH = STRIPS * GROUPS, ROWS = HIGH * TILE_ROWS;
    /* Registers move between whole warpgroups only. Where few are needed, one warp does the feeding. */
    static constexpr bool LARGE = STRIPS * TILES > 16;
    static constexpr int FEEDERS = LARGE ? 128 : 32, THREADS = 128 * GROUPS + FEEDERS;

    static constexpr int X_HALF_BYTES = TOKENS * 128, PIECE_BYTES = L::CODE_BYTES + L::MAX_EXTRA_BYTES;
    static constexpr int STAGE_BYTES = ROUND_UP(2 * X_HALF_BYTES + HIGH * PIECE_BYTES, 1024);
    static constexpr int STAGES = SHARED_KB * 1024 / STAGE_BYTES;
    static constexpr int SHARED_BYTES = STAGES * (STAGE_BYTES + 16);
    static constexpr bool FITS = STAGES >= 2;
};

/* Blocks take whole output tiles in turn while all get one. The column blocks of the tiles that are left are
 * dealt out evenly, so that a tile may be shared by neighbouring blocks. */
struct Schedule {
    int row_blocks, col_blocks, jobs;
    int whole_tiles, shared_units, sharers;
    int tile, unit, end_unit;

    struct Work {
        int row_block, job, begin, end;
        int shared_tile; /* counted from the first tile that is left over */
    };

    __device__ __forceinline__ Schedule(const Matmul &p, int rows, int job_count, int splits) {
        row_blocks = CEIL_DIV(p.n, rows), col_blocks = CEIL_DIV(p.k, TILE_COLS), jobs = job_count;
        int left = row_blocks * jobs % gridDim.x;
        whole_tiles = row_blocks * jobs - left;
        shared_units = left * col_blocks;
        sharers = max(1, min((int)gridDim.x, left * min(splits, col_blocks)));
        tile = blockIdx.x;
        unit = first_unit(blockIdx.x), end_unit = first_unit(blockIdx.x + 1);
    }

    __device__ __forceinline__ int first_unit(int block) const {
        return shared_units * min(block, sharers) / sharers;
    }
    __device__ __forceinline__ int owner(int of_unit) const {
        return ((of_unit + 1) * sharers - 1) / shared_units;
    }

    __device__ __forceinline__ bool next(Work &work) {
        int index = tile;
        if (tile < whole_tiles) {
            work.begin = 0, work.end = col_blocks;
            tile += gridDim.x;
        } else if (unit < end_unit) {
            work.shared_tile = unit / col_blocks;
            work.begin = unit % col_blocks, work.end = min(col_blocks, work.begin + end_unit - unit);
            index = whole_tiles + work.shared_tile;
            unit += work.end - work.begin;
        } else {
            return false;
        }
        /* Bands of eight jobs keep the tiles in flight close to a square, whose inputs fit in L2. */
        int band = index / (8 * row_blocks), within = index % (8 * row_blocks),
            width = min(8, jobs - 8 * band);
        work.job = 8 * band + within % width, work.row_block = within / width;
        return true;
    }
};

#if HOPPER_CODE
/* A place in the ring. A stage's `full` barrier ends a phase when its bytes have landed, and its `vacant`
 * barrier when every warp has used them. */
template <typename S> struct Ring {
    uint32_t base;
    int stage = 0, parity = 0;

    __device__ __forceinline__ uint32_t bytes() const { return base + stage * S::STAGE_BYTES; }
    __device__ __forceinline__ uint32_t full() const {
        return base + S::STAGES * S::STAGE_BYTES + stage * 16;
    }
    __device__ __forceinline__ uint32_t vacant() const { return full() + 8; }
    __device__ __forceinline__ void advance() {
        if (++stage == S::STAGES) stage = 0, parity ^= 1;
    }
};

/* One thread. */
template <typename S>
DEVICE void feed_weights(const Matmul &p, const Packed &weights, int row_block, int col_block,
                         const Ring<S> &ring) {
    int pieces = min(S::HIGH, CEIL_DIV(p.n, TILE_ROWS) - row_block * S::HIGH),
        col_blocks = CEIL_DIV(p.k, TILE_COLS);
    barrier_expect(ring.full(), pieces * weights.tile_bytes + (p.x_rows ? 0 : 2 * S::X_HALF_BYTES));
    const uint8_t *from =
        weights.tiles + ((size_t)row_block * S::HIGH * col_blocks + col_block) * weights.tile_bytes;
#pragma unroll
    for (int i = 0; i < S::HIGH; i++)
        if (i < pieces)
            copy_bulk(ring.bytes() + 2 * S::X_HALF_BYTES + i * S::PIECE_BYTES,
                      from + (size_t)i * col_blocks * weights.tile_bytes, weights.tile_bytes, ring.full());
}

/* One thread, for rows of x that lie in order. */
template <typename S>
DEVICE void feed_in_order(const Matmul &p, const CUtensorMap *x, Schedule schedule, Ring<S> ring) {
    Schedule::Work work;
    for (bool first = true; schedule.next(work); first = false) {
        Job job = find_job(p, work.job, S::TOKENS);
        if (job.count == 0) continue;
        int ahead = first && !p.experts ? min(work.end, work.begin + S::STAGES) : work.begin;
        Ring<S> early = ring;
        for (int col_block = work.begin; col_block < ahead; col_block++, early.advance())
            feed_weights(p, job.weights, work.row_block, col_block, early);
        await_inputs();
        for (int col_block = work.begin; col_block < work.end; col_block++, ring.advance()) {
            if (col_block >= ahead) {
                barrier_wait(ring.vacant(), ring.parity ^ 1);
                feed_weights(p, job.weights, work.row_block, col_block, ring);
            }
            int col = job.x_offset + col_block * TILE_COLS;
            copy_box(ring.bytes(), x, job.first, col, ring.full());
            copy_box(ring.bytes() + S::X_HALF_BYTES, x, job.first, col + 64, ring.full());
        }
    }
}

/* All feeders, for rows that are picked through x_rows, which the copy engine cannot do. */
template <typename S> DEVICE void feed_picked(const Matmul &p, Schedule schedule, Ring<S> ring) {
    constexpr int TOKEN_STEP = S::FEEDERS / 8, COUNT = CEIL_DIV(S::TOKENS, TOKEN_STEP);
    int feeder = threadIdx.x - 128 * S::GROUPS, chunk = feeder % 8;
    for (Schedule::Work work; schedule.next(work);) {
        Job job = find_job(p, work.job, S::TOKENS);
        if (job.count == 0) continue;
        int rows[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int token = feeder / 8 + i * TOKEN_STEP;
            rows[i] = token < job.count ? p.x_rows[job.first + token] : -1;
        }
        for (int col_block = work.begin; col_block < work.end; col_block++, ring.advance()) {
            barrier_wait(ring.vacant(), ring.parity ^ 1);
            if (feeder == 0) feed_weights(p, job.weights, work.row_block, col_block, ring);
#pragma unroll
            for (int i = 0; i < 2 * COUNT; i++) {
                int token = feeder / 8 + i / 2 * TOKEN_STEP,
                    col = col_block * TILE_COLS + i % 2 * 64 + chunk * 8;
                if (rows[i / 2] >= 0)
                    copy_async(ring.bytes() + i % 2 * S::X_HALF_BYTES + token * 128 +
                                   (chunk ^ token % 8) * 16,
                               p.x + (size_t)rows[i / 2] * p.x_stride + (col < p.k ? col : 0), col < p.k);
            }
            barrier_arrive_after_copies(ring.full());
        }
    }
    commit_copies();
    await_copies<0>();
}

template <typename S>
DEVICE void multiply_columns(const uint8_t *shared, const Packed &format, bool picked, int count,
                             Ring<S> &ring, float (&sums)[S::STRIPS][S::TILES][4]) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, pair = warp * 8 + lane / 4;
    shared += 2 * S::X_HALF_BYTES + threadIdx.x / 128 * S::STRIPS * S::PIECE_BYTES;
    uint32_t previous = 0;
#pragma unroll 1
    for (int i = 0; i < count; i++, previous = ring.vacant(), ring.advance()) {
        barrier_wait(ring.full(), ring.parity);
        if (picked) fence_for_async();
        const uint8_t *pieces = shared + ring.stage * S::STAGE_BYTES;
        uint64_t x = swizzled_operand(ring.bytes());
        Codes<S::CODE> codes[S::STRIPS];
        Scales scales[S::STRIPS];
#pragma unroll
        for (int step = 0; step < 8; step += 2) {
            uint32_t a[S::STRIPS][2][4];
            bool new_group = step == 0 || format.group_shift <= (step == 4 ? 6 : 5);
#pragma unroll
            for (int s = 0; s < S::STRIPS; s++) {
                const uint8_t *piece = pieces + s * S::PIECE_BYTES;
                if (step % 4 == 0) codes[s].load(piece + warp * S::L::STRIP_BYTES, step / 4, lane);
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    if (S::L::STEPS_PER_SCALE == 1 || (j == 0 && new_group))
                        scales[s] =
                            load_scales<S::CODE>(format, piece + S::L::CODE_BYTES, pair, (step + j) * 16);
                    codes[s].decode(step % 4 + j, scales[s], a[s][j]);
                }
            }
            wgmma_begin();
#pragma unroll
            for (int j = 0; j < 2; j++)
#pragma unroll
                for (int s = 0; s < S::STRIPS; s++)
                    wgmma(sums[s], a[s][j], x + step / 4 * (S::X_HALF_BYTES / 16) + (step % 4 + j) * 2);
            wgmma_commit();
            wgmma_wait<1>();
            if (step == 0 && i > 0 && lane == 0) barrier_arrive(previous);
        }
    }
    wgmma_wait<0>();
#pragma unroll
    for (int s = 0; s < S::STRIPS; s++) pin(sums[s]);
    if (lane == 0) barrier_arrive(previous);
}

template <typename S>
DEVICE void multiply_tiles(const Matmul &p, const uint8_t *shared, Schedule schedule, Ring<S> ring) {
    await_inputs();
    int warp = threadIdx.x / 32;
    for (Schedule::Work work; schedule.next(work);) {
        Job job = find_job(p, work.job, S::TOKENS);
        if (job.count == 0) continue;
        float sums[S::STRIPS][S::TILES][4] = {};
        multiply_columns(shared, job.weights, p.x_rows, work.end - work.begin, ring, sums);
        if (work.end - work.begin < schedule.col_blocks) {
            int first = schedule.owner(work.shared_tile * schedule.col_blocks);
            int last = schedule.owner((work.shared_tile + 1) * schedule.col_blocks - 1);
            if (!join_splits(p.split, warp * gridDim.x + first,
                             warp * 2 * gridDim.x + first + work.shared_tile, blockIdx.x - first,
                             last - first + 1, job.count, sums))
                continue;
        }
#pragma unroll
        for (int s = 0; s < S::STRIPS; s++)
            write_strip(p, job,
                        (work.row_block * S::HIGH + warp / 4 * S::STRIPS + s) * TILE_STRIPS + warp % 4,
                        sums[s]);
    }
}
#endif

template <typename S>
__global__ __launch_bounds__(S::THREADS, S::BLOCKS) void matmul_wgmma(const Matmul p,
                                                                      const __grid_constant__ CUtensorMap x,
                                                                      int jobs, int splits) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t stages[];
    release_successor();
    Ring<S> ring = {shared_address(stages)};
    if (threadIdx.x < S::STAGES) {
        Ring<S> own = {ring.base, (int)threadIdx.x};
        barrier_init(own.full(), p.x_rows ? 1 + S::FEEDERS : 1);
        barrier_init(own.vacant(), 4 * S::GROUPS);
        fence_for_async();
    }
    __syncthreads();
    if (p.experts) {
        await_inputs();
        jobs = *p.used_runs;
    }
    Schedule schedule(p, S::ROWS, jobs, splits);
    if (threadIdx.x >= 128 * S::GROUPS) {
        if constexpr (S::LARGE) yield_registers<56>();
        if (p.x_rows)
            feed_picked(p, schedule, ring);
        else if (threadIdx.x == 128 * S::GROUPS)
            feed_in_order(p, &x, schedule, ring);
    } else {
        if constexpr (S::LARGE) take_registers<224>();
        multiply_tiles(p, stages, schedule, ring);
    }
#endif
}

template <typename S>
static void launch_wgmma(const Gpu *gpu, const Matmul *p, int splits, int per_processor) {
    int jobs = count_jobs(p, S::TOKENS), cols = p->k + MAX(p->heads - 1, 0) * p->x_head_step;
    CUtensorMap x = p->x_rows ? CUtensorMap{} : make_tensor_map(p->x, p->m, cols, p->x_stride, S::TOKENS);
    int blocks = MIN(gpu->processors * per_processor, CEIL_DIV(p->n, S::ROWS) * jobs * splits);
    CHECK(2 * blocks * S::ROWS * S::TOKENS <= SPLIT_FLOATS);
    launch(gpu, matmul_wgmma<S>, blocks, S::THREADS, S::SHARED_BYTES, *p, x, jobs, splits);
}
