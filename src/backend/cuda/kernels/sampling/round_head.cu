/* Makes the INT8 copy of a head, as checkpoint/rounding.c would, and measures each row's error. By the
 * Cauchy-Schwarz inequality, the norm of a row's error times that of the input bounds the error of its logit.
 */
#include <cfloat>

#include "backend/cuda/kernels/sampling/screen.h"
#include "backend/cuda/kernels/weights/dequantize.cuh"

/* Sums of squares over a row. Some kernels round code * scale to BF16 and some do not, so both errors count.
 */
struct RowErrors {
    float weights = 0, unrounded = 0, rounded = 0;

    __device__ __forceinline__ void add(float weight, float dequantized) {
        float in_bf16 = to_float(to_bf16(dequantized));
        weights += weight * weight;
        unrounded += (weight - dequantized) * (weight - dequantized);
        rounded += (weight - in_bf16) * (weight - in_bf16);
    }

    /* Over the row's four lanes. The last term covers the rounding of both FP32 sums of k products. */
    __device__ __forceinline__ float bound(int k) const {
        auto norm = [](float squares) { return sqrtf(warp_reduce<4>(squares, Add())); };
        return fmaxf(norm(unrounded), norm(rounded)) + fmaxf(k * 0x1p-23F, 0x1p-11F) * norm(weights);
    }
};

/* A lane's 16 words of one row of a tile: word 2 * step + i of each half is register 2 * i + row. */
DEVICE uint32_t row_word(const Codes<CODE_BF16> (&halves)[2], int row, int index) {
    return halves[index / 8].words[index % 8 * 2 + row];
}

/* Rounded up, so that the codes reach the whole range. */
DEVICE float row_scale(const Codes<CODE_BF16> (&halves)[2], int row) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 16; i++) {
        uint32_t pair = row_word(halves, row, i);
        largest = fmaxf(largest, fmaxf(fabsf(low_half(pair)), fabsf(high_half(pair))));
    }
    return __bfloat162float(__float2bfloat16_ru(fmaxf(warp_reduce<4>(largest, Max()) / 127, FLT_MIN)));
}

DEVICE uint32_t round_weight(float weight, float scale, RowErrors &errors) {
    int code = (int)fminf(weight * (1 / scale) + 128.5F, 255);
    errors.add(weight, (code - 128) * scale);
    return code;
}

/* A warp takes a strip through all its tiles. */
static __global__ void __launch_bounds__(ROUND_HEAD_THREADS) round_head(const ScreenedHead p) {
    using From = Layout<CODE_BF16>;
    using To = Layout<CODE_INT8>;
    pdl_launch_and_wait();
    int strip = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    int pair = strip * 8 + lane / 4;
    int col_blocks = p.k / TILE_COLS;
    RowErrors errors[2];
    for (size_t tile = (size_t)blockIdx.x * col_blocks; tile < (blockIdx.x + 1ULL) * col_blocks; tile++) {
        const uint8_t *from = p.exact.tiles + tile * p.exact.tile_bytes + strip * From::STRIP_BYTES;
        uint8_t *to = p.rounded.tiles + tile * p.rounded.tile_bytes;
        Codes<CODE_BF16> halves[2];
#pragma unroll
        for (int half = 0; half < 2; half++)
            halves[half].load(from + half * From::STRIP_BYTES / 2 + lane * 16);

        /* A word of codes has two columns of both rows. */
        uint32_t words[16] = {};
        float scales[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            scales[row] = row_scale(halves, row);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                uint32_t weights = row_word(halves, row, i);
                uint32_t low = round_weight(low_half(weights), scales[row], errors[row]);
                uint32_t high = round_weight(high_half(weights), scales[row], errors[row]);
                words[i] |= (low | high << 16) << (8 * row);
            }
        }
#pragma unroll
        for (int v = 0; v < 4; v++)
            ((uint4 *)(to + strip * To::STRIP_BYTES))[v * 32 + lane] = {words[4 * v], words[4 * v + 1],
                                                                        words[4 * v + 2], words[4 * v + 3]};
        constexpr float SHIFT = 1 << To::SCALE_SHIFT;
        if (lane % 4 == 0)
            ((uint32_t *)(to + To::CODE_BYTES))[pair] = to_bf16x2(SHIFT * scales[0], SHIFT * scales[1]);
    }
    float2 bounds = {errors[0].bound(p.k), errors[1].bound(p.k)};
    if (lane % 4 == 0) ((float2 *)p.errors)[blockIdx.x * TILE_ROWS / 2 + pair] = bounds;
}

void launch_round_head(const Launch *launch, const ScreenedHead *p) { launch_kernel<round_head>(launch, *p); }
