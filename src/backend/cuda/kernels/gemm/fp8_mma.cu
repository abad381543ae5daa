/* The FP8 GEMM on mma.sync, from sm_89 on. Weights and tokens pass through a cp.async ring. A warp takes two
 * strips and half of the tokens. It reads nothing before the PDL wait. */
#include "backend/cuda/kernels/gemm/fp8_operands.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
#define FP8_CODE 1
#else
#define FP8_CODE 0
#endif

#if FP8_CODE
constexpr int STRIPS = 2;
constexpr int ROW_WARPS = FP8_TILE_ROWS / (STRIPS * STRIP_ROWS);
constexpr int WARP_TOKENS = FP8_MMA_TOKENS / (FP8_MMA_THREADS / 32 / ROW_WARPS);
constexpr int TILES = WARP_TOKENS / 8;

/* As primitives.cuh's mma, for 32 columns of E4M3 codes. */
DEVICE void fp8_mma(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Copies the stages in turn. Half of the threads take each weight tile, and eight take a token, whose chunk c
 * of 16 bytes lies at c ^ (token % 8). What is past the last row or token reaches no result. */
template <CodeType CODE> struct StageCopier {
    static constexpr Fp8Layout LAYOUT = fp8_layout(CODE, false);
    static constexpr int X_BYTES = LAYOUT.x_bytes;
    static constexpr int PIECE_BYTES = LAYOUT.piece_bytes;
    static constexpr int PIECE_THREADS = FP8_MMA_THREADS / 2;
    static constexpr int TOKEN_STEP = FP8_MMA_THREADS / 8;
    const uint8_t *weights, *x; /* the thread's first 16 bytes of the next stage */
    int tile_bytes, weight_bytes_left, row_bytes, tokens_left, stages_left;

    __device__ __forceinline__ StageCopier(const Fp8Gemm &p, const TokenTile &tokens, int first_row)
        : tile_bytes(tokens.weights.tile_bytes), row_bytes(fp8_row_bytes(p.gemm.k)),
          tokens_left(tokens.count - threadIdx.x / 8), stages_left(CEIL_DIV(p.gemm.k, TILE_COLS)) {
        int row_block = first_row / TILE_ROWS + threadIdx.x / PIECE_THREADS;
        int at = threadIdx.x % PIECE_THREADS * 16;
        weights = tokens.weights.tiles + (size_t)row_block * stages_left * tile_bytes + at;
        weight_bytes_left = row_block * TILE_ROWS < p.gemm.n ? tile_bytes - at : 0;
        x = p.x + (size_t)(tokens.first + threadIdx.x / 8) * row_bytes + threadIdx.x % 8 * 16;
    }

    __device__ __forceinline__ void copy_next(uint32_t stage) {
        if (stages_left-- > 0) {
            uint32_t to = stage + X_BYTES + threadIdx.x / PIECE_THREADS * PIECE_BYTES +
                          threadIdx.x % PIECE_THREADS * 16;
#pragma unroll
            for (int at = 0; at < PIECE_BYTES; at += PIECE_THREADS * 16)
                if (at < weight_bytes_left) cp_async(to + at, weights + at);
            to = stage + threadIdx.x / 8 * TILE_COLS + (threadIdx.x ^ (threadIdx.x / 8)) % 8 * 16;
#pragma unroll
            for (int token = 0; token < FP8_MMA_TOKENS; token += TOKEN_STEP)
                if (token < tokens_left) cp_async(to + token * TILE_COLS, x + token * row_bytes);
            weights += tile_bytes;
            x += TILE_COLS;
        }
        cp_async_commit();
    }
};

/* One stage, with new scales every GROUP_STEPS. `strip` is the warp's first in its weight tile, and `x` has
 * its first token. */
template <CodeType CODE, int GROUP_STEPS>
DEVICE void multiply_stage(const uint8_t *tile, const TiledMatrix &format, int strip, uint32_t x,
                           float (&acc)[STRIPS][TILES][4]) {
    int lane = threadIdx.x % 32;
    Codes<CODE> halves[STRIPS][2];
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++)
        halves[i / 2][i % 2].load(tile + (2 * strip + i) * Codes<CODE>::HALF_BYTES + lane * 16);
    x += (lane / 16 * 8 + lane % 8) * TILE_COLS;

#pragma unroll
    for (int first = 0; first < FP8_STEPS; first += GROUP_STEPS) {
        Fp8Group<CODE> groups[STRIPS];
        float sums[STRIPS][TILES][4] = {};
#pragma unroll
        for (int s = 0; s < STRIPS; s++) groups[s] = {tile, format, (strip + s) * 8 + lane / 4, first};
#pragma unroll
        for (int step = first; step < first + GROUP_STEPS; step++) {
            uint32_t a[STRIPS][4], b[4];
#pragma unroll
            for (int s = 0; s < STRIPS; s++) groups[s].operand(halves[s][step / 2], step, a[s]);
#pragma unroll
            for (int i = 0; i < TILES; i++) {
                if (i % 2 == 0)
                    ldmatrix(b, x + 8 * i * TILE_COLS + ((2 * step + lane / 8 % 2) ^ (lane % 8)) * 16);
#pragma unroll
                for (int s = 0; s < STRIPS; s++) fp8_mma(sums[s][i], a[s], b[i % 2 * 2], b[i % 2 * 2 + 1]);
            }
        }
#pragma unroll
        for (int i = 0; i < STRIPS * TILES; i++)
            add_scaled(groups[i / TILES], sums[i / TILES][i % TILES], acc[i / TILES][i % TILES]);
    }
}

