/* Turns packed codes into an mma's A operand: weight = BF16((code - zero) * scale), the same in every kernel.
 * A word interleaves its operand registers, so that a shift and a mask pick both halves of one. */
#pragma once

#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/packed.h"

template <CodeType CODE> struct Layout {
    static constexpr int BITS = CODE == CODE_BF16 ? 16 : CODE == CODE_INT8 || CODE == CODE_FP8 ? 8 : 4;
    static constexpr int VECTORS = BITS / 4; /* 16-byte loads of a lane in half a strip */
    static constexpr int STRIP_BYTES = STRIP_ROWS * TILE_COLS * BITS / 8;
    static constexpr int CODE_BYTES = TILE_STRIPS * STRIP_BYTES;
    /* Scales and zero points at the smallest group. */
    static constexpr int MAX_EXTRA_BYTES = CODE == CODE_BF16  ? 0
                                           : CODE == CODE_FP4 ? 8 * TILE_ROWS * 2
                                                              : 4 * TILE_ROWS * (16 + BITS) / 8;
    static constexpr int STEPS_PER_SCALE =
        CODE == CODE_FP4 ? 1 : 2; /* in mma steps of 16 columns, at least */
};

/* Calls f with a value whose ::VALUE is `code` as a constant. */
template <CodeType CODE> struct CodeConstant { static constexpr CodeType VALUE = CODE; };

template <typename F> static void with_code(int code, F f) {
    switch (code) {
    case CODE_INT4: return f(CodeConstant<CODE_INT4>());
    case CODE_INT8: return f(CodeConstant<CODE_INT8>());
    case CODE_FP8: return f(CodeConstant<CODE_FP8>());
    case CODE_FP4: return f(CodeConstant<CODE_FP4>());
    default: return f(CodeConstant<CODE_BF16>());
    }
}

/* For a lane's two rows, each value in both halves of a word. */
struct Scales {
    uint32_t scale[2], offset[2];
};

constexpr uint32_t PAIR_ONE = 0x3F803F80, PAIR_MINUS_ONE = 0xBF80BF80, PAIR_MINUS_ZERO = 0x80008000;
constexpr uint32_t PAIR_128 = 0x43004300; /* its last seven bits count in ones */

/* `extras` follows a tile's codes. `pair` is the lane's first row in the tile, halved. */
template <CodeType CODE>
DEVICE Scales load_scales(const Packed &format, const uint8_t *extras, int pair, int col) {
    Scales result = {};
    if (CODE == CODE_BF16) return result;
    int at = (col >> format.group_shift) * (TILE_ROWS / 2) + pair;
    uint32_t scales = ((const uint32_t *)extras)[at];
    result.scale[0] = __byte_perm(scales, 0, 0x1010);
    result.scale[1] = __byte_perm(scales, 0, 0x3232);
    const uint8_t *zeros = extras + (TILE_COLS * TILE_ROWS * 2 >> format.group_shift);
    if (CODE == CODE_INT4) {
        uint32_t both = format.has_zeros ? zeros[at] : 0x88;
        result.offset[0] = (both & 15) * 0x10001 + (PAIR_128 | PAIR_MINUS_ZERO);
        result.offset[1] = (both >> 4) * 0x10001 + (PAIR_128 | PAIR_MINUS_ZERO);
    } else if (CODE == CODE_INT8 && format.has_zeros) {
        uint32_t both = ((const uint16_t *)zeros)[at];
        float first = 128 - (int)(both & 255), second = 128 - (int)(both >> 8);
        result.offset[0] = narrow_pair(first, first);
        result.offset[1] = narrow_pair(second, second);
    }
    return result;
}

/* (word & mask) ^ bits, in one instruction. */
DEVICE uint32_t pick(uint32_t word, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

/* A lane's share of half a strip. */
template <CodeType CODE> struct Codes {
    uint32_t words[Layout<CODE>::BITS];

    __device__ __forceinline__ void load(const uint8_t *strip, int half, int lane) {
#pragma unroll
        for (int v = 0; v < Layout<CODE>::VECTORS; v++) {
            uint4 vector = ((const uint4 *)strip)[(half * Layout<CODE>::VECTORS + v) * 32 + lane];
            words[4 * v] = vector.x, words[4 * v + 1] = vector.y;
            words[4 * v + 2] = vector.z, words[4 * v + 3] = vector.w;
        }
    }

    /* Register i of the operand before scaling; exact. */
    __device__ __forceinline__ uint32_t centred(int step, int i, uint32_t offset) const {
        if constexpr (CODE == CODE_INT4) {
            return fma_pair(pick(words[step] >> 4 * i, 0x000F000F, PAIR_128), PAIR_ONE, offset);
        } else if constexpr (CODE == CODE_INT8) {
            /* 128 + the low seven bits, less 128 or 256 by the top bit, is code - 128. */
            uint32_t word = words[2 * step + i / 2] >> 8 * (i % 2);
            uint32_t value = fma_pair(pick(word, 0x00800080, 0x43804380), PAIR_MINUS_ONE,
                                      pick(word, 0x007F007F, PAIR_128));
            return fma_pair(value, PAIR_ONE, offset);
        } else if constexpr (CODE == CODE_FP8) {
            /* The bits go to BF16's fields as they are; a factor of 2^120 or 2^126 mends the exponent's bias.
             */
            uint32_t word = words[2 * step + i / 2] << 8 * (1 - i % 2);
            return fma_pair(pick(word >> 4, 0x07F007F0, word & 0x80008000), 0x7B807B80, PAIR_MINUS_ZERO);
        } else {
            uint32_t word = words[step] << 4 * (3 - i);
            return fma_pair(pick(word >> 6, 0x01C001C0, word & 0x80008000), 0x7E807E80, PAIR_MINUS_ZERO);
        }
    }

    /* The weights of columns 16 * step to 16 * step + 15. */
    __device__ __forceinline__ void decode(int step, const Scales &scales, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (CODE == CODE_BF16)
                a[i] = words[4 * step + i];
            else
                a[i] = fma_pair(centred(step, i, scales.offset[i % 2]), scales.scale[i % 2], PAIR_MINUS_ZERO);
        }
    }
};
