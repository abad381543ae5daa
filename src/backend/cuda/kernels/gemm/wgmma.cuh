/* The tiled GEMM for Hopper. Blocks are persistent, and walk a list of output tiles. A producer fills a ring
 * of stages with TMA loads and bulk copies. Consumer warpgroups dequantize weights into registers and
 * multiply them with wgmma, dequantizing the next columns while the tensor cores work on these.
 *
 * Before the PDL wait the producer reads weights, and the runs if Gemm.runs_ready. */
#pragma once

#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/split_k.cuh"
#include "backend/cuda/kernels/gemm/wgmma_producer.cuh"

#if HOPPER_CODE
/* A lane's codes and scales for half a stage. */
template <typename S, int GROUPS> struct HalfStage {
    static constexpr int SPANS = S::L::SPANS / 2;
    using Offsets = ScaleOffsets<S::CODE, GROUPS>;
    Codes<S::CODE> codes;
    Scales<S::CODE> scales[SPANS];

    __device__ __forceinline__ void load(const uint8_t *piece, int codes_at, const Offsets &scale_offsets,
                                         int half) {
        codes.load(piece + codes_at + half * S::L::STRIP_BYTES / 2);
#pragma unroll
        for (int i = 0; i < SPANS; i++)
            scales[i] = scale_offsets.load(piece + S::L::CODE_BYTES, half * SPANS + i);
    }

    /* Starts a batch of steps, and returns once the batch before it is done. `x` is a descriptor. */
    __device__ __forceinline__ void multiply(int step, uint32_t x, float (&acc)[S::TILES][4]) const {
        uint32_t a[S::BATCH][4];
#pragma unroll
        for (int i = 0; i < S::BATCH; i++)
            codes.dequantize(step + i, scales[(step + i) / S::L::SPAN_STEPS], a[i]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < S::BATCH; i++) wgmma(acc, a[i], x + 2 * (step + i));
        wgmma_commit();
        wgmma_wait<1>();
    }
};

/* Multiplies `count` stages, the first of which is full. Each half of a stage is read while the half before
 * it is multiplied. GROUPS is the number of scales across a weight tile. */
template <typename S, int GROUPS>
DEVICE void main_loop(const uint8_t *shared, const TiledMatrix &format, int warp, int count, Ring<S> &ring,
                      float (&acc)[S::TILES][4]) {
    int lane = threadIdx.x % 32;
    int codes_at = keep_in_register(warp % 4 * S::L::STRIP_BYTES + lane * 16);
    typename HalfStage<S, GROUPS>::Offsets scale_offsets(format, warp % 4 * 8 + lane / 4, 0);
    shared += S::X_BYTES + warp / 4 * S::PIECE_BYTES;

    HalfStage<S, GROUPS> first, second;
    first.load(shared + ring.stage * S::STAGE_BYTES, codes_at, scale_offsets, 0);
    uint32_t previous_empty = 0; /* the mbarrier of the stage before, if there is one */
#pragma unroll 1
    for (; count > 0; count--) {
        uint32_t x = swizzled_descriptor(ring.address());
        /* BF16 is not dequantized into other registers, so the batch in flight is still reading `second`. */
        if (S::CODE == CODE_BF16) first.multiply(0, x, acc);
        second.load(shared + ring.stage * S::STAGE_BYTES, codes_at, scale_offsets, 1);
        /* Both halves have the same scales. Only a copy of the whole array lets nvcc drop the second loads.
         */
        if (GROUPS == 1) memcpy(&second.scales, &first.scales, sizeof first.scales);
        if (S::CODE != CODE_BF16) first.multiply(0, x, acc);
        /* That waited for the last batch of the stage before, so nothing reads its x any more. */
        ring.release_if(previous_empty, previous_empty);
        if (S::BATCH == 2) {
            first.multiply(2, x, acc);
            second.multiply(0, x + S::X_HALF_BYTES / 16, acc);
        }
        previous_empty = ring.empty();
        ring.advance();
        if (count > 1) {
            mbarrier_wait(ring.full(), ring.parity);
            first.load(shared + ring.stage * S::STAGE_BYTES, codes_at, scale_offsets, 0);
        }
        second.multiply(4 - S::BATCH, x + S::X_HALF_BYTES / 16, acc);
    }
    wgmma_wait<0>();
    fence_registers(acc);
    ring.release_if(true, previous_empty);
}

