/* Turns packed codes into an mma's A operand. At 4 bits these instructions, not the memory, set the pace.
 *
 * A word interleaves its operand registers, so that one mask picks both halves of a register. The picked bits
 * are left where they are. Read as a BF16 they are a "raw" code: for integers a subnormal number, and always
 * the code times a very small power of two. That factor is undone along with the scale.
 *
 * A step is the 16 columns of one mma. A tile's "params" are its scales and zero points. */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/weights/layout.h"

template <CodeType CODE> struct Layout {
    static constexpr int BITS = layout_bits(CODE);
    static constexpr bool INTEGER = CODE == CODE_INT4 || CODE == CODE_INT8;
    static constexpr int VECTORS = BITS / 4; /* 16-byte loads of a lane in half a strip */
    static constexpr int STRIP_BYTES = layout_strip_bytes(CODE);
    static constexpr int CODE_BYTES = TILE_STRIPS * STRIP_BYTES;

    /* The raw codes of a lane's row 0 or 1, times 2^restore_exponent and the stored scale, are weights. A
     * BF16 cannot hold the 2^133 that integers need, so their scales are stored 2^SCALE_SHIFT too large. */
    static constexpr int SCALE_SHIFT = INTEGER ? 6 : 0;
    static constexpr __host__ __device__ int restore_exponent(int row) {
        return CODE == CODE_INT4   ? 127 - 4 * row
               : CODE == CODE_INT8 ? 127
               : CODE == CODE_FP8  ? 120
               : CODE == CODE_FP4  ? 126
                                   : 0;
    }

    /* A span is the columns of the smallest quantization group. */
    static constexpr int SPANS = layout_max_groups(CODE); /* in a tile */
    static constexpr int SPAN_STEPS = 8 / SPANS;
    static constexpr int SCALE_BYTES = layout_scale_bytes(CODE); /* of one group in a tile */
    static constexpr int ZERO_BYTES = layout_zero_bytes(CODE);
};

/* Calls f with a value whose ::VALUE is `code` as a constant. */
template <CodeType CODE> struct CodeConstant { static constexpr CodeType VALUE = CODE; };

#pragma nv_exec_check_disable
template <typename F> static __host__ __device__ __forceinline__ void with_code(int code, F f) {
    if (code == CODE_INT4) return f(CodeConstant<CODE_INT4>());
    if (code == CODE_BF16) return f(CodeConstant<CODE_BF16>());
    if (code == CODE_INT8) return f(CodeConstant<CODE_INT8>());
    if (code == CODE_FP8) return f(CodeConstant<CODE_FP8>());
    return f(CodeConstant<CODE_FP4>());
}

using Bf16x2 = __nv_bfloat162;
DEVICE Bf16x2 as_bf16x2(uint32_t bits) { return *(Bf16x2 *)&bits; }
DEVICE uint32_t as_bits(Bf16x2 pair) { return *(uint32_t *)&pair; }

/* 2^low and 2^high as the BF16 halves of a word. */
constexpr __host__ __device__ uint32_t pow2_bf16x2(int low, int high) {
    return ((127 + low) << 7) | ((127 + high) << 23);
}

/* One group's scales and zero points for a lane's two rows. Without stored zero points, the middle code is
 * zero. */
template <CodeType CODE> struct Scales {
    uint32_t scale; /* one in each half */
    uint32_t zeros; /* as the rows' codes would lie in a word, in both halves */

    __device__ __forceinline__ void load(const uint8_t *scales, const uint8_t *zero_points, bool has_zeros) {
        if (CODE != CODE_BF16) scale = *(const uint32_t *)scales;
        if (CODE == CODE_INT4) zeros = (has_zeros ? *zero_points : 0x88) * 0x10001;
        if (CODE == CODE_INT8) zeros = (has_zeros ? *(const uint16_t *)zero_points : 0x8080) * 0x10001;
    }

    /* A row's zero point, in the form of Codes::raw. */
    __device__ __forceinline__ float raw_zero(int row) const {
        if (CODE == CODE_INT4) return __uint_as_float(zeros & (0x000F0000 << (4 * row)));
        return __uint_as_float((zeros >> (8 * row)) & 0x00FF0000);
    }

    /* Both rows' zero points, negated and divided by 2^SCALE_SHIFT. */
    __device__ __forceinline__ Bf16x2 negated_zeros() const {
        using L = Layout<CODE>;
        uint32_t both = CODE == CODE_INT4 ? (zeros & 0x00F0000F) : __byte_perm(zeros, 0, 0x4140);
        constexpr uint32_t NEGATIVE_FACTORS =
            pow2_bf16x2(L::restore_exponent(0), L::restore_exponent(1)) | 0x80008000;
        return __hmul2(as_bf16x2(both), as_bf16x2(NEGATIVE_FACTORS));
    }
};

