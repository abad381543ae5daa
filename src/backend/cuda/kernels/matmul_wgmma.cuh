/* The matrix kernel for Hopper. Blocks stay resident and walk a list of output tiles. One warpgroup feeds a
 * ring of stages with bulk copies; the others decode weights into registers and multiply them with wgmma,
 * decoding the next columns while the tensor cores work on these. */
#pragma once

#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/matmul_tile.cuh"

/* What the feeder tells the others with a tile's first stage. That keeps the schedule out of their registers.
 */
struct __align__(16) Task {
    int stages;       /* 0 ends the kernel */
    int strip, parts; /* to take from the next blocks, or -1 to give one */
    int first, count, y_offset;
    uint8_t group_shift;
    bool has_zeros;
};

/* Each of GROUPS warpgroups multiplies STRIPS tiles of weights by TILES tiles of 8 tokens. */
template <CodeType CODE_, int TILES_, int STRIPS_, int GROUPS_, int SHARED_KB, int BLOCKS_, int BATCH_ = 2>
struct WgmmaShape {
    static constexpr int BATCH = BATCH_; /* steps of 16 columns between waits */
    using L = Layout<CODE_>;
    static constexpr CodeType CODE = CODE_;
    static constexpr int TILES = TILES_, STRIPS = STRIPS_, GROUPS = GROUPS_, BLOCKS = BLOCKS_;
    static constexpr int TOKENS = 8 * TILES, HIGH = STRIPS * GROUPS, ROWS = HIGH * TILE_ROWS;
    /* Registers move between whole warpgroups only. Blocks that share a processor have one warp to feed them.
     */
    static constexpr bool LARGE = STRIPS * TILES > 16;
    static constexpr int FEEDERS = LARGE || BLOCKS == 1 ? 128 : 32, THREADS = 128 * GROUPS + FEEDERS;

    /* A stage is a block of columns, or half of one where too few whole ones would fit. */
    static constexpr int HALVES = CODE == CODE_BF16 && LARGE ? 1 : 2, STAGE_COLS = 64 * HALVES;
    static constexpr int X_HALF_BYTES = TOKENS * 128, X_BYTES = HALVES * X_HALF_BYTES;
    static constexpr int STRIP_BYTES = L::STRIP_BYTES / 2 * HALVES;
    static constexpr int PIECE_BYTES = TILE_STRIPS * STRIP_BYTES + L::MAX_EXTRA_BYTES;
    static constexpr int STAGE_BYTES = ROUND_UP(X_BYTES + HIGH * PIECE_BYTES, 1024);
    static constexpr int STAGES = SHARED_KB * 1024 / STAGE_BYTES;
    static constexpr int SHARED_BYTES = STAGES * (STAGE_BYTES + 16 + sizeof(Task));
    static_assert(STAGES >= 2);
};

/* Blocks take whole output tiles in turn while all get one. The column blocks of the tiles that are left are
 * dealt out evenly, so that a tile may be shared by neighbouring blocks. */
struct Schedule {
    int row_blocks, col_blocks, jobs, stages_a_block;
    int whole_tiles, shared_units, sharers;
    int tile, unit, end_unit;

    struct Work {
        int row_block, job, begin, end, parts; /* `begin` and `end` count stages */
    };

    __device__ __forceinline__ Schedule(const Matmul &p, int rows, int stage_cols, int job_count,
                                        int splits) {
        stages_a_block = TILE_COLS / stage_cols;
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
            work.begin = 0, work.end = col_blocks, work.parts = 0;
            tile += gridDim.x;
        } else if (unit < end_unit) {
            int left_over = unit / col_blocks;
            work.begin = unit % col_blocks, work.end = min(col_blocks, work.begin + end_unit - unit);
            /* Of the blocks that share a tile, the first comes to it last, so that one takes the others'
             * sums. */
            work.parts = work.begin ? -1 : owner(unit + col_blocks - 1) - (int)blockIdx.x;
            index = whole_tiles + left_over;
            unit += work.end - work.begin;
        } else {
            return false;
        }
        work.begin *= stages_a_block, work.end *= stages_a_block;
        /* Bands of jobs keep the tiles in flight close to a square, whose inputs fit in L2. */
        int band = index / (8 * row_blocks), within = index % (8 * row_blocks),
            width = min(8, jobs - 8 * band);
        work.job = 8 * band + within % width, work.row_block = within / width;
        return true;
    }
};

