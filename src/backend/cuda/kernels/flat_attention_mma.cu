/* For GPUs without wgmma, and heads of 256: expanded latents need under half the arithmetic of absorbed ones.
 * Each warp keeps 16 queries and their results in registers, which leaves shared memory to three stages. */
#include "backend/cuda/kernels/attention_prefill.cuh"
#include "backend/cuda/kernels/flat_tile.cuh"

using S = PrefillShape<256, 256, FLAT_QUERIES / 16, 1, 32>;
constexpr int STAGES = 3;
static_assert(STAGES * S::STAGE_BYTES <= PORTABLE_SHARED_BYTES && S::THREADS == 8 * S::POSITIONS);

/* Eight threads take a position. Those past the stretch become zeros. */
DEVICE void copy_stage(const FlatAttention &p, const FlatTile &tile, int stage, uint32_t base) {
    int row = threadIdx.x / 8, dim = threadIdx.x % 8 * 8, position = tile.begin + stage * S::POSITIONS + row;
    int key_dim = S::KEY - (p.common_key ? COMMON_KEY_DIM : 0);
    bool real = position < p.count;
    size_t index = real ? position : 0;
    const Bf16 *key =
        p.kv + (index * p.kv_heads + tile.head / (p.heads / p.kv_heads)) * (key_dim + S::VALUE) + dim;
    const Bf16 *key_end =
        p.common_key ? p.common_key + index * p.common_stride + dim : key + S::KEY - COMMON_KEY_DIM;
    uint32_t to =
        base + stage % STAGES * S::STAGE_BYTES + row * S::ROW_BYTES + (threadIdx.x % 8 ^ row % 8) * 16;
    if (stage < tile.stages) {
#pragma unroll
        for (int col = 0; col < S::KEY; col += 64) {
            copy_async(to + 2 * col, col < S::KEY - COMMON_KEY_DIM ? key + col : key_end, real);
            copy_async(to + 2 * (S::KEY + col), key + key_dim + col, real);
        }
    }
    commit_copies();
}

static __global__ __launch_bounds__(S::THREADS,
                                    1) void attend_flat_mma(const __grid_constant__ FlatAttention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    enter_kernel();
    uint32_t base = shared_address(shared), q[S::KEY_STEPS][4];
    FlatTile tile(p, S::POSITIONS);
    FlatRows<S::VALUE, S::POSITIONS> rows = {p, tile};
    for (int stage = 0; stage < STAGES - 1; stage++) copy_stage(p, tile, stage, base);
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const Bf16 *query =
            p.q + (size_t)min(rows.row + 8 * which, p.rows - 1) * p.q_stride + tile.head * S::KEY;
#pragma unroll
        for (int i = 0; i < 2 * S::KEY_STEPS; i++)
            q[i / 2][i % 2 * 2 + which] = ((const uint32_t *)query)[4 * i + threadIdx.x % 4];
    }
#pragma unroll 1
    for (int stage = 0; stage < tile.stages; stage++) {
        uint32_t records = base + stage % STAGES * S::STAGE_BYTES;
        await_copies<STAGES - 2>();
        __syncthreads();
        copy_stage(p, tile, stage + STAGES - 1, base);
#pragma unroll
        for (int i = 0; i < 4 * S::SCORE_TILES; i++) rows.scores[i / 4][i % 4] = 0;
        score<S>(records, nullptr, q, rows.scores);
        rows.weigh_scores<16>(stage, threadIdx.x / 32);
        rows.softmax.fade(rows.results);
        add_values<S>(records, rows.scores, rows.results);
    }
    rows.write(0), rows.write(1);
}

void launch_flat_attention_mma(const Gpu *gpu, const FlatAttention *p) {
    launch(gpu, attend_flat_mma, flat_grid(p), S::THREADS, STAGES * S::STAGE_BYTES, *p);
}
