/* The main loop of attention on Hopper, for heads whose keys and values are equally wide. One producer thread
 * loads them with TMA, and two consumer warpgroups take 64 queries each. A warpgroup's softmax of one stage
 * runs beside its product with the values of the stage before. */
#pragma once

#include "backend/cuda/kernels/attention/softmax.cuh"
#include "backend/cuda/kernels/common/hopper.cuh"

/* Shared memory holds the queries, two buffers of keys, two of values, and then a full and an empty mbarrier
 * for each buffer and for the queries. Operands lie in pieces of 64 columns. */
template <int DIM_, int POSITIONS_> struct PipelineShape {
    static constexpr int DIM = DIM_;
    static constexpr int VALUE = DIM;
    static constexpr int POSITIONS = POSITIONS_;
    static constexpr int QUERIES = 128;
    static constexpr bool QUERIES_IN_REGISTERS =
        DIM <= 128; /* which spares shared memory a third of its reads */
    static constexpr int PIECES = DIM / 64;
    static constexpr int Q_PIECE_BYTES = QUERIES * 128;
    static constexpr int PIECE_BYTES = POSITIONS * 128;
    static constexpr int Q_BYTES = PIECES * Q_PIECE_BYTES;
    static constexpr int BUFFER_BYTES = PIECES * PIECE_BYTES;
    static constexpr int MBARRIERS_AT = Q_BYTES + 4 * BUFFER_BYTES;
    static constexpr int SHARED_BYTES = MBARRIERS_AT + 5 * 16;
};

#if HOPPER_CODE
enum Operand { KEYS, VALUES };

/* Where a stage's keys or values go. */
template <typename S> struct Buffer {
    uint32_t address;
    uint32_t full;  /* its phase ends when the TMA loads have landed */
    uint32_t empty; /* its phase ends when every consumer warp has called release */
    int parity;

    __device__ __forceinline__ Buffer(uint32_t base, Operand operand, int stage) {
        int index = 2 * operand + (stage & 1);
        address = base + S::Q_BYTES + index * S::BUFFER_BYTES;
        full = base + S::MBARRIERS_AT + 16 * index;
        empty = full + 8;
        parity = (stage >> 1) & 1;
    }
    __device__ __forceinline__ void release() const { mbarrier_arrive_if(threadIdx.x % 32 == 0, empty); }
};

template <typename S> DEVICE uint32_t queries_full(uint32_t base) { return base + S::MBARRIERS_AT + 4 * 16; }

/* The whole block calls it. So many `producers` arrive for each buffer. */
template <typename S> DEVICE void init_pipeline(uint32_t base, int producers = 1) {
    if (threadIdx.x < 5) {
        mbarrier_init(base + S::MBARRIERS_AT + 16 * threadIdx.x, producers);
        mbarrier_init(base + S::MBARRIERS_AT + 16 * threadIdx.x + 8, S::QUERIES / 16);
        fence_proxy_async();
    }
    __syncthreads(); /* the mbarriers are initialized */
}

/* Bounds the consumers' waits: once they have released the last keys, only the last values are left. */
template <typename S> DEVICE void watch_last_stage(uint32_t base, int stages, const SpinGuard &guard) {
    Buffer<S> keys(base, KEYS, stages - 1);
    Buffer<S> values(base, VALUES, stages - 1);
    mbarrier_wait_guarded(keys.empty, keys.parity, guard);
    mbarrier_wait_guarded(values.full, values.parity, guard);
}

/* The producer's main loop, for at least one stage. load(operand, stage, buffer) starts the TMA loads that
 * fill a buffer. Keys come a stage ahead of the values, as the consumers use them. */
template <typename S, typename Load>
DEVICE void produce_stages(uint32_t base, int stages, const SpinGuard &guard, Load load) {
    auto fill = [&](Operand operand, int stage) {
        Buffer<S> buffer(base, operand, stage);
        mbarrier_wait_guarded(buffer.empty, buffer.parity ^ 1, guard);
        mbarrier_arrive_expect_tx(buffer.full, S::BUFFER_BYTES);
        load(operand, stage, buffer);
    };
    fill(KEYS, 0);
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
        if (stage + 1 < stages) fill(KEYS, stage + 1);
        fill(VALUES, stage);
    }
    watch_last_stage<S>(base, stages, guard);
}