/* The same for stages of one half, of which there is an even number. They hold BF16, so no scales. */
template <typename S>
DEVICE void main_loop_of_halves(const uint8_t *shared, int warp, int count, Ring<S> &ring,
                                float (&acc)[S::TILES][4]) {
    using Half = HalfStage<S, S::L::SPANS>;
    int codes_at = keep_in_register(warp % 4 * S::STRIP_BYTES + threadIdx.x % 32 * 16);
    typename Half::Offsets scale_offsets({}, 0, 0);
    shared += S::X_BYTES + warp / 4 * S::PIECE_BYTES;

    Half halves[2];
    halves[0].load(shared + ring.stage * S::STAGE_BYTES, codes_at, scale_offsets, 0);
    uint32_t previous_empty = 0;
#pragma unroll 1
    for (; count > 0; count -= 2) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t x = swizzled_descriptor(ring.address());
            halves[i].multiply(0, x, acc);
            ring.release_if(previous_empty, previous_empty);
            previous_empty = ring.empty();
            ring.advance();
            if (count > 2 || i == 0) {
                mbarrier_wait(ring.full(), ring.parity);
                halves[1 - i].load(shared + ring.stage * S::STAGE_BYTES, codes_at, scale_offsets, 0);
            }
            halves[i].multiply(2, x, acc);
        }
    }
    wgmma_wait<0>();
    fence_registers(acc);
    ring.release_if(true, previous_empty);
}

/* A consumer warp's whole life. It has one strip of each output tile. */
template <typename S> DEVICE void consume(const Gemm &p, const uint8_t *shared, Ring<S> ring) {
    pdl_wait();
    pdl_launch_dependents(); /* for late_trigger; a second trigger does nothing */
    for (;;) {
        /* A tile's first stage brings its header. */
        mbarrier_wait(ring.full(), ring.parity);
        TileHeader header = *ring.header();
        int count = warp_uniform(header.stages);
        int warp = warp_uniform(threadIdx.x / 32);
        if (count == 0) return;

        float acc[1][S::TILES][4] = {};
        TiledMatrix format = {.group_shift = header.group_shift, .has_zeros = header.has_zeros};
        if constexpr (S::HALVES == 1)
            main_loop_of_halves(shared, warp, count, ring, acc[0]);
        else if (S::CODE == CODE_INT4 &&
                 warp_uniform(format.group_shift) == 7) /* one group across the tile */
            main_loop<S, 1>(shared, format, warp, count, ring, acc[0]);
        else
            main_loop<S, S::L::SPANS>(shared, format, warp, count, ring, acc[0]);

        /* Publish partial sums, or else do the fix-up and the epilogue. The partials of one warp and one rank
         * in the cluster are consecutive. */
        int own_partial =
            warp * gridDim.x + blockIdx.x % S::CLUSTER * gridDim.x / 2 + blockIdx.x / S::CLUSTER;
        int partials = warp_uniform(header.partials);
        if (partials < 0) {
            publish_partial_sums(p.split_k, own_partial, header.count, acc);
        } else {
            add_partial_sums(p, own_partial + 1, partials, header.count, acc);
            TokenTile token_tile = {
                .first = header.first, .count = header.count, .y_offset = header.y_offset};
            epilogue(p, token_tile, header.strip + warp / 4 * TILE_STRIPS + warp % 4, acc[0]);
        }
        __syncwarp();
    }
}
#endif

template <typename S>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_SM)
    wgmma_gemm(const Gemm p, const __grid_constant__ CUtensorMap x, int token_tiles, int splits) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t stages[];
    if (!p.late_trigger) pdl_launch_dependents();

    /* A full mbarrier counts the thread that loads weights, and any that gather x. An empty one counts the
     * consumer threads, and the peer's consumer warps. */
    Ring<S> ring = {.base = (uint32_t)warp_uniform(shared_address(stages))};
    if (threadIdx.x < S::STAGES) {
        Ring<S> own = {.base = ring.base, .stage = (int)threadIdx.x};
        mbarrier_init(own.full(), p.x_rows ? 1 + S::PRODUCER_THREADS : 1);
        mbarrier_init(own.empty(), (128 + 4 * (S::CLUSTER - 1)) * S::CONSUMER_WARPGROUPS);
        fence_proxy_async();
    }
    __syncthreads();                     /* the mbarriers are initialized */
    if (S::CLUSTER == 2) cluster_sync(); /* and the peer's too */

    if (warp_uniform(threadIdx.x / 128) == S::CONSUMER_WARPGROUPS) {
        /* The producer. */
        if constexpr (S::LARGE) setmaxnreg_dec<56>();
        if (p.likely_experts) prefetch_first_tile<S>(p, splits);
        wait_for_runs(p);
        TileScheduler scheduler(p, S::CLUSTER * S::ROWS, S::STAGE_COLS,
                                p.experts ? *p.used_runs : token_tiles, splits, S::CLUSTER);
        if (p.x_rows)
            produce_gathered(p, scheduler, ring);
        else if (warp_uniform(threadIdx.x) == S::CONSUMER_THREADS && elect_one())
            produce_contiguous(p, &x, scheduler, ring);
    } else {
        /* The consumers. */
        if constexpr (S::LARGE) setmaxnreg_inc<S::CONSUMER_WARPGROUPS == 2 ? 224 : 152>();
        consume(p, stages, ring);
    }
    /* The peer may still be arriving at this block's empty mbarriers. */
    if (S::CLUSTER == 2) cluster_sync();
#endif
}