#if HOPPER_CODE
/* A place in the ring. A stage's `full` barrier ends a phase when its bytes have landed, and its `vacant`
 * barrier when every thread has used them. */
template <typename S> struct Ring {
    uint32_t base;
    int stage = 0, parity = 0;

    __device__ __forceinline__ uint32_t bytes() const { return base + stage * S::STAGE_BYTES; }
    __device__ __forceinline__ uint32_t full() const {
        return base + S::STAGES * S::STAGE_BYTES + stage * 16;
    }
    __device__ __forceinline__ uint32_t vacant() const { return full() + 8; }
    __device__ __forceinline__ Task *task() const {
        return (Task *)__cvta_shared_to_generic(base + S::STAGES * (S::STAGE_BYTES + 16)) + stage;
    }
    __device__ __forceinline__ void advance() {
        if (++stage == S::STAGES) stage = 0, parity ^= 1;
    }
};

/* One thread. */
template <typename S>
DEVICE void feed_weights(const Matmul &p, const Job &job, const Schedule::Work &work, int stage,
                         const Ring<S> &ring) {
    const Packed &weights = job.weights;
    int row_block = work.row_block;
    if (stage == work.begin)
        *ring.task() = {work.end - work.begin,
                        row_block * S::HIGH * TILE_STRIPS,
                        work.parts,
                        job.first,
                        job.count,
                        job.y_offset,
                        weights.group_shift,
                        weights.has_zeros};
    int pieces = min(S::HIGH, CEIL_DIV(p.n, TILE_ROWS) - row_block * S::HIGH),
        col_blocks = CEIL_DIV(p.k, TILE_COLS);
    int piece_bytes = S::HALVES == 2 ? weights.tile_bytes : S::PIECE_BYTES, col = stage * S::STAGE_COLS;
    barrier_expect(ring.full(), pieces * piece_bytes + (p.x_rows ? 0 : S::X_BYTES));
    const uint8_t *from = weights.tiles + col % TILE_COLS / 64 * S::STRIP_BYTES +
                          ((size_t)row_block * S::HIGH * col_blocks + col / TILE_COLS) * weights.tile_bytes;
    constexpr int COPIES = S::HALVES == 2 ? 1 : TILE_STRIPS; /* the halves of strips lie apart */
    uint32_t to = ring.bytes() + S::X_BYTES;
#pragma unroll(S::HALVES == 2 ? S::HIGH : 1)
    for (int i = 0; i < S::HIGH && i < pieces; i++) {
#pragma unroll
        for (int j = 0; j < COPIES; j++)
            copy_bulk(to + j * S::STRIP_BYTES, from + j * S::L::STRIP_BYTES, piece_bytes / COPIES,
                      ring.full(), weight_policy(p, S::TOKENS));
        to += S::PIECE_BYTES, from += (size_t)col_blocks * weights.tile_bytes;
    }
}

template <typename S> DEVICE void feed_end(const Ring<S> &ring) {
    barrier_wait(ring.vacant(), ring.parity ^ 1);
    ring.task()->stages = 0;
    barrier_arrive_if(true, ring.full());
}

