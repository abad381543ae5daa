/* For Hopper. One thread feeds a block keys and values, and two warpgroups take 64 queries each. A
 * warpgroup's softmax of one stage runs beside its product with the values of the stage before. */
#include "backend/cuda/kernels/flat_tile.cuh"
#include "backend/cuda/kernels/hopper.cuh"

constexpr int THREADS = 384;

/* Operands lie in shared memory in pieces of 64 columns. */
template <int DIM_, int POSITIONS_> struct FlatShape {
    static constexpr int DIM = DIM_, POSITIONS = POSITIONS_, PIECES = DIM / 64;
    static constexpr int Q_PIECE_BYTES = FLAT_QUERIES * 128, PIECE_BYTES = POSITIONS * 128;
    static constexpr int Q_BYTES = PIECES * Q_PIECE_BYTES, SLOT_BYTES = PIECES * PIECE_BYTES;
    static constexpr int BARRIERS_AT = Q_BYTES + 4 * SLOT_BYTES, SHARED_BYTES = BARRIERS_AT + 5 * 16;
};

struct Maps {
    CUtensorMap q, kv, common_key;
};

#if HOPPER_CODE
enum Operand { KEYS, VALUES };

/* Keys and values have two slots each, with barriers as in the matrix kernel's ring. */
template <typename S> struct Slot {
    uint32_t bytes, full, vacant;
    int parity;

    __device__ __forceinline__ Slot(uint32_t base, Operand operand, int stage) {
        int index = 2 * operand + (stage & 1);
        bytes = base + S::Q_BYTES + index * S::SLOT_BYTES, full = base + S::BARRIERS_AT + 16 * index;
        vacant = full + 8, parity = stage >> 1 & 1;
    }
    __device__ __forceinline__ void release() const { barrier_arrive_if(threadIdx.x % 32 == 0, vacant); }
};

template <typename S> DEVICE uint32_t queries_full(uint32_t base) { return base + S::BARRIERS_AT + 4 * 16; }

template <typename S>
DEVICE void feed(const FlatAttention &p, const Maps &maps, const FlatTile &tile, uint32_t base) {
    int key_dim = S::DIM - (p.common_key ? COMMON_KEY_DIM : 0);
    int col = tile.head / (p.heads / p.kv_heads) * (key_dim + S::DIM);
    auto copy = [&](Operand operand, int stage) {
        Slot<S> slot(base, operand, stage);
        barrier_wait(slot.vacant, slot.parity ^ 1);
        barrier_expect(slot.full, S::SLOT_BYTES);
#pragma unroll
        for (int i = 0; i < S::PIECES; i++) {
            bool common = operand == KEYS && 64 * i == key_dim;
            copy_box(slot.bytes + i * S::PIECE_BYTES, common ? &maps.common_key : &maps.kv,
                     tile.begin + stage * S::POSITIONS, common ? 0 : col + operand * key_dim + 64 * i,
                     slot.full);
        }
    };
    barrier_expect(queries_full<S>(base), S::Q_BYTES);
#pragma unroll
    for (int i = 0; i < S::PIECES; i++)
        copy_box(base + i * S::Q_PIECE_BYTES, &maps.q, tile.row, tile.head * S::DIM + 64 * i,
                 queries_full<S>(base));
    copy(KEYS, 0);
#pragma unroll 1
    for (int stage = 0; stage < tile.stages; stage++) {
        if (stage + 1 < tile.stages) copy(KEYS, stage + 1);
        copy(VALUES, stage);
    }
}

