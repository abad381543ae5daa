/* The matrix kernel for Hopper. Blocks stay resident and walk a list of output tiles. One warpgroup feeds a
 * ring of stages with bulk copies; the others decode weights into registers and multiply them with wgmma,
 * decoding the next columns while the tensor cores work on these. */
#pragma once

#include "backend/cuda/kernels/wgmma_feed.cuh"

#if HOPPER_CODE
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
        ring.give_back_if(previous, previous);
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
    ring.give_back_if(true, previous);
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
            ring.give_back_if(previous, previous);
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
    ring.give_back_if(true, previous);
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

        int own_part = warp * gridDim.x + blockIdx.x % S::CLUSTER * gridDim.x / 2 + blockIdx.x / S::CLUSTER;
        int parts = uniform(task.parts);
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
    Ring<S> ring = {(uint32_t)uniform(shared_address(stages))};
    if (threadIdx.x < S::STAGES) {
        Ring<S> own = {ring.base, (int)threadIdx.x};
        barrier_init(own.full(), p.x_rows ? 1 + S::FEEDERS : 1);
        barrier_init(own.vacant(), (128 + 4 * (S::CLUSTER - 1)) * S::GROUPS);
        fence_for_async();
    }
    __syncthreads();
    if (S::CLUSTER == 2) sync_pair();
    if (uniform(threadIdx.x / 128) == S::GROUPS) {
        if constexpr (S::LARGE) yield_registers<56>();
        if (p.likely_experts) guess_first_tile<S>(p, splits);
        await_runs(p);
        Schedule schedule(p, S::CLUSTER * S::ROWS, S::STAGE_COLS, p.experts ? *p.used_runs : jobs, splits,
                          S::CLUSTER);
        if (p.x_rows)
            feed_picked(p, schedule, ring);
        else if (uniform(threadIdx.x) == 128 * S::GROUPS && elect_one())
            feed_in_order(p, &x, schedule, ring);
    } else {
        if constexpr (S::LARGE) take_registers<S::GROUPS == 2 ? 224 : 152>();
        multiply_tiles(p, stages, ring);
    }
    /* The partner may still be giving stages back. */
    if (S::CLUSTER == 2) sync_pair();
#endif
}

template <typename S> static void launch_wgmma(const Gpu *gpu, const Matmul *p, int splits) {
    int jobs = count_jobs(p, S::TOKENS), cols = p->k + MAX(p->heads - 1, 0) * p->x_head_step;
    CUtensorMap x =
        p->x_rows ? CUtensorMap{} : make_tensor_map(p->x, p->m, cols, p->x_stride, S::TOKENS / S::CLUSTER);
    /* Blocks that stream many weights would finish long after the rest if they piled up on a processor. So
     * experts, whose small tiles leave gaps, take all places, and a large matrix leaves no room beside it. */
    int places = gpu->processors * (p->experts ? S::BLOCKS : 1) / S::CLUSTER;
    int blocks = S::CLUSTER * MIN(places, CEIL_DIV(p->n, S::CLUSTER * S::ROWS) * jobs * splits);
    CHECK(blocks * S::ROWS * S::TOKENS <= SPLIT_FLOATS);
    bool large = !p->experts && (size_t)p->n * p->k * S::L::BITS / 8 > (size_t)40 << 20;
    int bytes = MAX(S::SHARED_BYTES, large ? over_half_shared(gpu) : 0);
    launch_clusters(gpu, matmul_wgmma<S>, blocks, S::CLUSTER, S::THREADS, bytes, *p, x, jobs, splits);
}