/* One thread, for rows of x that lie in order. */
template <typename S>
DEVICE void feed_in_order(const Matmul &p, const CUtensorMap *x, Schedule schedule, Ring<S> ring) {
    Schedule::Work work;
    for (bool first = true; schedule.next(work); first = false) {
        Job job = find_job(p, work.job, S::TOKENS);
        if (job.count == 0) continue;
        int ahead = first && !must_await_runs(p) ? min(work.end, work.begin + S::STAGES) : work.begin;
        Ring<S> early = ring;
        for (int stage = work.begin; stage < ahead; stage++, early.advance())
            feed_weights(p, job, work, stage, early);
        await_inputs();
        for (int stage = work.begin; stage < work.end; stage++, ring.advance()) {
            if (stage >= ahead) {
                barrier_wait(ring.vacant(), ring.parity ^ 1);
                feed_weights(p, job, work, stage, ring);
            }
            int col = job.x_offset + stage * S::STAGE_COLS;
            copy_box(ring.bytes(), x, job.first, col, ring.full());
            if (S::HALVES == 2) copy_box(ring.bytes() + S::X_HALF_BYTES, x, job.first, col + 64, ring.full());
        }
    }
    feed_end(ring);
}

/* All feeders, for rows that are picked through x_rows, which the copy engine cannot do. */
template <typename S> DEVICE void feed_picked(const Matmul &p, Schedule schedule, Ring<S> ring) {
    constexpr int TOKEN_STEP = S::FEEDERS / 8, COUNT = CEIL_DIV(S::TOKENS, TOKEN_STEP);
    int feeder = threadIdx.x - 128 * S::GROUPS, chunk = feeder % 8;
    int own_place = feeder / 8 * 128 + (chunk ^ feeder / 8 % 8) * 16;
    await_inputs();
    for (Schedule::Work work; schedule.next(work);) {
        Job job = find_job(p, work.job, S::TOKENS);
        if (job.count == 0) continue;
        int rows[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int token = feeder / 8 + i * TOKEN_STEP;
            rows[i] = token < job.count ? p.x_rows[job.first + token] : -1;
        }
        for (int stage = work.begin; stage < work.end; stage++, ring.advance()) {
            barrier_wait(ring.vacant(), ring.parity ^ 1);
            if (feeder == 0) feed_weights(p, job, work, stage, ring);
#pragma unroll
            for (int half = 0; half < S::HALVES; half++) {
                int col = stage * S::STAGE_COLS + half * 64 + chunk * 8;
                const Bf16 *from = p.x + (col < p.k ? col : 0);
                uint32_t to = ring.bytes() + half * S::X_HALF_BYTES + own_place;
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    /* Addresses worked out ahead would not fit in a feeder's registers. */
                    asm volatile("" : "+r"(rows[i]));
                    if (rows[i] >= 0)
                        copy_async((to ^ i * TOKEN_STEP % 8 * 16) + i * TOKEN_STEP * 128,
                                   from + (size_t)rows[i] * p.x_stride, col < p.k);
                }
            }
            barrier_arrive_after_copies(ring.full());
        }
    }
    if (feeder == 0) feed_end(ring);
    barrier_wait(ring.vacant(), ring.parity ^ 1);
    barrier_arrive_after_copies(ring.full());
    commit_copies();
    await_copies<0>();
}

/* A lane's codes and scales for half a stage. */
template <typename S, int GROUPS> struct HalfStage {
    static constexpr int SPANS = S::L::SPANS / 2;
    using Places = ScalePlaces<S::CODE, GROUPS>;
    Codes<S::CODE> codes[S::STRIPS];
    Scales<S::CODE> scales[S::STRIPS][SPANS];

    __device__ __forceinline__ void load(const uint8_t *pieces, int codes_at, const Places &places,
                                         int half) {
#pragma unroll
        for (int s = 0; s < S::STRIPS; s++) {
            codes[s].load(pieces + s * S::PIECE_BYTES + codes_at + half * S::L::STRIP_BYTES / 2);
#pragma unroll
            for (int i = 0; i < SPANS; i++)
                scales[s][i] = places.load(pieces + s * S::PIECE_BYTES + S::L::CODE_BYTES, half * SPANS + i);
        }
    }

    /* Starts a batch of steps, and returns once the batch before it is done. */
    __device__ __forceinline__ void multiply(int step, uint32_t x,
                                             float (&sums)[S::STRIPS][S::TILES][4]) const {
        uint32_t a[S::BATCH * S::STRIPS][4];
#pragma unroll
        for (int i = 0; i < S::BATCH * S::STRIPS; i++) {
            int s = i % S::STRIPS, j = step + i / S::STRIPS;
            codes[s].decode(j, scales[s][j / S::L::SPAN_STEPS], a[i]);
        }
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < S::BATCH * S::STRIPS; i++)
            wgmma(sums[i % S::STRIPS], a[i], x + 2 * (step + i / S::STRIPS));
        wgmma_commit();
        wgmma_wait<1>();
    }
};

