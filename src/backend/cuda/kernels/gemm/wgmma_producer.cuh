/* The wgmma GEMM's producer: walks its block's share of the output tiles, and fills the ring with their
 * weights and tokens. */
#pragma once

#include "backend/cuda/kernels/gemm/wgmma_ring.cuh"
#include "backend/cuda/kernels/gemm/work.cuh"

/* Blocks take whole output tiles in turn while all get one. The tiles that are left go by stream-K: their
 * units, a column block of a tile each, are dealt out evenly, so that neighbouring blocks may share a tile. A
 * cluster counts as one block. */
struct TileScheduler {
    int block, blocks;
    int row_blocks, col_blocks, token_tiles;
    int stages_per_col_block;
    int whole_tiles, stream_k_units, stream_k_blocks;
    int tile;           /* the block's next whole tile */
    int unit, end_unit; /* its remaining stream-K units */

    struct Work {
        int row_block, token_tile;
        int begin, end; /* in stages */
        int partials;   /* as in TileHeader */
    };

    __device__ __forceinline__ TileScheduler(const Gemm &p, int rows, int stage_cols, int token_tile_count,
                                             int splits, int cluster) {
        block = blockIdx.x / cluster;
        blocks = gridDim.x / cluster;
        stages_per_col_block = TILE_COLS / stage_cols;
        row_blocks = CEIL_DIV(p.n, rows);
        col_blocks = CEIL_DIV(p.k, TILE_COLS);
        token_tiles = token_tile_count;
        int left = row_blocks * token_tiles % blocks;
        whole_tiles = row_blocks * token_tiles - left;
        stream_k_units = left * col_blocks;
        stream_k_blocks = max(1, min(blocks, left * min(splits, col_blocks)));
        tile = block;
        unit = first_unit(block);
        end_unit = first_unit(block + 1);
    }

    __device__ __forceinline__ int first_unit(int of_block) const {
        return stream_k_units * min(of_block, stream_k_blocks) / stream_k_blocks;
    }
    __device__ __forceinline__ int owner(int of_unit) const {
        return ((of_unit + 1) * stream_k_blocks - 1) / stream_k_units;
    }

    /* False once the block has no more work. */
    __device__ __forceinline__ bool next(Work &work) {
        int index = tile;
        if (tile < whole_tiles) {
            work.begin = 0;
            work.end = col_blocks;
            work.partials = 0;
            tile += blocks;
        } else if (unit < end_unit) {
            int left_over = unit / col_blocks;
            work.begin = unit % col_blocks;
            work.end = min(col_blocks, work.begin + end_unit - unit);
            /* Of the blocks that share a tile, the first comes to it last, so that one does the fix-up. */
            work.partials = work.begin ? -1 : owner(unit + col_blocks - 1) - block;
            index = whole_tiles + left_over;
            unit += work.end - work.begin;
        } else {
            return false;
        }
        work.begin *= stages_per_col_block;
        work.end *= stages_per_col_block;

        /* Bands of 8 token tiles keep the tiles in flight close to a square, whose inputs fit in L2. */
        int band = index / (8 * row_blocks);
        int within = index % (8 * row_blocks);
        int width = min(8, token_tiles - 8 * band);
        work.token_tile = 8 * band + within % width;
        work.row_block = within / width;
        return true;
    }
};

#if HOPPER_CODE
/* A work's row block is a whole cluster's. This is the block's own first, in the layout's tiles. */
template <typename S> DEVICE int first_row_block(const TileScheduler::Work &work) {
    return (work.row_block * S::CLUSTER + blockIdx.x % S::CLUSTER) * S::CONSUMER_WARPGROUPS;
}

/* Loads one tile's weights, stage by stage. One thread has under a microsecond for each, so all that can be
 * is worked out ahead. */
