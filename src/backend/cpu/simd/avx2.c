/* AVX2 with FMA and F16C. vpmaddubsw saturates at 16 bits, which only 4-bit codes cannot reach in a whole
 * block: 16 products of at most 15 * 127 meet in a lane, or for FP4 8 of at most 24 * 127. */
#include <immintrin.h>

enum { LANES = 8, REGISTERS = 16 };

#include "backend/cpu/simd/vectors.h"

static inline Reals splat(float x) { return _mm256_set1_ps(x); }
static inline Reals fused(Reals a, Reals b, Reals c) { return _mm256_fmadd_ps(a, b, c); }
static inline Reals larger(Reals x, Reals most) { return _mm256_max_ps(x, most); }
static inline Reals nearest(Reals x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }

static inline float sum_lanes(Reals x) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

static inline float largest_lane(Reals x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

static inline Reals load_f16(const uint16_t *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)halves));
}

static inline Reals load_bf16(const uint16_t *halves) {
    return (Reals)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)halves)) << 16);
}

static inline Reals load_bytes(const uint8_t *bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)bytes)));
}

static inline void store_f16(uint16_t *halves, Reals x) {
    _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

static inline Halves load_signed_bytes(const uint8_t *bytes) {
    return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)bytes));
}

static inline void widen_f16(Halves halves, Reals out[2]) {
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1));
}

static inline Words look_up(Bytes table, Words nibbles) {
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)nibbles);
}

static inline void narrow(const Ints values[BLOCK_PARTS], Bytes out[2]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                                       _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    out[0] = (Bytes)_mm256_castsi256_si128(bytes);
    out[1] = (Bytes)_mm256_extracti128_si256(bytes, 1);
}

/* Of 8-bit codes it takes the `high` or the low nibbles. Both halves of a panel share each broadcast, since
 * loads are scarcer than arithmetic. */
SPECIALIZED void add_nibbles(CodeType code, bool high, const Codes *codes, Blocks blocks,
                             float out[][PANEL_ROWS]) {
    Shorts pairs[FEW_ROWS][SLICES];
#pragma GCC unroll 8
    for (int j = 0; j < block_quads(code); j++) {
        Words quads[SLICES];
        for (int s = 0; s < SLICES; s++)
            if (code != CODE_INT8)
                quads[s] = load_nibbles(code, codes->lines, j, s);
            else
                quads[s] = (high ? high_nibbles : low_nibbles)(load_words(codes->lines, j, s));
        for (int r = 0; r < blocks.rows; r++)
            for (int s = 0; s < SLICES; s++) {
                __m256i inputs = _mm256_set1_epi32(block_at(blocks, r)->quads[j]);
                Shorts more = (Shorts)_mm256_maddubs_epi16((__m256i)quads[s], inputs);
                pairs[r][s] = j == 0 ? more : pairs[r][s] + more;
                /* Otherwise GCC reorders the additions, and runs out of registers. */
                __asm__ volatile("" : "+x"(pairs[r][s]));
            }
    }
    for (int r = 0; r < blocks.rows; r++)
        for (int s = 0; s < SLICES; s++) {
            Ints sums = (Ints)_mm256_madd_epi16((__m256i)pairs[r][s], _mm256_set1_epi16(1));
            add_scaled(sums, codes->zeros[s], codes->scales[s], block_at(blocks, r), out[r] + s * LANES);
        }
}

SPECIALIZED void add_block(CodeType code, const Codes *codes, Blocks blocks, float out[][PANEL_ROWS]) {
    if (code != CODE_INT8) {
        add_nibbles(code, false, codes, blocks, out);
        return;
    }
    /* As two 4-bit codes. The zero point is split likewise, which keeps both sums small. */
    Codes low = *codes, high = *codes;
    for (int s = 0; s < SLICES; s++) {
        high.zeros[s] = nearest(codes->zeros[s] * 0.0625F);
        high.scales[s] *= 16;
        low.zeros[s] -= high.zeros[s] * 16;
    }
    add_nibbles(code, false, &low, blocks, out);
    add_nibbles(code, true, &high, blocks, out);
}

#include "backend/cpu/simd/table.h"

const Kernels AVX2_KERNELS = VECTOR_KERNELS("avx2");
