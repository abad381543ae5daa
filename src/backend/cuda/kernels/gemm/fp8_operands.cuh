/* Turns a tile's codes into the A operands of FP8 tensor cores. A step is the 32 columns of one mma. Register
 * i of its operand is of the lane's row i % 2, and of the step's first or last 16 columns. */
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/fp8.h"

constexpr int FP8_STEPS = TILE_COLS / 32;

DEVICE __half2 as_half2(uint32_t bits) { return *(__half2 *)&bits; }

DEVICE uint32_t round_to_fp8x4(__half2 low, __half2 high) { return __nv_fp8x4_e4m3(low, high).__x; }

/* What scales the sums of some steps, for a lane's two rows, and what it takes to make their operands. This
 * one is for integer and FP8 codes, and stands for a quantization group. */
template <CodeType CODE> struct Fp8Group {
    float scales[2];
    uint32_t zeros[2]; /* INT4: in each byte. INT8: plus 1,024, in both F16 halves */

    /* Undoes the scales' shift. Read as E4M3, an integer up to 15 is also itself times 2^-9. */
    static constexpr float FACTOR = (CODE == CODE_INT4 ? 512.0F : 1.0F) / (1 << Layout<CODE>::SCALE_SHIFT);

    Fp8Group() = default;

    /* `tile` is in shared memory, and `pair` is the lane's first row in it, halved. */
    __device__ __forceinline__ Fp8Group(const uint8_t *tile, const TiledMatrix &format, int pair, int step) {
        using L = Layout<CODE>;
        int group = (32 * step) >> format.group_shift;
        const uint8_t *params = tile + L::CODE_BYTES;
        uint32_t both = *(const uint32_t *)(params + group * L::SCALE_BYTES + 4 * pair);
        scales[0] = low_half(both);
        scales[1] = high_half(both);
        params += (TILE_COLS >> format.group_shift) * L::SCALE_BYTES + group * L::ZERO_BYTES;
        if constexpr (CODE == CODE_INT4) {
            uint32_t nibbles = format.has_zeros ? params[pair] : 0x88;
            zeros[0] = (nibbles & 15) * 0x01010101;
            zeros[1] = (nibbles >> 4) * 0x01010101;
        } else if constexpr (CODE == CODE_INT8) {
            uint32_t bytes = format.has_zeros ? ((const uint16_t *)params)[pair] : 0x8080;
            zeros[0] = plus_1024(bytes, 0x4040);
            zeros[1] = plus_1024(bytes, 0x4141);
        }
    }

    /* `half` is the half of the strip that has the tile's `step`. */
    __device__ __forceinline__ void operand(const Codes<CODE> &half, int step, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = i % 2;
            int run = step % 2 * 2 + i / 2; /* of 16 columns */
            if constexpr (CODE == CODE_INT4) {
                uint32_t codes = (half.words[run] >> (4 * row)) & 0x0F0F0F0F;
                uint32_t signs = (0x7F7F7F7F + zeros[row] - codes) & 0x80808080;
                a[i] = __vabsdiffu4(codes, zeros[row]) | signs;
            } else {
                a[i] = __byte_perm(half.words[2 * run], half.words[2 * run + 1], row ? 0x7351 : 0x6240);
            }
            if constexpr (CODE == CODE_INT8) {
                __half2 zero = as_half2(zeros[row]);
                a[i] = round_to_fp8x4(as_half2(plus_1024(a[i], 0x4140)) - zero,
                                      as_half2(plus_1024(a[i], 0x4342)) - zero);
            }
        }
    }

  private:
    /* The two bytes that the selector picks, as F16 integers. */
    DEVICE uint32_t plus_1024(uint32_t bytes, uint32_t selector) {
        return __byte_perm(bytes, 0x64, selector);
    }
};

/* FP4's groups are shorter than a step, so each weight is multiplied by its scale and rounded to E4M3. This
 * stands for a whole tile, whose `scales` are the powers of two that bring each row into E4M3's range. */
template <> struct Fp8Group<CODE_FP4> {
    using L = Layout<CODE_FP4>;
    float scales[2];
    __half2 multipliers[L::SPANS]; /* for the two rows' codes in each group */

    /* A row's largest scale becomes 32 to 64, so that its weights stay below 6 * 64. */
    static constexpr float FACTOR = 1.0F / 32;

    Fp8Group() = default;

    __device__ __forceinline__ Fp8Group(const uint8_t *tile, const TiledMatrix &, int pair, int) {
        constexpr uint32_t EXPONENTS = 0x7F807F80;
        uint32_t stored[L::SPANS];
        uint32_t largest = pow2_bf16x2(-60, -60); /* padding has scales of zero */
#pragma unroll
        for (int i = 0; i < L::SPANS; i++) {
            stored[i] = *(const uint32_t *)(tile + L::CODE_BYTES + i * L::SCALE_BYTES + 4 * pair);
            largest = as_bits(__hmax2(as_bf16x2(largest), __habs2(as_bf16x2(stored[i]))));
        }
        largest &= EXPONENTS;
        scales[0] = low_half(largest);
        scales[1] = high_half(largest);

        /* 2^11 over each, of which 2^6 is for the codes. */
        Bf16x2 inverses = as_bf16x2(pow2_bf16x2(11, 11) + (pow2_bf16x2(0, 0) - largest));
#pragma unroll
        for (int i = 0; i < L::SPANS; i++) {
            uint32_t both = as_bits(__hmul2(as_bf16x2(stored[i]), inverses));
            multipliers[i] = __floats2half2_rn(low_half(both), high_half(both));
        }
    }

    /* The products are exact in F16, and so are rounded once. */
    __device__ __forceinline__ void operand(const Codes<CODE_FP4> &half, int step, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            /* As E4M3, these bytes are the codes times 2^-6. */
            uint32_t word = half.words[step % 2 * 2 + i / 2] << (4 * (1 - i % 2));
            uint32_t codes = (word & 0x80808080) | ((word >> 2) & 0x1C1C1C1C);
            __half2 both = multipliers[2 * step + i / 2];
            __half2 multiplier = i % 2 ? __high2half2(both) : __low2half2(both);
            a[i] = round_to_fp8x4(__half2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3)) * multiplier,
                                  __half2(__nv_cvt_fp8x2_to_halfraw2(codes >> 16, __NV_E4M3)) * multiplier);
        }
    }
};

template <CodeType CODE>
DEVICE void add_scaled(const Fp8Group<CODE> &group, const float (&sums)[4], float (&acc)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) acc[i] = fmaf(sums[i], group.scales[i / 2], acc[i]);
}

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
    CHECK(code != CODE_BF16);
    with_code(code, [&](auto constant) {
        if constexpr (constant.VALUE != CODE_BF16) f(constant);
    });
}
