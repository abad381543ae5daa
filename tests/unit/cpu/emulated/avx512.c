/* The AVX-512 kernels with each instruction replaced by plain C, for processors that lack the set. qemu does
 * not emulate it, and Debian 12's SIMDe has only half of these. */
#include <immintrin.h>
#include <math.h>

#include "base/half.h"
#include "base/memory.h"

typedef float F32 __attribute__((vector_size(64)));
typedef int32_t I32 __attribute__((vector_size(64)));
typedef uint16_t U16 __attribute__((vector_size(32)));
typedef uint8_t U8 __attribute__((vector_size(16)));
typedef int8_t I8x32 __attribute__((vector_size(32)));
typedef int16_t I16x32 __attribute__((vector_size(64)));

/* Out of line, which keeps the unrolled kernels quick to compile. */
#define LANEWISE(Type, name, parameters, lane)                                                               \
    static __attribute__((noinline)) Type name parameters {                                                  \
        Type out = {0};                                                                                      \
        for (int i = 0; i < 16; i++) out[i] = lane;                                                          \
        return out;                                                                                          \
    }

static int32_t dot_bytes(uint32_t codes, uint32_t inputs) {
    int32_t sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += (uint8_t)(codes >> shift) * (int8_t)(inputs >> shift);
    return sum;
}

static int32_t look_up_bytes(U8 table, uint32_t indices) {
    uint32_t found = 0;
    for (int shift = 0; shift < 32; shift += 8) found |= (uint32_t)table[indices >> shift & 15] << shift;
    return (int32_t)found;
}

LANEWISE(F32, vbroadcastss, (float x), x)
LANEWISE(F32, vfmaddps, (F32 a, F32 b, F32 c), fmaf(a[i], b[i], c[i]))
LANEWISE(F32, vmaxps, (F32 a, F32 b), a[i] > b[i] ? a[i] : b[i])
LANEWISE(F32, vrndscaleps, (F32 x), nearbyintf(x[i]))
LANEWISE(F32, vcvtph2ps, (U16 x), f16_to_float(x[i]))
LANEWISE(U16, vcvtps2ph, (F32 x), f16_from_float(x[i]))
LANEWISE(U16, vextracti64x4, (I16x32 x, int half), x[16 * half + i])
LANEWISE(I32, vpshufb, (U8 table, I32 indices), look_up_bytes(table, indices[i]))
LANEWISE(I32, vpdpbusd, (I32 sum, I32 codes, int32_t quad), sum[i] + dot_bytes(codes[i], quad))

static float reduce(F32 x, bool largest) {
    for (int width = 8; width > 0; width /= 2)
        for (int i = 0; i < width; i++) x[i] = largest ? MAX(x[i], x[i + width]) : x[i] + x[i + width];
    return x[0];
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-suspicious-include) */
#undef _mm512_roundscale_ps
#undef _mm512_cvtps_ph
#undef _mm512_extracti64x4_epi64
#define _mm512_set1_ps vbroadcastss
#define _mm512_fmadd_ps vfmaddps
#define _mm512_max_ps vmaxps
#define _mm512_roundscale_ps(x, mode) vrndscaleps(x)
#define _mm512_reduce_add_ps(x) reduce(x, false)
#define _mm512_reduce_max_ps(x) reduce(x, true)
#define _mm512_cvtph_ps(x) vcvtph2ps((U16)(x))
#define _mm512_cvtps_ph(x, mode) ((__m256i)vcvtps2ph(x))
#define _mm512_castsi512_si256(x) vextracti64x4((I16x32)(x), 0)
#define _mm512_extracti64x4_epi64(x, half) vextracti64x4((I16x32)(x), half)
#define _mm512_broadcast_i32x4(x) ((U8)(x)) /* only for the next */
#define _mm512_shuffle_epi8(table, indices) vpshufb(table, (I32)(indices))
#define _mm512_cvtepi8_epi16(x) __builtin_convertvector((I8x32)(x), I16x32)
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((U16)(x), I32)
#define _mm512_cvtepu8_epi32(x) __builtin_convertvector((U8)(x), I32)
#define _mm512_cvtepi32_epi8(x) __builtin_convertvector((I32)(x), U8)
#define _mm512_cvtepi32_ps(x) __builtin_convertvector((I32)(x), F32)
#define _mm256_loadu_si256(from) (*(const __m256i_u *)(from))
#define _mm256_storeu_si256(to, x) (*(__m256i_u *)(to) = (x))
#define __asm__(...) sum = vpdpbusd(sum, (I32)codes, *quad) /* of add_quad */
#define AVX512_KERNELS EMULATED_AVX512_KERNELS

#include "backend/cpu/simd/avx512.c"
/* NOLINTEND(bugprone-reserved-identifier,bugprone-suspicious-include) */
