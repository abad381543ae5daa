/* For Hopper. One producer thread loads a block's keys and values with TMA, and two consumer warpgroups take
 * 64 queries each. A warpgroup's softmax of one stage runs beside its product with the values of the stage
 * before. Nothing is read before the PDL wait. */
#include "backend/cuda/kernels/attention/contiguous_tile.cuh"
#include "backend/cuda/kernels/common/hopper.cuh"

/* Shared memory holds the queries, two buffers of keys, two of values, and then a full and an empty mbarrier
 * for each buffer and for the queries. Operands lie in pieces of 64 columns. */
template <int DIM_> struct ContiguousShape {
    static constexpr int DIM = DIM_;
    static constexpr int POSITIONS = contiguous_wgmma_positions(DIM);
    static constexpr int PIECES = DIM / 64;
    static constexpr int Q_PIECE_BYTES = CONTIGUOUS_QUERIES * 128;
    static constexpr int PIECE_BYTES = POSITIONS * 128;
    static constexpr int Q_BYTES = PIECES * Q_PIECE_BYTES;
    static constexpr int BUFFER_BYTES = PIECES * PIECE_BYTES;
    static constexpr int MBARRIERS_AT = Q_BYTES + 4 * BUFFER_BYTES;
    static_assert(MBARRIERS_AT + 5 * 16 == contiguous_wgmma_shared_bytes(DIM));
};