/* Each half of a stage is read while the half before it is multiplied. */
template <typename S, int GROUPS>
DEVICE void multiply_columns(const uint8_t *shared, const Packed &format, int warp, int count, Ring<S> &ring,
                             float (&sums)[S::STRIPS][S::TILES][4]) {
    int lane = threadIdx.x % 32, codes_at = settled(warp % 4 * S::L::STRIP_BYTES + lane * 16);
    typename HalfStage<S, GROUPS>::Places places(format, warp % 4 * 8 + lane / 4, 0);
    shared += S::X_BYTES + warp / 4 * S::STRIPS * S::PIECE_BYTES;

    HalfStage<S, GROUPS> first, second;
    first.load(shared + ring.stage * S::STAGE_BYTES, codes_at, places, 0);
    uint32_t previous = 0;
#pragma unroll 1
    for (; count > 0; count--) {
        uint32_t x = swizzled_operand(ring.bytes());
        /* BF16 is not decoded into other registers, so the batch in flight is still reading `second`. */
        if (S::CODE == CODE_BF16) first.multiply(0, x, sums);
        second.load(shared + ring.stage * S::STAGE_BYTES, codes_at, places, 1);
        if (GROUPS == 1) memcpy(second.scales, first.scales, sizeof first.scales);
        if (S::CODE != CODE_BF16) first.multiply(0, x, sums);
        barrier_arrive_if(previous, previous);
        if (S::BATCH == 2) {
            first.multiply(2, x, sums);
            second.multiply(0, x + S::X_HALF_BYTES / 16, sums);
        }
        previous = ring.vacant();
        ring.advance();
        if (count > 1) {
            barrier_wait(ring.full(), ring.parity);
            first.load(shared + ring.stage * S::STAGE_BYTES, codes_at, places, 0);
        }
        second.multiply(4 - S::BATCH, x + S::X_HALF_BYTES / 16, sums);
    }
    wgmma_wait<0>();
#pragma unroll
    for (int s = 0; s < S::STRIPS; s++) pin(sums[s]);
    barrier_arrive_if(true, previous);
}

/* The same for stages of one half, of which there is an even number. They hold BF16, so no scales. */
template <typename S>
DEVICE void multiply_halves(const uint8_t *shared, int warp, int count, Ring<S> &ring,
                            float (&sums)[S::STRIPS][S::TILES][4]) {
    using Half = HalfStage<S, S::L::SPANS>;
    int codes_at = settled(warp % 4 * S::STRIP_BYTES + threadIdx.x % 32 * 16);
    typename Half::Places places({}, 0, 0);
    shared += S::X_BYTES + warp / 4 * S::STRIPS * S::PIECE_BYTES;

    Half halves[2];
    halves[0].load(shared + ring.stage * S::STAGE_BYTES, codes_at, places, 0);
    uint32_t previous = 0;
#pragma unroll 1
    for (; count > 0; count -= 2) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t x = swizzled_operand(ring.bytes());
            halves[i].multiply(0, x, sums);
            barrier_arrive_if(previous, previous);
            previous = ring.vacant();
            ring.advance();
            if (count > 2 || i == 0) {
                barrier_wait(ring.full(), ring.parity);
                halves[1 - i].load(shared + ring.stage * S::STAGE_BYTES, codes_at, places, 0);
            }
            halves[i].multiply(2, x, sums);
        }
    }
    wgmma_wait<0>();
#pragma unroll
    for (int s = 0; s < S::STRIPS; s++) pin(sums[s]);
    barrier_arrive_if(true, previous);
}

