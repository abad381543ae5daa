/* The wgmma kernel's feeder: walks its block's share of the tiles, and fills the ring with their weights and
 * tokens. */
#pragma once

#include "backend/cuda/kernels/matmul_tile.cuh"
#include "backend/cuda/kernels/wgmma_ring.cuh"

/* Blocks take whole output tiles in turn while all get one. The column blocks of the tiles that are left are
 * dealt out evenly, so that a tile may be shared by neighbouring blocks. A cluster counts as one block. */
struct Schedule {
    int block, blocks, row_blocks, col_blocks, jobs, stages_a_block;
    int whole_tiles, shared_units, sharers;
    int tile, unit, end_unit;

    struct Work {
        int row_block, job, begin, end, parts; /* `begin` and `end` count stages */
    };

    __device__ __forceinline__ Schedule(const Matmul &p, int rows, int stage_cols, int job_count, int splits,
                                        int cluster) {
        block = blockIdx.x / cluster, blocks = gridDim.x / cluster;
        stages_a_block = TILE_COLS / stage_cols;
        row_blocks = CEIL_DIV(p.n, rows), col_blocks = CEIL_DIV(p.k, TILE_COLS), jobs = job_count;
        int left = row_blocks * jobs % blocks;
        whole_tiles = row_blocks * jobs - left;
        shared_units = left * col_blocks;
        sharers = max(1, min(blocks, left * min(splits, col_blocks)));
        tile = block;
        unit = first_unit(block), end_unit = first_unit(block + 1);
    }

    __device__ __forceinline__ int first_unit(int of_block) const {
        return shared_units * min(of_block, sharers) / sharers;
    }
    __device__ __forceinline__ int owner(int of_unit) const {
        return ((of_unit + 1) * sharers - 1) / shared_units;
    }

