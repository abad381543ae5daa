/* Turns a tile's codes into the A operands of FP8 tensor cores. A step is the 32 columns of one mma, and no
 * quantization group is shorter. */
#pragma once

#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/fp8.h"

constexpr int FP8_STEPS = TILE_COLS / 32;

/* One group's scales and zero points, for a lane's two rows. */
template <CodeType CODE> struct Fp8Group {
    float scales[2];
    uint32_t zeros[2]; /* in each byte */

    Fp8Group() = default;

    /* `tile` is in shared memory, and `pair` is the lane's first row in it, halved. */
    __device__ __forceinline__ Fp8Group(const uint8_t *tile, const TiledMatrix &format, int pair, int step) {
        using L = Layout<CODE>;
        int group = (32 * step) >> format.group_shift;
        const uint8_t *params = tile + L::CODE_BYTES;
        uint32_t both = *(const uint32_t *)(params + group * L::SCALE_BYTES + 4 * pair);
        scales[0] = low_half(both);
        scales[1] = high_half(both);
        if (CODE != CODE_INT4) return;
        params += (TILE_COLS >> format.group_shift) * L::SCALE_BYTES + group * L::ZERO_BYTES;
        uint32_t nibbles = format.has_zeros ? params[pair] : 0x88;
        zeros[0] = (nibbles & 15) * 0x01010101;
        zeros[1] = (nibbles >> 4) * 0x01010101;
    }

    /* Read as E4M3, an integer up to 15 is itself times 2^-9. This undoes that and the scales' shift. */
    static constexpr float FACTOR = CODE == CODE_INT4 ? 1 << (9 - Layout<CODE>::SCALE_SHIFT) : 1;

    /* For step 0 or 1 of half a strip. */
    __device__ __forceinline__ void operand(const Codes<CODE> &half, int step, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = i % 2;
            int run = 2 * step + i / 2; /* of 16 columns */
            if constexpr (CODE == CODE_FP8) {
                a[i] = __byte_perm(half.words[2 * run], half.words[2 * run + 1], row ? 0x7351 : 0x6240);
            } else {
                uint32_t codes = (half.words[run] >> (4 * row)) & 0x0F0F0F0F;
                uint32_t signs = (0x7F7F7F7F + zeros[row] - codes) & 0x80808080;
                a[i] = __vabsdiffu4(codes, zeros[row]) | signs;
            }
        }
    }

    __device__ __forceinline__ void add_scaled(const float (&sums)[4], float (&acc)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) acc[i] = fmaf(sums[i], scales[i / 2], acc[i]);
    }
};

/* Of the tile's token `index`. Any past its last repeat that one. */
DEVICE const float *find_token_scale(const Fp8Gemm &p, int first, int count, int index) {
    size_t row = first + min(index, count - 1);
    return (const float *)(p.x + row * fp8_row_bytes(p.gemm.k) + fp8_scale_at(p.gemm.k));
}

/* `scales` are those of the lane's two tokens in an mma tile. */
template <CodeType CODE> DEVICE void apply_token_scales(float2 scales, float (&acc)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) acc[i] *= (i % 2 ? scales.y : scales.x) * Fp8Group<CODE>::FACTOR;
}

/* Calls f as with_code does. */
template <typename F> static void with_fp8_operand_code(int code, F f) {
    CHECK(code == CODE_INT4 || code == CODE_FP8);
    if (code == CODE_INT4) return f(CodeConstant<CODE_INT4>());
    f(CodeConstant<CODE_FP8>());
}