template <typename S> struct Attender : FlatRows<S::DIM, S::POSITIONS> {
    using Rows = FlatRows<S::DIM, S::POSITIONS>;
    using Rows::results, Rows::scores, Rows::softmax, Rows::tile;
    static constexpr int STEPS = S::POSITIONS / 16;
    uint32_t base;
    int group;
    uint32_t weights[STEPS][4];

    __device__ __forceinline__ void start_scores(int stage) {
        Slot<S> keys(base, KEYS, stage);
        uint32_t q = swizzled_operand(base + group * 64 * 128), k = swizzled_operand(keys.bytes);
        barrier_wait(keys.full, keys.parity);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < S::DIM / 16; i++)
            wgmma(scores, q + i / 4 * S::Q_PIECE_BYTES / 16 + i % 4 * 2,
                  k + i / 4 * S::PIECE_BYTES / 16 + i % 4 * 2, i > 0);
        wgmma_commit();
    }

    __device__ __forceinline__ void start_values(int stage) {
        Slot<S> values(base, VALUES, stage);
        uint32_t v = transposed_operand(values.bytes, S::PIECE_BYTES);
        barrier_wait(values.full, values.parity);
        pin(results);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < STEPS; i++) wgmma<true>(results, weights[i], v + i * 16 * 128 / 16);
        wgmma_commit();
    }

    __device__ __forceinline__ void weigh(int stage) {
        pin(scores);
        Slot<S>(base, KEYS, stage).release();
        Rows::template weigh_scores<64>(stage, group);
    }

    __device__ __forceinline__ void keep_weights() {
#pragma unroll
        for (int i = 0; i < STEPS; i++) weights_operand(scores, i, weights[i]);
    }

    __device__ __forceinline__ void attend() {
        barrier_wait(queries_full<S>(base), 0);
        start_scores(0);
        wgmma_wait<0>();
        weigh(0);
        keep_weights();
#pragma unroll 1
        for (int stage = 1; stage < tile.stages; stage++) {
            start_scores(stage);
            softmax.fade(results);
            start_values(stage - 1);
            wgmma_wait<1>();
            weigh(stage);
            pin(scores);
            wgmma_wait<0>();
            pin(results), pin(scores);
            Slot<S>(base, VALUES, stage - 1).release();
            keep_weights();
        }
        softmax.fade(results);
        start_values(tile.stages - 1);
        wgmma_wait<0>();
        pin(results);
    }
};
#endif

template <typename S>
static __global__ __launch_bounds__(THREADS, 1) void attend_flat(const __grid_constant__ FlatAttention p,
                                                                 const __grid_constant__ Maps maps) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t operands[];
    release_successor();
    uint32_t base = shared_address(operands);
    if (threadIdx.x < 5) {
        barrier_init(base + S::BARRIERS_AT + 16 * threadIdx.x, 1);
        barrier_init(base + S::BARRIERS_AT + 16 * threadIdx.x + 8, FLAT_QUERIES / 16);
        fence_for_async();
    }
    __syncthreads();
    await_inputs();
    FlatTile tile(p, S::POSITIONS);
    int group = uniform(threadIdx.x / 128);
    if (group == 2) {
        yield_registers<24>();
        if (uniform(threadIdx.x) == 256 && tile.stages && elect_one()) feed<S>(p, maps, tile, base);
    } else {
        take_registers<240>();
        Attender<S> attender = {{p, tile}, base, group};
        if (tile.stages) attender.attend();
        attender.write(0), attender.write(1);
    }
#endif
}

template <typename S> static void launch_shape(const Gpu *gpu, const FlatAttention *p) {
    int cols = p->kv_heads * (2 * S::DIM - (p->common_key ? COMMON_KEY_DIM : 0));
    Maps maps = {make_tensor_map(p->q, p->rows, p->heads * S::DIM, p->q_stride, FLAT_QUERIES),
                 make_tensor_map(p->kv, p->count, cols, cols, S::POSITIONS)};
    if (p->common_key)
        maps.common_key =
            make_tensor_map(p->common_key, p->count, COMMON_KEY_DIM, p->common_stride, S::POSITIONS);
    launch(gpu, attend_flat<S>, flat_grid(p), THREADS, S::SHARED_BYTES, *p, maps);
}

bool has_flat_attention(const Gpu *gpu, int dim) { return dim == 256 || (gpu->wgmma && dim == 128); }

void launch_flat_attention(const Gpu *gpu, const FlatAttention *p) {
    if (!gpu->wgmma) return launch_flat_attention_mma(gpu, p);
    (p->dim == 128 ? launch_shape<FlatShape<128, 128>> : launch_shape<FlatShape<256, 80>>)(gpu, p);
}