    __device__ __forceinline__ bool next(Work &work) {
        int index = tile;
        if (tile < whole_tiles) {
            work.begin = 0, work.end = col_blocks, work.parts = 0;
            tile += blocks;
        } else if (unit < end_unit) {
            int left_over = unit / col_blocks;
            work.begin = unit % col_blocks, work.end = min(col_blocks, work.begin + end_unit - unit);
            /* Of the blocks that share a tile, the first comes to it last, so that one takes the others'
             * sums. */
            work.parts = work.begin ? -1 : owner(unit + col_blocks - 1) - block;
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
/* A work's row block is a whole cluster's. This is the block's own first, in the layout's tiles. */
template <typename S> DEVICE int first_row_block(const Schedule::Work &work) {
    return (work.row_block * S::CLUSTER + blockIdx.x % S::CLUSTER) * S::HIGH;
}

/* Feeds one tile's weights, stage by stage. One thread has under a microsecond for each, so all that can be
 * is worked out ahead. */
template <typename S> struct WeightFeed {
    Task task;
    const uint8_t *from;
    size_t piece_step;
    uint64_t policy;
    int pieces, piece_bytes, stage_bytes, fed = 0;

    __device__ __forceinline__ WeightFeed(const Matmul &p, const Job &job, const Schedule::Work &work) {
        const Packed &weights = job.weights;
        int row_block = first_row_block<S>(work);
        task = {work.end - work.begin, row_block * TILE_STRIPS, work.parts,       job.first, job.count,
                job.y_offset,          weights.group_shift,     weights.has_zeros};
        piece_step = (size_t)CEIL_DIV(p.k, TILE_COLS) * weights.tile_bytes;
        from =
            weights.tiles + row_block * piece_step + (size_t)work.begin * S::HALVES / 2 * weights.tile_bytes;
        policy = weight_policy(p, S::TOKENS);
        pieces = max(0, min(S::HIGH, CEIL_DIV(p.n, TILE_ROWS) - row_block));
        piece_bytes = S::HALVES == 2 ? weights.tile_bytes : S::PIECE_BYTES;
        stage_bytes = pieces * piece_bytes + (p.x_rows ? 0 : S::X_BYTES);
    }

    __device__ __forceinline__ void feed(const Ring<S> &ring) const {
        constexpr int COPIES = S::HALVES == 2 ? 1 : TILE_STRIPS; /* the halves of strips lie apart */
        if (fed == 0) *ring.task() = task;
        barrier_expect(ring.full(), stage_bytes);
#pragma unroll
        for (int i = 0; i < S::HIGH; i++) {
#pragma unroll
            for (int j = 0; j < COPIES && i < pieces; j++)
                copy_bulk(ring.bytes() + S::X_BYTES + i * S::PIECE_BYTES + j * S::STRIP_BYTES,
                          from + i * piece_step + j * S::L::STRIP_BYTES, piece_bytes / COPIES, ring.full(),
                          policy);
        }
    }

    __device__ __forceinline__ void advance() {
        fed++;
        from += S::HALVES == 2 ? piece_bytes : fed % 2 ? S::STRIP_BYTES : S::L::CODE_BYTES - S::STRIP_BYTES;
    }
};

template <typename S> DEVICE void feed_end(const Ring<S> &ring) {
    barrier_wait(ring.vacant(), ring.parity ^ 1);
    ring.task()->stages = 0;
    barrier_arrive_if(true, ring.full());
}

/* All feeders, before the runs exist. */
template <typename S> DEVICE void guess_first_tile(const Matmul &p, int splits) {
    Schedule schedule(p, S::CLUSTER * S::ROWS, TILE_COLS, p.likely_experts, splits, S::CLUSTER);
    Schedule::Work work;
    int piece = threadIdx.x - 128 * S::GROUPS;
    if (piece < S::HIGH && schedule.next(work))
        prefetch_expert(p, work.job, first_row_block<S>(work) + piece, work.begin);
}

/* One thread, for rows of x that lie in order. */
template <typename S>
DEVICE void feed_in_order(const Matmul &p, const CUtensorMap *x, Schedule schedule, Ring<S> ring) {
    Schedule::Work work;
    for (bool first = true; schedule.next(work); first = false) {
        Job job = find_job(p, work.job, S::TOKENS);
        if (job.count == 0) continue;
        int ahead = first && !must_await_runs(p) ? min(work.end, work.begin + S::STAGES) : work.begin;
        WeightFeed<S> weights(p, job, work);
        Ring<S> early = ring;
#pragma unroll 1
        for (int stage = work.begin; stage < ahead; stage++, early.advance())
            weights.feed(early), weights.advance();
        await_inputs();
#pragma unroll 1
        for (int stage = work.begin; stage < work.end; stage++, ring.advance()) {
            if (stage >= ahead) {
                barrier_wait(ring.vacant(), ring.parity ^ 1);
                weights.feed(ring), weights.advance();
            }
            int col = job.x_offset + stage * S::STAGE_COLS;
            if constexpr (S::CLUSTER == 2) {
                int token = blockIdx.x % 2 * S::TOKENS / 2;
                copy_box_to_pair(ring.bytes() + token * 128, x, job.first + token, col, ring.full());
            } else {
                copy_box(ring.bytes(), x, job.first, col, ring.full());
                copy_box(ring.bytes() + S::X_HALF_BYTES, x, job.first, col + 64, ring.full());
            }
        }
    }
    feed_end(ring);
}

/* All feeders, for rows that are picked through x_rows, which the copy engine cannot do. */
template <typename S> DEVICE void feed_picked(const Matmul &p, Schedule schedule, Ring<S> ring) {
    constexpr int TOKEN_STEP = S::FEEDERS / 8, COUNT = CEIL_DIV(S::TOKENS, TOKEN_STEP);
    int feeder = threadIdx.x - 128 * S::GROUPS, chunk = feeder % 8;
    bool first_warp = uniform(feeder) == 0;
    int own_place = feeder / 8 * 128 + (chunk ^ feeder / 8 % 8) * 16;
    await_inputs();
    for (Schedule::Work work; schedule.next(work);) {
        Job job = find_job(p, work.job, S::TOKENS);
        if (job.count == 0) continue;
        WeightFeed<S> weights(p, job, work);
        int rows[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int token = feeder / 8 + i * TOKEN_STEP;
            rows[i] = token < job.count ? p.x_rows[job.first + token] : -1;
        }
        for (int stage = work.begin; stage < work.end; stage++, ring.advance()) {
            barrier_wait(ring.vacant(), ring.parity ^ 1);
            if (first_warp && elect_one()) weights.feed(ring);
            weights.advance();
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
#endif
