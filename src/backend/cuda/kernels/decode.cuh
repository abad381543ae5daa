/* Turns packed codes into an mma's A operand. At 4 bits these instructions, not the memory, set the pace.
 *
 * A word interleaves its operand registers, so that one mask picks both halves of a register. The picked bits
 * are left where they are: as a BF16 they are a subnormal number, the code times a tiny power of two. That
 * factor is undone along with the scale. */
#pragma once

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/packed.h"

template <CodeType CODE> struct Layout {
    static constexpr int BITS = CODE == CODE_BF16 ? 16 : CODE == CODE_INT8 || CODE == CODE_FP8 ? 8 : 4;
    static constexpr bool INTEGER = CODE == CODE_INT4 || CODE == CODE_INT8;
    static constexpr int VECTORS = BITS / 4; /* 16-byte loads of a lane in half a strip */
    static constexpr int STRIP_BYTES = STRIP_ROWS * TILE_COLS * BITS / 8;
    static constexpr int CODE_BYTES = TILE_STRIPS * STRIP_BYTES;

    /* The tiny codes of a lane's row 0 or 1, times 2^unshrink and the stored scale, are weights. A BF16
     * cannot hold the 2^133 that integers need, so their scales are stored 2^SCALE_SHIFT too large. */
    static constexpr int SCALE_SHIFT = INTEGER ? 6 : 0;
    static constexpr __host__ __device__ int unshrink(int row) {
        return CODE == CODE_INT4   ? 127 - 4 * row
               : CODE == CODE_INT8 ? 127
               : CODE == CODE_FP8  ? 120
               : CODE == CODE_FP4  ? 126
                                   : 0;
    }

    /* A span is the columns of the smallest group. */
    static constexpr int SPANS = CODE == CODE_FP4 ? 8 : 4, SPAN_STEPS = 8 / SPANS;
    static constexpr int SCALE_BYTES = CODE == CODE_BF16 ? 0 : TILE_ROWS * 2; /* of one group in a tile */
    static constexpr int ZERO_BYTES = INTEGER ? TILE_ROWS * BITS / 8 : 0;
    static constexpr int MAX_EXTRA_BYTES = SPANS * (SCALE_BYTES + ZERO_BYTES);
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

using Pair = __nv_bfloat162;
DEVICE Pair as_pair(uint32_t bits) { return *(Pair *)&bits; }
DEVICE uint32_t as_bits(Pair pair) { return *(uint32_t *)&pair; }

/* 2^exponent as a BF16 in each half. */
constexpr __host__ __device__ uint32_t power_pair(int low, int high) {
    return (127 + low) << 7 | (127 + high) << 23;
}

/* For a lane's two rows. */
template <CodeType CODE> struct Scales {
    uint32_t scale; /* one in each half */
    uint32_t zeros; /* as the rows' codes would lie in a word, in both halves */

    __device__ __forceinline__ void load(const uint8_t *scales, const uint8_t *zero_points, bool has_zeros) {
        if (CODE != CODE_BF16) scale = *(const uint32_t *)scales;
        if (CODE == CODE_INT4) zeros = (has_zeros ? *zero_points : 0x88) * 0x10001;
        if (CODE == CODE_INT8) zeros = (has_zeros ? *(const uint16_t *)zero_points : 0x8080) * 0x10001;
    }

    /* A row's zero point, in the form of Codes::tiny. */
    __device__ __forceinline__ float tiny_zero(int row) const {
        return __uint_as_float(CODE == CODE_INT4 ? zeros & 0x000F0000 << 4 * row
                                                 : zeros >> 8 * row & 0x00FF0000);
    }

    /* Both rows' zero points, negated and divided by 2^SCALE_SHIFT. */
    __device__ __forceinline__ Pair offsets() const {
        using L = Layout<CODE>;
        uint32_t both = CODE == CODE_INT4 ? zeros & 0x00F0000F : __byte_perm(zeros, 0, 0x4140);
        return __hmul2(as_pair(both), as_pair(power_pair(L::unshrink(0), L::unshrink(1)) | 0x80008000));
    }
};

/* Where a lane's scales lie in a tile's extras, for COUNT spans from `first` on. `pair` is its first row in
 * the tile, halved. A COUNT of 1 serves where a group is the whole tile, and saves instructions. */
template <CodeType CODE, int COUNT> struct ScalePlaces {
    using L = Layout<CODE>;
    int scales[COUNT], zeros[COUNT];
    bool has_zeros;

    __device__ __forceinline__ ScalePlaces(const Packed &format, int pair, int first)
        : has_zeros(format.has_zeros) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int group = (first + i) * L::SPAN_STEPS * 16 >> format.group_shift;
            scales[i] = settled(group * L::SCALE_BYTES + pair * 4);
            zeros[i] = settled((TILE_COLS >> format.group_shift) * L::SCALE_BYTES + group * L::ZERO_BYTES +
                               pair * L::BITS / 4);
        }
    }

    /* `strip` counts from the one that `pair` is in. */
    __device__ __forceinline__ Scales<CODE> load(const uint8_t *extras, int span, int strip = 0) const {
        Scales<CODE> result;
        result.load(extras + scales[span % COUNT] + strip * 32,
                    extras + zeros[span % COUNT] + strip * 2 * L::BITS, has_zeros);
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
            words[4 * v] = vector.x, words[4 * v + 1] = vector.y;
            words[4 * v + 2] = vector.z, words[4 * v + 3] = vector.w;
        }
    }

    /* Register i of the operand for columns 16 * step on: the codes over 2^(unshrink + SCALE_SHIFT). */
    __device__ __forceinline__ uint32_t tiny(int step, int i) const {
        if constexpr (CODE == CODE_INT4) {
            return words[step] >> 8 * (i / 2) & 0x000F000F << 4 * (i % 2);
        } else if constexpr (CODE == CODE_INT8) {
            return __byte_perm(words[2 * step + i / 2], 0, i % 2 ? 0x4341 : 0x4240);
        } else if constexpr (CODE == CODE_FP8) {
            uint32_t word = words[2 * step + i / 2] << 8 * (1 - i % 2);
            return (word >> 4 & 0x07F007F0) | (word & 0x80008000);
        } else if constexpr (CODE == CODE_FP4) {
            uint32_t word = words[step] << 4 * (3 - i);
            return (word >> 6 & 0x01C001C0) | (word & 0x80008000);
        } else {
            return words[4 * step + i];
        }
    }

    /* The weights themselves. Only the last product rounds. */
    __device__ __forceinline__ void decode(int step, const Scales<CODE> &scales, uint32_t (&a)[4]) const {
        using L = Layout<CODE>;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = tiny(step, i);
            if constexpr (CODE != CODE_BF16) {
                auto own = [&](Pair rows) { return i % 2 ? __high2bfloat162(rows) : __low2bfloat162(rows); };
                Pair factor = as_pair(power_pair(L::unshrink(i % 2), L::unshrink(i % 2))),
                     value = as_pair(a[i]);
                value = L::INTEGER ? __hfma2(value, factor, own(scales.offsets())) : __hmul2(value, factor);
                a[i] = as_bits(__hmul2(value, own(as_pair(scales.scale))));
            }
        }
    }
};
