/* Into the tiled layout, at start-up. */
#include <cuda_fp16.h>

#include "backend/cuda/kernels/weights/dequantize.cuh"

/* The source row that becomes packed row `row`, or -1. */
DEVICE int source_row(const PackRows &p, int row) {
    int distance = row - p.first_row;
    return distance >= 0 && distance % p.row_step == 0 && distance / p.row_step < p.rows
               ? distance / p.row_step
               : -1;
}

/* The codes of columns col and col + 1, one in each half of the word. */
template <int BITS> DEVICE uint32_t source_pair(const PackRows &p, int row, int col) {
    if (row < 0 || col >= p.cols) return 0;
    const uint8_t *at = p.from.codes + ((size_t)row * p.cols + col) * BITS / 8;
    if (BITS == 4) return (*at & 15) | ((*at >> 4) << 16);
    if (BITS == 8) return at[0] | (at[1] << 16);
    if (p.format.code == CODE_BF16) return *(const uint32_t *)at;
    float2 pair = __half22float2(*(const __half2 *)at);
    return to_bf16x2(pair.x, pair.y);
}

/* A tile's scales and zero points: a warp for each group, and a lane for each pair of rows. */
template <typename L> DEVICE void pack_params(const PackRows &p, uint8_t *params, int first_row) {
    constexpr int BITS = L::BITS;
    int groups = TILE_COLS >> p.to.group_shift;
    int group = threadIdx.x / 32;
    int pair = threadIdx.x % 32;
    int col = blockIdx.x * TILE_COLS + (group << p.to.group_shift);
    if (group >= groups || col >= p.cols) return;
    uint8_t *zeros = params + groups * TILE_ROWS * 2 + group * TILE_ROWS * BITS / 8;
    for (int i = 0; i < 2; i++) {
        int row = source_row(p, first_row + 2 * pair + i);
        if (row < 0) continue;
        size_t at = (size_t)row * CEIL_DIV(p.cols, p.format.group) + col / p.format.group;
        ((Bf16 *)params)[group * TILE_ROWS + 2 * pair + i] =
            to_bf16(p.from.scales[at] * p.tensor_scale * (1 << L::SCALE_SHIFT));
        if (!p.to.has_zeros) continue;
        uint8_t zero = p.format.has_zeros ? p.from.zeros[at] : 1 << (BITS - 1);
        if (BITS == 4)
            zeros[pair] |= zero << (4 * i);
        else
            zeros[2 * pair + i] = zero;
    }
}

/* A block for each tile, a warp for each half of a strip. */
template <CodeType CODE> static __global__ void pack(PackRows p) {
    using L = Layout<CODE>;
    pdl_launch_and_wait();
    int row_block = p.first_row / TILE_ROWS + blockIdx.y;
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    uint8_t *tile = p.to.tiles + ((size_t)row_block * gridDim.x + blockIdx.x) * p.to.tile_bytes;
    int row = row_block * TILE_ROWS + warp / 2 * STRIP_ROWS + lane / 4 * 2;
    int rows[2] = {source_row(p, row), source_row(p, row + 1)};
    int col = blockIdx.x * TILE_COLS + warp % 2 * 64 + lane % 4 * 2;

    /* Gather the lane's 16 operand registers: four for each step. */
    constexpr int PER_WORD = 16 / L::BITS;
    uint32_t words[L::BITS] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
        words[i / PER_WORD] |= source_pair<L::BITS>(p, rows[i % 2], col + i / 2 * 8)
                               << (i % PER_WORD * L::BITS);

#pragma unroll
    /* Merge them into the tile, whose other rows may come from another launch. */
    for (int v = 0; v < L::VECTORS; v++) {
        uint4 *to = (uint4 *)tile + (warp * L::VECTORS + v) * 32 + lane;
        uint4 old = *to;
        *to = {old.x | words[4 * v], old.y | words[4 * v + 1], old.z | words[4 * v + 2],
               old.w | words[4 * v + 3]};
    }
    if constexpr (CODE != CODE_BF16) pack_params<L>(p, tile + L::CODE_BYTES, row_block * TILE_ROWS);
}

void launch_pack(const Launch *launch, const PackRows *p) {
    with_code(p->to.code, [&](auto code) { launch_kernel<pack<code.VALUE>>(launch, *p); });
}