template <typename S> struct WeightLoader {
    TileHeader header;
    const uint8_t *from;
    size_t piece_step;
    uint64_t policy;
    int pieces, piece_bytes;
    int stage_bytes; /* that the full mbarrier expects, with those of x if TMA brings it */
    int loaded_stages = 0;

    __device__ __forceinline__ WeightLoader(const Gemm &p, const TokenTile &token_tile,
                                            const TileScheduler::Work &work) {
        const TiledMatrix &weights = token_tile.weights;
        int row_block = first_row_block<S>(work);
        header = {.stages = work.end - work.begin,
                  .strip = row_block * TILE_STRIPS,
                  .partials = work.partials,
                  .first = token_tile.first,
                  .count = token_tile.count,
                  .y_offset = token_tile.y_offset,
                  .group_shift = weights.group_shift,
                  .has_zeros = weights.has_zeros};
        piece_step = (size_t)CEIL_DIV(p.k, TILE_COLS) * weights.tile_bytes;
        from =
            weights.tiles + row_block * piece_step + (size_t)work.begin * S::HALVES / 2 * weights.tile_bytes;
        policy = weight_policy(p, S::TOKENS);
        pieces = max(0, min(S::CONSUMER_WARPGROUPS, CEIL_DIV(p.n, TILE_ROWS) - row_block));
        piece_bytes = S::HALVES == 2 ? weights.tile_bytes : S::PIECE_BYTES;
        stage_bytes = pieces * piece_bytes + (p.x_rows ? 0 : S::X_BYTES);
    }

    /* The stage must be empty. With a tile's first, the arrival also makes the header visible. */
    __device__ __forceinline__ void load(const Ring<S> &ring) const {
        constexpr int COPIES = S::HALVES == 2 ? 1 : TILE_STRIPS; /* the halves of strips lie apart */
        if (loaded_stages == 0) *ring.header() = header;
        mbarrier_arrive_expect_tx(ring.full(), stage_bytes);
#pragma unroll
        for (int i = 0; i < S::CONSUMER_WARPGROUPS; i++) {
#pragma unroll
            for (int j = 0; j < COPIES && i < pieces; j++)
                cp_async_bulk(ring.address() + S::X_BYTES + i * S::PIECE_BYTES + j * S::STRIP_BYTES,
                              from + i * piece_step + j * S::L::STRIP_BYTES, piece_bytes / COPIES,
                              ring.full(), policy);
        }
    }

    __device__ __forceinline__ void advance() {
        loaded_stages++;
        if (S::HALVES == 2)
            from += piece_bytes;
        else /* to the tile's second half, or from there to the next tile */
            from += loaded_stages % 2 ? S::STRIP_BYTES : S::L::CODE_BYTES - S::STRIP_BYTES;
    }
};

/* Sends the header that ends the consumers. */
template <typename S> DEVICE void produce_end(const Gemm &p, const Ring<S> &ring) {
    mbarrier_wait_guarded(ring.empty(), ring.parity ^ 1, p.guard);
    ring.header()->stages = 0;
    mbarrier_arrive_if(true, ring.full());
}

/* Bounds the consumers' waits. They release stages in order, and the last lies before the end's header. */
template <typename S> DEVICE void wait_for_consumers(const Gemm &p, Ring<S> end) {
    end.retreat();
    mbarrier_wait_guarded(end.empty(), end.parity, p.guard);
}

/* All producer threads call it, before the runs exist. */
template <typename S> DEVICE void prefetch_first_tile(const Gemm &p, int splits) {
    TileScheduler scheduler(p, S::CLUSTER * S::ROWS, TILE_COLS, p.likely_experts, splits, S::CLUSTER);
    TileScheduler::Work work;
    int piece = threadIdx.x - S::CONSUMER_THREADS;
    if (piece < S::CONSUMER_WARPGROUPS && scheduler.next(work))
        prefetch_expert(p, work.token_tile, first_row_block<S>(work) + piece, work.begin);
}