struct TensorMaps {
    CUtensorMap q, kv, rope_key;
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

template <typename S>
DEVICE void produce(const ContiguousAttention &p, const TensorMaps &maps, const ContiguousTile &tile,
                    uint32_t base) {
    int key_dim = S::DIM - (p.rope_key ? ROPE_KEY_DIM : 0);
    int col = tile.head / (p.heads / p.kv_heads) * (key_dim + S::DIM);
    auto copy = [&](Operand operand, int stage) {
        Buffer<S> buffer(base, operand, stage);
        mbarrier_wait_guarded(buffer.empty, buffer.parity ^ 1, p.guard);
        mbarrier_arrive_expect_tx(buffer.full, S::BUFFER_BYTES);
#pragma unroll
        for (int i = 0; i < S::PIECES; i++) {
            bool is_rope_key = operand == KEYS && 64 * i == key_dim;
            tma_load(buffer.address + i * S::PIECE_BYTES, is_rope_key ? &maps.rope_key : &maps.kv,
                     tile.begin + stage * S::POSITIONS, is_rope_key ? 0 : col + operand * key_dim + 64 * i,
                     buffer.full);
        }
    };

    /* The queries, and then the keys a stage ahead of the values, as the consumers use them. */
    mbarrier_arrive_expect_tx(queries_full<S>(base), S::Q_BYTES);
#pragma unroll
    for (int i = 0; i < S::PIECES; i++)
        tma_load(base + i * S::Q_PIECE_BYTES, &maps.q, tile.row, tile.head * S::DIM + 64 * i,
                 queries_full<S>(base));
    copy(KEYS, 0);
#pragma unroll 1
    for (int stage = 0; stage < tile.stages; stage++) {
        if (stage + 1 < tile.stages) copy(KEYS, stage + 1);
        copy(VALUES, stage);
    }

    /* Bound the consumers' waits: once they have released the last keys, only the last values are left. */
    Buffer<S> keys(base, KEYS, tile.stages - 1);
    Buffer<S> values(base, VALUES, tile.stages - 1);
    mbarrier_wait_guarded(keys.empty, keys.parity, p.guard);
    mbarrier_wait_guarded(values.full, values.parity, p.guard);
}

template <typename S> struct Consumer : ContiguousRows<S::DIM, S::POSITIONS> {
    using Rows = ContiguousRows<S::DIM, S::POSITIONS>;
    using Rows::p, Rows::acc, Rows::scores, Rows::softmax, Rows::tile;
    static constexpr int STEPS = S::POSITIONS / 16;
    uint32_t base;
    int warpgroup;
    uint32_t probabilities[STEPS]
                          [4]; /* A operands: `scores` is free for the next stage while these are in use */

    /* Issues scores = Q K^T. */
    __device__ __forceinline__ void start_scores(int stage) {
        Buffer<S> keys(base, KEYS, stage);
        uint32_t q = swizzled_descriptor(base + warpgroup * 64 * 128);
        uint32_t k = swizzled_descriptor(keys.address);
        mbarrier_wait(keys.full, keys.parity);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < S::DIM / 16; i++)
            wgmma(scores, q + i / 4 * S::Q_PIECE_BYTES / 16 + i % 4 * 2,
                  k + i / 4 * S::PIECE_BYTES / 16 + i % 4 * 2, i > 0);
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

    /* Once the stage's scores are done. */
    __device__ __forceinline__ void softmax_step(int stage) {
        fence_registers(scores);
        Buffer<S>(base, KEYS, stage).release();
        Rows::template mask_and_softmax<64>(stage, warpgroup);
    }

    /* Only while no wgmma reads the earlier ones. */
    __device__ __forceinline__ void pack_probabilities() {
#pragma unroll
        for (int i = 0; i < STEPS; i++) probabilities_operand(scores, i, probabilities[i]);
    }

    __device__ __forceinline__ void main_loop() {
        /* The first stage has no values before it. */
        mbarrier_wait(queries_full<S>(base), 0);
        start_scores(0);
        wgmma_wait<0>();
        softmax_step(0);
        pack_probabilities();

#pragma unroll 1
        for (int stage = 1; stage < tile.stages; stage++) {
            start_scores(stage);
            softmax.rescale(acc);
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
        start_values(tile.stages - 1);
        wgmma_wait<0>();
        fence_registers(acc);
    }
};
#endif

template <typename S>
static __global__ void __launch_bounds__(CONTIGUOUS_WGMMA_THREADS, 1)
    contiguous_wgmma(const __grid_constant__ ContiguousAttention p, const __grid_constant__ TensorMaps maps) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t operands[];
    pdl_launch_dependents();
    uint32_t base = shared_address(operands);
    if (threadIdx.x < 5) {
        mbarrier_init(base + S::MBARRIERS_AT + 16 * threadIdx.x, 1);
        mbarrier_init(base + S::MBARRIERS_AT + 16 * threadIdx.x + 8, CONTIGUOUS_QUERIES / 16);
        fence_proxy_async();
    }
    __syncthreads(); /* the mbarriers are initialized */
    pdl_wait();

    ContiguousTile tile(p, S::POSITIONS);
    int warpgroup = warp_uniform(threadIdx.x / 128);
    if (warpgroup == 2) {
        setmaxnreg_dec<24>();
        if (warp_uniform(threadIdx.x) == 256 && tile.stages && elect_one()) produce<S>(p, maps, tile, base);
    } else {
        setmaxnreg_inc<240>();
        Consumer<S> consumer = {{.p = p, .tile = tile}, base, warpgroup};
        if (tile.stages) consumer.main_loop();
        consumer.write(0);
        consumer.write(1);
    }
#endif
}

template <typename S> static void launch_shape(const Launch *launch, const ContiguousAttention *p) {
    int cols = p->kv_heads * (2 * S::DIM - (p->rope_key ? ROPE_KEY_DIM : 0));
    TensorMaps maps = {.q =
                           make_tensor_map(p->q, p->rows, p->heads * S::DIM, p->q_stride, CONTIGUOUS_QUERIES),
                       .kv = make_tensor_map(p->kv, p->count, cols, cols, S::POSITIONS)};
    if (p->rope_key)
        maps.rope_key =
            make_tensor_map(p->rope_key, p->count, ROPE_KEY_DIM, p->rope_key_stride, S::POSITIONS);
    launch_kernel<contiguous_wgmma<S>>(launch, *p, maps);
}

void launch_contiguous_wgmma(const Launch *launch, const ContiguousAttention *p) {
    if (p->dim == 128)
        launch_shape<ContiguousShape<128>>(launch, p);
    else
        launch_shape<ContiguousShape<256>>(launch, p);
}
