/* ContiguousAttention for Hopper. Nothing is read before the PDL wait. */
#include "backend/cuda/kernels/attention/contiguous_tile.cuh"
#include "backend/cuda/kernels/attention/wgmma_pipeline.cuh"

template <int DIM> using ContiguousShape = PipelineShape<DIM, contiguous_wgmma_positions(DIM)>;

struct TensorMaps {
    CUtensorMap q, kv, rope_key;
};

#if HOPPER_CODE
template <typename S>
DEVICE void produce(const ContiguousAttention &p, const TensorMaps &maps, const ContiguousTile &tile,
                    uint32_t base) {
    int key_dim = S::DIM - (p.rope_key ? ROPE_KEY_DIM : 0);
    int col = tile.head / (p.heads / p.kv_heads) * (key_dim + S::DIM);
    mbarrier_arrive_expect_tx(queries_full<S>(base), S::Q_BYTES);
#pragma unroll
    for (int i = 0; i < S::PIECES; i++)
        tma_load(base + i * S::Q_PIECE_BYTES, &maps.q, tile.row, tile.head * S::DIM + 64 * i,
                 queries_full<S>(base));
    produce_stages<S>(base, tile.stages, p.guard, [&](Operand operand, int stage, const Buffer<S> &buffer) {
#pragma unroll
        for (int i = 0; i < S::PIECES; i++) {
            bool is_rope_key = operand == KEYS && 64 * i == key_dim;
            tma_load(buffer.address + i * S::PIECE_BYTES, is_rope_key ? &maps.rope_key : &maps.kv,
                     tile.begin + stage * S::POSITIONS, is_rope_key ? 0 : col + operand * key_dim + 64 * i,
                     buffer.full);
        }
    });
}
#endif

template <typename S>
static __global__ void __launch_bounds__(CONTIGUOUS_WGMMA_THREADS, 1)
    contiguous_wgmma(const __grid_constant__ ContiguousAttention p, const __grid_constant__ TensorMaps maps) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t operands[];
    pdl_launch_dependents();
    uint32_t base = shared_address(operands);
    init_pipeline<S>(base);
    pdl_wait();

    ContiguousTile tile(p, S::POSITIONS);
    int warpgroup = warp_uniform(threadIdx.x / 128);
    if (warpgroup == 2) {
        setmaxnreg_dec<24>();
        if (warp_uniform(threadIdx.x) == 256 && tile.stages && elect_one()) produce<S>(p, maps, tile, base);
    } else {
        setmaxnreg_inc<240>();
        Consumer<S> consumer = {.base = base, .warpgroup = warpgroup, .score_scale = p.score_scale};
        if (tile.stages) {
            mbarrier_wait(queries_full<S>(base), 0);
            consumer.main_loop(tile.stages,
                               [&](int stage) { tile.mask<64>(p, stage, warpgroup, consumer.scores); });
        }
        tile.write(p, consumer.softmax, consumer.acc);
    }
#endif
}

template <typename S> static void launch_shape(const Launch *launch, const ContiguousAttention *p) {
    static_assert(S::SHARED_BYTES == contiguous_wgmma_shared_bytes(S::DIM));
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
