/* What the two ARM64 sets share: all but dot_blocks. */
#pragma once

#include <arm_neon.h>

enum { LANES = 4, REGISTERS = 32, DOT_SIGNED = 1 };

#include "backend/cpu/simd/register_block.h"

static inline Reals splat(float x) { return vdupq_n_f32(x); }
static inline Reals fused(Reals a, Reals b, Reals c) { return vfmaq_f32(c, a, b); }
static inline Reals larger(Reals x, Reals most) { return vmaxnmq_f32(x, most); }
static inline Reals nearest(Reals x) { return vrndnq_f32(x); }
static inline float sum_lanes(Reals x) { return vaddvq_f32(x); }
static inline float largest_lane(Reals x) { return vmaxvq_f32(x); }

static inline Reals load_f16(const uint16_t *halves) { return vcvt_f32_f16((float16x4_t)vld1_u16(halves)); }
static inline Reals load_bf16(const uint16_t *halves) { return (Reals)vshll_n_u16(vld1_u16(halves), 16); }

static inline Reals load_bytes(const uint8_t *bytes) {
    uint32_t four;
    memcpy(&four, bytes, sizeof four);
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
}

static inline void store_f16(uint16_t *halves, Reals x) {
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

static inline Halves load_signed_bytes(const uint8_t *bytes) {
    return (Halves)vmovl_s8((int8x8_t)vld1_u8(bytes));
}

static inline void widen_f16(Halves halves, Reals out[2]) {
    out[0] = vcvt_f32_f16(vget_low_f16((float16x8_t)halves));
    out[1] = vcvt_high_f32_f16((float16x8_t)halves);
}

static inline Words look_up(Bytes table, Words nibbles) {
    return (Words)vqtbl1q_s8(table, (uint8x16_t)nibbles);
}

static inline void narrow(const Ints values[BLOCK_PARTS], Bytes out[2]) {
    for (int i = 0; i < 2; i++, values += 4)
        out[i] = vuzp1q_s8((Bytes)vuzp1q_s16((Shorts)values[0], (Shorts)values[1]),
                           (Bytes)vuzp1q_s16((Shorts)values[2], (Shorts)values[3]));
}

static inline Ints dot_block(int count, const Words codes[QUADS], const Block *block) {
    Ints sum = {0};
    for (int j = 0; j < count; j += 4) {
        Bytes quads = (Bytes)vld1q_s32(block->quads + j);
        sum = vdotq_laneq_s32(sum, (Bytes)codes[j], quads, 0);
        sum = vdotq_laneq_s32(sum, (Bytes)codes[j + 1], quads, 1);
        sum = vdotq_laneq_s32(sum, (Bytes)codes[j + 2], quads, 2);
        sum = vdotq_laneq_s32(sum, (Bytes)codes[j + 3], quads, 3);
    }
    return sum;
}