template <typename S> DEVICE void multiply_tiles(const Matmul &p, const uint8_t *shared, Ring<S> ring) {
    await_inputs();
    for (;;) {
        barrier_wait(ring.full(), ring.parity);
        Task task = *ring.task();
        int count = uniform(task.stages), warp = uniform(threadIdx.x / 32);
        if (count == 0) return;
        float sums[S::STRIPS][S::TILES][4] = {};
        Packed format = {.group_shift = task.group_shift, .has_zeros = task.has_zeros};
        if constexpr (S::HALVES == 1)
            multiply_halves(shared, warp, count, ring, sums);
        else if (S::CODE == CODE_INT4 && uniform(format.group_shift) == 7)
            multiply_columns<S, 1>(shared, format, warp, count, ring, sums);
        else
            multiply_columns<S, S::L::SPANS>(shared, format, warp, count, ring, sums);

        int own_part = warp * gridDim.x + blockIdx.x, parts = uniform(task.parts);
        if (parts < 0) {
            give_part(p.split, own_part, task.count, sums);
        } else {
            take_parts(p.split, own_part + 1, parts, task.count, sums);
            Job job = {.first = task.first, .count = task.count, .y_offset = task.y_offset};
#pragma unroll
            for (int s = 0; s < S::STRIPS; s++)
                write_strip(p, job, task.strip + (warp / 4 * S::STRIPS + s) * TILE_STRIPS + warp % 4,
                            sums[s]);
        }
        __syncwarp();
    }
}
#endif

template <typename S>
__global__ __launch_bounds__(S::THREADS, S::BLOCKS) void matmul_wgmma(const Matmul p,
                                                                      const __grid_constant__ CUtensorMap x,
                                                                      int jobs, int splits) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t stages[];
    if (p.release_late) await_inputs();
    release_successor();
    Ring<S> ring = {shared_address(stages)};
    if (threadIdx.x < S::STAGES) {
        Ring<S> own = {ring.base, (int)threadIdx.x};
        barrier_init(own.full(), p.x_rows ? 1 + S::FEEDERS : 1);
        barrier_init(own.vacant(), 128 * S::GROUPS);
        fence_for_async();
    }
    __syncthreads();
    if (uniform(threadIdx.x / 128) == S::GROUPS) {
        if constexpr (S::LARGE) yield_registers<56>();
        await_runs(p);
        Schedule schedule(p, S::ROWS, S::STAGE_COLS, p.experts ? *p.used_runs : jobs, splits);
        if (p.x_rows)
            feed_picked(p, schedule, ring);
        else if (threadIdx.x == 128 * S::GROUPS)
            feed_in_order(p, &x, schedule, ring);
    } else {
        if constexpr (S::LARGE) take_registers<S::GROUPS == 2 ? 224 : 152>();
        multiply_tiles(p, stages, ring);
    }
#endif
}

template <typename S> static void launch_wgmma(const Gpu *gpu, const Matmul *p, int splits) {
    int jobs = count_jobs(p, S::TOKENS), cols = p->k + MAX(p->heads - 1, 0) * p->x_head_step;
    CUtensorMap x = p->x_rows ? CUtensorMap{} : make_tensor_map(p->x, p->m, cols, p->x_stride, S::TOKENS);
    /* Blocks that stream many weights would finish long after the rest if they piled up on a processor. So
     * experts, whose small tiles leave gaps, take all places, and a large matrix leaves no room beside it. */
    int blocks = MIN(gpu->processors * (p->experts ? S::BLOCKS : 1), CEIL_DIV(p->n, S::ROWS) * jobs * splits);
    CHECK(blocks * S::ROWS * S::TOKENS <= SPLIT_FLOATS);
    int bytes = MAX(S::SHARED_BYTES, is_large(p) ? over_half_shared(gpu) : 0);
    launch(gpu, matmul_wgmma<S>, blocks, S::THREADS, bytes, *p, x, jobs, splits);
}