/* Where a lane's scales lie in a tile's params, for COUNT spans from `first` on. `pair` is its first row in
 * the tile, halved. A COUNT of 1 serves where a group is the whole tile, and saves instructions. */
template <CodeType CODE, int COUNT> struct ScaleOffsets {
    using L = Layout<CODE>;
    int scales[COUNT], zeros[COUNT];
    bool has_zeros;

    __device__ __forceinline__ ScaleOffsets(const TiledMatrix &format, int pair, int first)
        : has_zeros(format.has_zeros) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int group = ((first + i) * L::SPAN_STEPS * 16) >> format.group_shift;
            scales[i] = keep_in_register(group * L::SCALE_BYTES + pair * 4);
            zeros[i] = keep_in_register((TILE_COLS >> format.group_shift) * L::SCALE_BYTES +
                                        group * L::ZERO_BYTES + pair * L::BITS / 4);
        }
    }

    /* Moves on by so many groups, or back. */
    __device__ __forceinline__ void advance(int groups) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            scales[i] += groups * L::SCALE_BYTES;
            zeros[i] += groups * L::ZERO_BYTES;
        }
    }

    /* `strip` counts from the one that `pair` is in. */
    __device__ __forceinline__ Scales<CODE> load(const uint8_t *params, int span, int strip = 0) const {
        Scales<CODE> result;
        result.load(params + scales[span % COUNT] + strip * 32,
                    params + zeros[span % COUNT] + strip * 2 * L::BITS, has_zeros);
        return result;
    }
};

/* A lane's share of half a strip. */
template <CodeType CODE> struct Codes {
    static constexpr int HALF_BYTES = Layout<CODE>::STRIP_BYTES / 2;
    uint32_t words[Layout<CODE>::BITS];

    /* `first` is the lane's first 16 bytes. READ_ONCE is for global memory; see cache_policy. */
    template <bool READ_ONCE = false> __device__ __forceinline__ void load(const uint8_t *first) {
#pragma unroll
        for (int v = 0; v < Layout<CODE>::VECTORS; v++) {
            uint4 vector = READ_ONCE ? __ldcs((const uint4 *)first + v * 32) : ((const uint4 *)first)[v * 32];
            words[4 * v] = vector.x;
            words[4 * v + 1] = vector.y;
            words[4 * v + 2] = vector.z;
            words[4 * v + 3] = vector.w;
        }
    }

    /* Register i of the operand for a step: the codes over 2^(restore_exponent + SCALE_SHIFT). Even registers
     * hold the lane's row 0, and odd ones its row 1. */
    __device__ __forceinline__ uint32_t raw(int step, int i) const {
        if constexpr (CODE == CODE_INT4) {
            return (words[step] >> (8 * (i / 2))) & (0x000F000F << (4 * (i % 2)));
        } else if constexpr (CODE == CODE_INT8) {
            return __byte_perm(words[2 * step + i / 2], 0, i % 2 ? 0x4341 : 0x4240);
        } else if constexpr (CODE == CODE_FP8) {
            /* The sign stays on top, and the exponent and mantissa move to a BF16's bits. */
            uint32_t word = words[2 * step + i / 2] << (8 * (1 - i % 2));
            return ((word >> 4) & 0x07F007F0) | (word & 0x80008000);
        } else if constexpr (CODE == CODE_FP4) {
            uint32_t word = words[step] << (4 * (3 - i));
            return ((word >> 6) & 0x01C001C0) | (word & 0x80008000);
        } else {
            return words[4 * step + i];
        }
    }

    /* The weights themselves, (code - zero point) * scale. Only the last multiplication rounds. */
    __device__ __forceinline__ void dequantize(int step, const Scales<CODE> &scales, uint32_t (&a)[4]) const {
        using L = Layout<CODE>;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = raw(step, i);
            if constexpr (CODE != CODE_BF16) {
                auto own_row = [&](Bf16x2 rows) {
                    return i % 2 ? __high2bfloat162(rows) : __low2bfloat162(rows);
                };
                Bf16x2 factor =
                    as_bf16x2(pow2_bf16x2(L::restore_exponent(i % 2), L::restore_exponent(i % 2)));
                Bf16x2 value = as_bf16x2(a[i]);
                value = L::INTEGER ? __hfma2(value, factor, own_row(scales.negated_zeros()))
                                   : __hmul2(value, factor);
                a[i] = as_bits(__hmul2(value, own_row(as_bf16x2(scales.scale))));
            }
        }
    }
};