template <CodeType CODE> DEVICE void multiply_tile(const Fp8Gemm &p, TokenTile tokens, int first_row) {
    constexpr Fp8Layout LAYOUT = fp8_layout(CODE, false);
    extern __shared__ __align__(128) uint8_t ring[];
    int warp = warp_uniform(threadIdx.x / 32);
    int strip = warp % ROW_WARPS * STRIPS;
    int first_token = warp / ROW_WARPS * WARP_TOKENS;
    bool idle = first_token >= tokens.count;

    /* Main loop. */
    StageCopier<CODE> copier(p, tokens, first_row);
#pragma unroll 1
    for (int i = 0; i < LAYOUT.stages - 1; i++)
        copier.copy_next(shared_address(ring) + i * LAYOUT.stage_bytes);
    float acc[STRIPS][TILES][4] = {};
#pragma unroll 1
    for (int i = 0; i < CEIL_DIV(p.gemm.k, TILE_COLS); i++) {
        cp_async_wait<LAYOUT.stages - 2>();
        __syncthreads(); /* every thread's copies have landed, and no warp still reads the stage before */
        copier.copy_next(shared_address(ring) + (i + LAYOUT.stages - 1) % LAYOUT.stages * LAYOUT.stage_bytes);
        if (idle) continue;
        const uint8_t *stage = ring + i % LAYOUT.stages * LAYOUT.stage_bytes;
        const uint8_t *tile = stage + LAYOUT.x_bytes + strip / TILE_STRIPS * LAYOUT.piece_bytes;
        uint32_t x = shared_address(stage) + first_token * TILE_COLS;
        if (CODE == CODE_INT8 || CODE == CODE_FP4 || 1 << tokens.weights.group_shift == TILE_COLS)
            multiply_stage<CODE, FP8_STEPS>(tile, tokens.weights, strip % TILE_STRIPS, x, acc);
        else
            multiply_stage<CODE, 1>(tile, tokens.weights, strip % TILE_STRIPS, x, acc);
    }
    if (idle) return;

    /* Epilogue. */
    tokens.first += first_token;
    tokens.count -= first_token;
#pragma unroll
    for (int i = 0; i < TILES; i++) {
        auto scale = [&](int which) {
            return *find_token_scale(p, tokens.first, tokens.count, 8 * i + threadIdx.x % 4 * 2 + which);
        };
#pragma unroll
        for (int s = 0; s < STRIPS; s++) apply_token_scales<CODE>({scale(0), scale(1)}, acc[s][i]);
    }
#pragma unroll
    for (int s = 0; s < STRIPS; s++) epilogue(p.gemm, tokens, first_row / STRIP_ROWS + strip + s, acc[s]);
}
#endif

/* The grid is (token tiles in a band, row blocks, bands), which keeps the inputs of the blocks in flight in
 * L2. */
template <CodeType CODE>
static __global__ void __launch_bounds__(FP8_MMA_THREADS) fp8_mma_gemm(const __grid_constant__ Fp8Gemm p) {
#if FP8_CODE
    if (!p.gemm.late_trigger) pdl_launch_dependents();
    pdl_wait();
    pdl_launch_dependents();
    int index = blockIdx.z * gridDim.x + blockIdx.x;
    if (index >= (p.gemm.experts ? *p.gemm.used_runs : CEIL_DIV(p.gemm.m, FP8_MMA_TOKENS))) return;
    TokenTile tokens = find_token_tile(p.gemm, index, FP8_MMA_TOKENS);
    if (tokens.count) multiply_tile<CODE>(p, tokens, blockIdx.y * FP8_TILE_ROWS);
#else
    __trap();
#endif
}

void launch_fp8_mma_gemm(const Launch *launch, const Fp8Gemm *p) {
    with_fp8_operand_code(p->gemm.weights.code,
                          [&](auto code) { launch_kernel<fp8_mma_gemm<code.VALUE>>(launch, *p); });
}

bool has_fp8_mma_kernel(void) {
    cudaFuncAttributes attributes = {};
    return cudaFuncGetAttributes(&attributes, fp8_mma_gemm<CODE_FP8>) == cudaSuccess &&
           attributes.binaryVersion >= 89;
}
