/* For GPUs without wgmma, and heads of 256: expanded latents need under half the arithmetic of absorbed ones.
 * Each warp keeps 16 queries and their results in registers, which leaves shared memory to three stages. */
#include "backend/cuda/kernels/attention/contiguous_tile.cuh"
#include "backend/cuda/kernels/attention/paged_prefill.cuh"

constexpr int STAGES = 3;
using S = PrefillShape<256, CONTIGUOUS_QUERIES, CONTIGUOUS_QUERIES / 16, 1, 32, STAGES>;
static_assert(S::RING_BYTES == CONTIGUOUS_MMA_SHARED_BYTES && S::THREADS == CONTIGUOUS_MMA_THREADS &&
              S::THREADS == 8 * S::POSITIONS);

/* Eight threads take a position. Those past the segment become zeros. */
DEVICE void copy_stage(const ContiguousAttention &p, const ContiguousTile &tile, int stage, uint32_t base) {
    int row = threadIdx.x / 8;
    int dim = threadIdx.x % 8 * 8;
    int position = tile.begin + stage * S::POSITIONS + row;
    int key_dim = S::KEY - (p.rope_key ? ROPE_KEY_DIM : 0);
    bool valid = position < p.count;
    size_t index = valid ? position : 0;
    const Bf16 *key =
        p.kv + (index * p.kv_heads + tile.head / (p.heads / p.kv_heads)) * (key_dim + S::VALUE) + dim;
    const Bf16 *key_end =
        p.rope_key ? p.rope_key + index * p.rope_key_stride + dim : key + S::KEY - ROPE_KEY_DIM;
    uint32_t to =
        base + stage % STAGES * S::STAGE_BYTES + row * S::ROW_BYTES + ((threadIdx.x % 8) ^ (row % 8)) * 16;
    if (stage < tile.stages) {
#pragma unroll
        for (int col = 0; col < S::KEY; col += 64) {
            cp_async(to + 2 * col, col < S::KEY - ROPE_KEY_DIM ? key + col : key_end, valid);
            cp_async(to + 2 * (S::KEY + col), key + key_dim + col, valid);
        }
    }
    cp_async_commit();
}

static __global__ void __launch_bounds__(S::THREADS, 1)
    contiguous_mma(const __grid_constant__ ContiguousAttention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    pdl_launch_and_wait();

    /* Prologue: start the ring, and load the queries as A operands. */
    uint32_t base = shared_address(shared);
    uint32_t q[1][S::KEY_STEPS][4];
    ContiguousTile tile(p, S::POSITIONS);

    for (int stage = 0; stage < STAGES - 1; stage++) copy_stage(p, tile, stage, base);
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const Bf16 *query =
            p.q + (size_t)min(tile.own_row() + 8 * which, p.rows - 1) * p.q_stride + tile.head * S::KEY;
#pragma unroll
        for (int i = 0; i < 2 * S::KEY_STEPS; i++)
            q[0][i / 2][i % 2 * 2 + which] = ((const uint32_t *)query)[4 * i + threadIdx.x % 4];
    }

    /* Main loop. */
    OnlineSoftmax softmax;
    float acc[1][S::VALUE_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < tile.stages; stage++) {
        uint32_t records = base + stage % STAGES * S::STAGE_BYTES;

        cp_async_wait<STAGES - 2>();
        __syncthreads(); /* every thread's copies have landed, and no warp still reads the stage before */
        copy_stage(p, tile, stage + STAGES - 1, base);
        float scores[1][S::SCORE_TILES][4] = {};
        compute_scores<S>(records, q, scores);
        tile.mask<16>(p, stage, threadIdx.x / 32, scores[0]);
        softmax.update(scores[0], p.score_scale * (float)M_LOG2E);
        softmax.rescale(acc[0]);
        accumulate_values<S>(records, scores, acc);
    }

    tile.write(p, softmax, acc[0]);
}

void launch_contiguous_mma(const Launch *launch, const ContiguousAttention *p) {
    launch_kernel<contiguous_mma>(launch, *p);
}