template <typename S> struct Consumer {
    static constexpr int STEPS = S::POSITIONS / 16;
    uint32_t base;
    int warpgroup;
    float score_scale;
    OnlineSoftmax softmax;
    float scores[S::POSITIONS / 8][4] = {};
    float acc[S::DIM / 8][4] = {};
    uint32_t q[S::QUERIES_IN_REGISTERS ? S::DIM / 16 : 1][4];
    uint32_t probabilities[STEPS][4]; /* A operands, which leave `scores` free for the next stage */

    /* For at least one stage, once the queries are in shared memory. mask(stage) masks `scores`. */
    template <typename Mask> __device__ __forceinline__ void main_loop(int stages, Mask mask) {
        auto softmax_step = [&](int stage) {
            fence_registers(scores);
            Buffer<S>(base, KEYS, stage).release();
            mask(stage);
            softmax.update(scores, score_scale * (float)M_LOG2E);
        };
        if constexpr (S::QUERIES_IN_REGISTERS)
            load_operands(q, base + threadIdx.x / 32 * 16 * 128, S::Q_PIECE_BYTES);

        /* The first stage has no values before it. */
        start_scores(0);
        wgmma_wait<0>();
        softmax_step(0);
        pack_probabilities();

#pragma unroll 1
        for (int stage = 1; stage < stages; stage++) {
            start_scores(stage);
            if (softmax.must_rescale()) softmax.rescale(acc);
            start_values(stage - 1);
            wgmma_wait<1>(); /* the scores */
            softmax_step(stage);
            fence_registers(scores);
            wgmma_wait<0>(); /* the values of the stage before */
            fence_registers(acc);
            fence_registers(scores);
            Buffer<S>(base, VALUES, stage - 1).release();
            pack_probabilities();
        }

        /* The last stage's values. */
        softmax.rescale(acc);
        start_values(stages - 1);
        wgmma_wait<0>();
        fence_registers(acc);
    }

    template <bool ADDS> __device__ __forceinline__ void issue_scores_step(int step, uint32_t keys) {
        keys += step / 4 * S::PIECE_BYTES / 16 + step % 4 * 2;
        if constexpr (S::QUERIES_IN_REGISTERS) {
            wgmma<false, ADDS>(scores, q[step], keys);
        } else {
            uint32_t queries = swizzled_descriptor(base + warpgroup * 64 * 128);
            wgmma<false, ADDS>(scores, queries + step / 4 * S::Q_PIECE_BYTES / 16 + step % 4 * 2, keys);
        }
    }

    /* Issues scores = Q K^T. */
    __device__ __forceinline__ void start_scores(int stage) {
        Buffer<S> keys(base, KEYS, stage);
        uint32_t k = swizzled_descriptor(keys.address);
        mbarrier_wait(keys.full, keys.parity);
        wgmma_fence();
        issue_scores_step<false>(0, k);
#pragma unroll
        for (int i = 1; i < S::DIM / 16; i++) issue_scores_step<true>(i, k);
        wgmma_commit();
    }

    /* Issues acc += P V. */
    __device__ __forceinline__ void start_values(int stage) {
        Buffer<S> values(base, VALUES, stage);
        uint32_t v = transposed_descriptor(values.address, S::PIECE_BYTES);
        mbarrier_wait(values.full, values.parity);
        fence_registers(acc);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEPS; i++) wgmma<true>(acc, probabilities[i], v + i * 16 * 128 / 16);
        wgmma_commit();
    }

    /* Only while no wgmma reads the earlier ones. */
    __device__ __forceinline__ void pack_probabilities() {
#pragma unroll
        for (int i = 0; i < STEPS; i++) accumulators_operand(scores, i, probabilities[i]);
    }
};
#endif