/* One thread calls it, where the rows of x lie in order and TMA can load them. */
template <typename S>
DEVICE void produce_contiguous(const Gemm &p, const CUtensorMap *x, TileScheduler scheduler, Ring<S> ring) {
    TileScheduler::Work work;
    for (bool first = true; scheduler.next(work); first = false) {
        TokenTile token_tile = find_token_tile(p, work.token_tile, S::TOKENS);
        if (token_tile.count == 0) continue;

        /* Prologue: the first tile's weights fill the ring, which is still empty, before the PDL wait. */
        int early_end = first && !must_wait_for_runs(p) ? min(work.end, work.begin + S::STAGES) : work.begin;
        WeightLoader<S> weights(p, token_tile, work);
        Ring<S> early = ring;
#pragma unroll 1
        for (int stage = work.begin; stage < early_end; stage++, early.advance()) {
            weights.load(early);
            weights.advance();
        }
        pdl_wait();

        /* Main loop: x for every stage, and weights for those that lack them. */
#pragma unroll 1
        for (int stage = work.begin; stage < work.end; stage++, ring.advance()) {
            if (stage >= early_end) {
                mbarrier_wait_guarded(ring.empty(), ring.parity ^ 1, p.guard);
                weights.load(ring);
                weights.advance();
            }
            int col = token_tile.x_offset + stage * S::STAGE_COLS;
            if constexpr (S::CLUSTER == 2) {
                int token = blockIdx.x % 2 * S::TOKENS / 2;
                tma_load_multicast(ring.address() + token * 128, x, token_tile.first + token, col,
                                   ring.full());
            } else {
                tma_load(ring.address(), x, token_tile.first, col, ring.full());
                tma_load(ring.address() + S::X_HALF_BYTES, x, token_tile.first, col + 64, ring.full());
            }
        }
    }
    produce_end(p, ring);
    wait_for_consumers(p, ring);
}

/* All producer threads call it, where rows are gathered through x_rows, which TMA cannot do. Eight threads
 * copy 64 columns of a token with cp.async, in TMA's swizzle. Every thread arrives at the full mbarrier. */
template <typename S> DEVICE void produce_gathered(const Gemm &p, TileScheduler scheduler, Ring<S> ring) {
    constexpr int TOKEN_STEP = S::PRODUCER_THREADS / 8;
    constexpr int COUNT = CEIL_DIV(S::TOKENS, TOKEN_STEP); /* tokens of a thread */
    int producer = threadIdx.x - S::CONSUMER_THREADS;
    int chunk = producer % 8;
    bool first_warp = warp_uniform(producer) == 0;
    int own_offset = producer / 8 * 128 + (chunk ^ (producer / 8 % 8)) * 16;
    pdl_wait();
    for (TileScheduler::Work work; scheduler.next(work);) {
        TokenTile token_tile = find_token_tile(p, work.token_tile, S::TOKENS);
        if (token_tile.count == 0) continue;
        WeightLoader<S> weights(p, token_tile, work);
        int rows[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int token = producer / 8 + i * TOKEN_STEP;
            rows[i] = token < token_tile.count ? p.x_rows[token_tile.first + token] : -1;
        }
        for (int stage = work.begin; stage < work.end; stage++, ring.advance()) {
            mbarrier_wait_guarded(ring.empty(), ring.parity ^ 1, p.guard);
            if (first_warp && elect_one()) weights.load(ring);
            weights.advance();
#pragma unroll
            for (int half = 0; half < S::HALVES; half++) {
                int col = stage * S::STAGE_COLS + half * 64 + chunk * 8;
                const Bf16 *from = p.x + (col < p.k ? col : 0);
                uint32_t to = ring.address() + half * S::X_HALF_BYTES + own_offset;
#pragma unroll
                for (int i = 0; i < COUNT; i++) {
                    /* Addresses worked out ahead would not fit in a producer's registers. */
                    asm volatile("" : "+r"(rows[i]));
                    if (rows[i] >= 0)
                        cp_async((to ^ (i * TOKEN_STEP % 8 * 16)) + i * TOKEN_STEP * 128,
                                 from + (size_t)rows[i] * p.x_stride, col < p.k);
                }
            }
            cp_async_mbarrier_arrive(ring.full());
        }
    }

    /* The last header's mbarrier needs every thread's arrival too, and no thread may exit with copies in
     * flight. */
    if (producer == 0) produce_end(p, ring);
    mbarrier_wait_guarded(ring.empty(), ring.parity ^ 1, p.guard);
    cp_async_mbarrier_arrive(ring.full());
    cp_async_commit();
    cp_async_wait<0>();
    if (producer == 0) wait_for_consumers(p, ring);
}
#endif
