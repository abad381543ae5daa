/* AVX-512 (F, BW, DQ and VL) with VNNI: a register is a whole line of a panel. */
#include <immintrin.h>

enum { LANES = 16, REGISTERS = 32, DOT_SIGNED = 0 };

#include "backend/cpu/simd/register_block.h"

static inline Reals splat(float x) { return _mm512_set1_ps(x); }
static inline Reals fused(Reals a, Reals b, Reals c) { return _mm512_fmadd_ps(a, b, c); }
static inline Reals larger(Reals x, Reals most) { return _mm512_max_ps(x, most); }
static inline Reals nearest(Reals x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
static inline float sum_lanes(Reals x) { return _mm512_reduce_add_ps(x); }
static inline float largest_lane(Reals x) { return _mm512_reduce_max_ps(x); }

static inline Reals load_f16(const uint16_t *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)halves));
}

static inline Reals load_bf16(const uint16_t *halves) {
    return (Reals)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)halves)) << 16);
}

static inline Reals load_bytes(const uint8_t *bytes) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)bytes)));
}

static inline void store_f16(uint16_t *halves, Reals x) {
    _mm256_storeu_si256((void *)halves, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

static inline Halves load_signed_bytes(const uint8_t *bytes) {
    return (Halves)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)bytes));
}

static inline void widen_f16(Halves halves, Reals out[2]) {
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, 1));
}

static inline Words look_up(Bytes table, Words nibbles) {
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)nibbles);
}

static inline void narrow(const Ints values[BLOCK_PARTS], Bytes out[2]) {
    for (int i = 0; i < 2; i++) out[i] = (Bytes)_mm512_cvtepi32_epi8((__m512i)values[i]);
}

/* In assembly, because GCC 12 copies the sum around the intrinsic and does not fold the broadcast into it. */
static inline Ints add_quad(Ints sum, Words codes, const int32_t *quad) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(*quad));
    return sum;
}

SPECIALIZED void dot_blocks(int rows, int quads, const Words codes[QUADS], const Block *const blocks[],
                            Ints sums[]) {
    /* One input takes two chains, as each step waits for the one before. */
    Ints odd = {0};
    for (int r = 0; r < rows; r++) sums[r] = (Ints){0};
    for (int j = 0; j < quads; j++)
        for (int r = 0; r < rows; r++)
            if (rows == 1 && j % 2)
                odd = add_quad(odd, codes[j], &blocks[r]->quads[j]);
            else
                sums[r] = add_quad(sums[r], codes[j], &blocks[r]->quads[j]);
    sums[0] += odd;
}

#include "backend/cpu/simd/table.h"

const Kernels AVX512_KERNELS = VECTOR_KERNELS("avx512");
