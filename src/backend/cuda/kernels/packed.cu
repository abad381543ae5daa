/* Into the packed layout at start-up, and out of it for an embedding's rows. */
#include <cuda_fp16.h>

#include "backend/cuda/kernels/decode.cuh"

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
    if (BITS == 4) return (*at & 15) | (*at >> 4) << 16;
    if (BITS == 8) return at[0] | at[1] << 16;
    if (p.format.code == CODE_BF16) return *(const uint32_t *)at;
    float2 pair = __half22float2(*(const __half2 *)at);
    return narrow_pair(pair.x, pair.y);
}

template <typename L> DEVICE void pack_extras(const PackRows &p, uint8_t *extras, int first_row) {
    constexpr int BITS = L::BITS;
    int groups = TILE_COLS >> p.to.group_shift, group = threadIdx.x / 32, pair = threadIdx.x % 32;
    int col = blockIdx.x * TILE_COLS + (group << p.to.group_shift);
    if (group >= groups || col >= p.cols) return;
    uint8_t *zeros = extras + groups * TILE_ROWS * 2 + group * TILE_ROWS * BITS / 8;
    for (int i = 0; i < 2; i++) {
        int row = source_row(p, first_row + 2 * pair + i);
        if (row < 0) continue;
        size_t at = (size_t)row * CEIL_DIV(p.cols, p.format.group) + col / p.format.group;
        ((Bf16 *)extras)[group * TILE_ROWS + 2 * pair + i] =
            narrow(p.from.scales[at] * p.tensor_scale * (1 << L::SCALE_SHIFT));
        if (!p.to.has_zeros) continue;
        uint8_t zero = p.format.has_zeros ? p.from.zeros[at] : 1 << (BITS - 1);
        if (BITS == 4)
            zeros[pair] |= zero << 4 * i;
        else
            zeros[2 * pair + i] = zero;
    }
}

/* A block for each tile, a warp for each half of a strip. */
template <CodeType CODE> static __global__ void pack(PackRows p) {
    using L = Layout<CODE>;
    enter_kernel();
    int row_block = p.first_row / TILE_ROWS + blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint8_t *tile = p.to.tiles + ((size_t)row_block * gridDim.x + blockIdx.x) * p.to.tile_bytes;
    int row = row_block * TILE_ROWS + warp / 2 * STRIP_ROWS + lane / 4 * 2;
    int rows[2] = {source_row(p, row), source_row(p, row + 1)};
    int col = blockIdx.x * TILE_COLS + warp % 2 * 64 + lane % 4 * 2;

    constexpr int PER_WORD = 16 / L::BITS;
    uint32_t words[L::BITS] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
        words[i / PER_WORD] |= source_pair<L::BITS>(p, rows[i % 2], col + i / 2 * 8)
                               << i % PER_WORD * L::BITS;
#pragma unroll
    for (int v = 0; v < L::VECTORS; v++) {
        uint4 *to = (uint4 *)tile + (warp * L::VECTORS + v) * 32 + lane, old = *to;
        *to = {old.x | words[4 * v], old.y | words[4 * v + 1], old.z | words[4 * v + 2],
               old.w | words[4 * v + 3]};
    }
    if constexpr (CODE != CODE_BF16) pack_extras<L>(p, tile + L::CODE_BYTES, row_block * TILE_ROWS);
}

void launch_pack(const Gpu *gpu, const PackRows *p) {
    int last_row = p->first_row + (p->rows - 1) * p->row_step;
    dim3 grid(CEIL_DIV(p->cols, TILE_COLS), last_row / TILE_ROWS - p->first_row / TILE_ROWS + 1);
    with_code(p->to.code, [&](auto code) { launch(gpu, pack<code.VALUE>, grid, 256, 0, *p); });
}

/* A thread decodes what one lane of an mma would, and keeps the row that it wants. */
template <CodeType CODE> static __global__ void embed(const Embedding p, const int32_t *tokens, float *out) {
    using L = Layout<CODE>;
    enter_kernel();
    const Packed &matrix = p.matrix;
    int cols = p.cols, token = tokens[blockIdx.x] - p.first_token;
    if (token < 0 || token >= p.rows) {
        for (int col = threadIdx.x; col < cols; col += blockDim.x) out[(size_t)blockIdx.x * cols + col] = 0;
        return;
    }
    int col_blocks = CEIL_DIV(cols, TILE_COLS), pair = token % TILE_ROWS / 2;
    for (int i = threadIdx.x; i < ROUND_UP(col_blocks * 8, 32); i += blockDim.x) {
        int col_block = min(i / 8, col_blocks - 1), half = i / 4 % 2, t = i % 4;
        const uint8_t *tile =
            matrix.tiles + ((size_t)token / TILE_ROWS * col_blocks + col_block) * matrix.tile_bytes;
        Codes<CODE> codes;
        codes.load(tile + pair / 8 * L::STRIP_BYTES + half * codes.HALF_BYTES + (pair % 8 * 4 + t) * 16);
        ScalePlaces<CODE, L::SPANS / 2> places(matrix, pair, half * L::SPANS / 2);
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint32_t a[4];
            int first = half * 64 + step * 16;
            codes.decode(step, places.load(tile + L::CODE_BYTES, step / L::SPAN_STEPS), a);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int col = col_block * TILE_COLS + first + j / 2 * 8 + 2 * t + j % 2;
                uint32_t both = token % 2 ? a[j / 2 * 2 + 1] : a[j / 2 * 2];
                if (i / 8 < col_blocks && col < cols)
                    out[(size_t)blockIdx.x * cols + (p.order ? p.order[col] : col)] =
                        j % 2 ? high_half(both) : low_half(both);
            }
        }
    }
}

void launch_embed(const Gpu *gpu, const Embedding *table, const int32_t *tokens, int count, float *out) {
    with_code(table->matrix.code,
              [&](auto code) { launch(gpu, embed<code.VALUE>, count, 256, 0, *table, tokens, out); });
}
