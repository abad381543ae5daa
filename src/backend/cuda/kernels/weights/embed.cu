/* Out of the tiled layout, for an embedding's rows. */
#include "backend/cuda/kernels/weights/dequantize.cuh"

/* A thread dequantizes what one lane of an mma would, and keeps the row that it wants. */
template <CodeType CODE> static __global__ void embed(const Embedding p) {
    using L = Layout<CODE>;
    pdl_launch_and_wait();
    const TiledMatrix &matrix = p.matrix;
    int cols = p.cols;
    int token = p.tokens[blockIdx.x] - p.first_token;
    if (token < 0 || token >= p.rows) {
        for (int col = threadIdx.x; col < cols; col += blockDim.x) p.out[(size_t)blockIdx.x * cols + col] = 0;
        return;
    }

    /* Eight threads take a tile: four lanes for each half. ScaleOffsets shuffles, so whole warps go on. */
    int col_blocks = CEIL_DIV(cols, TILE_COLS);
    int pair = token % TILE_ROWS / 2;
    for (int i = threadIdx.x; i < ROUND_UP(col_blocks * 8, 32); i += blockDim.x) {
        int col_block = min(i / 8, col_blocks - 1);
        int half = i / 4 % 2;
        int t = i % 4; /* as in mma */
        const uint8_t *tile =
            matrix.tiles + ((size_t)token / TILE_ROWS * col_blocks + col_block) * matrix.tile_bytes;
        Codes<CODE> codes;
        codes.load(tile + pair / 8 * L::STRIP_BYTES + half * codes.HALF_BYTES + (pair % 8 * 4 + t) * 16);
        ScaleOffsets<CODE, L::SPANS / 2> scale_offsets(matrix, pair, half * L::SPANS / 2);
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint32_t a[4];
            int first = half * 64 + step * 16;
            codes.dequantize(step, scale_offsets.load(tile + L::CODE_BYTES, step / L::SPAN_STEPS), a);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int col = col_block * TILE_COLS + first + j / 2 * 8 + 2 * t + j % 2;
                uint32_t both = token % 2 ? a[j / 2 * 2 + 1] : a[j / 2 * 2];
                if (i / 8 < col_blocks && col < cols)
                    p.out[(size_t)blockIdx.x * cols + (p.order ? p.order[col] : col)] =
                        j % 2 ? high_half(both) : low_half(both);
            }
        }
    }
}

void launch_embed(const Launch *launch, const Embedding *p) {
    with_code(p->matrix.code, [&](auto code) { launch_kernel<embed<code.VALUE>>(launch, *p); });
}
