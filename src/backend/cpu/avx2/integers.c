/* Integer codes times activations rounded to 8 bits, with a scale for each block of 32.
 *
 * vpmaddubsw saturates at 16 bits, which 4-bit codes cannot reach in a whole block: 16 products of at most
 * 15 * 127 meet in a lane. An 8-bit code is therefore taken as two 4-bit ones. */
#include "backend/cpu/avx2/avx2.h"
#include "base/memory.h"

enum { QUADS = BLOCK_COLS / 4 };

/* Of every eight columns the four even ones come first, as they do among the halves of a word of 4-bit codes.
 * For 8-bit codes the order is plain. */
typedef struct {
    int32_t quads[QUADS];
    float scale, sum; /* x = scale * value; the sum is of the values */
} Block;

static void quantize_block(const __m256 x[4], bool even_first, Block *block) {
    __m256 most = _mm256_setzero_ps();
    for (int i = 0; i < 4; i++) most = _mm256_max_ps(most, _mm256_andnot_ps(_mm256_set1_ps(-0.0F), x[i]));
    float peak = largest_lane(most);
    __m256 factor = _mm256_set1_ps(peak > 0x1p-120F ? 127 / peak : 0), rounded[4], sum = _mm256_setzero_ps();
    __m256i values[4];
    for (int i = 0; i < 4; i++) {
        rounded[i] =
            _mm256_round_ps(_mm256_mul_ps(x[i], factor), _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
        values[i] = _mm256_cvtps_epi32(rounded[i]);
        sum = _mm256_add_ps(sum, rounded[i]); /* in floats, so that a NaN reaches the result */
    }
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(values[0], values[1]),
                                       _mm256_packs_epi32(values[2], values[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    if (even_first)
        bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(_mm_setr_epi8(
                                               0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15)));
    _mm256_storeu_si256((void *)block->quads, bytes);
    block->scale = peak / 127;
    block->sum = sum_lanes(sum);
}

void avx2_quantize(const Matrix *matrix, const float *x, void *input) {
    Block *block = input;
    for (int first = 0; first < matrix->cols; first += BLOCK_COLS) {
        __m256 parts[4];
        for (int i = 0, k = first; i < 4; i++, k += LANES)
            parts[i] = k < matrix->cols ? _mm256_loadu_ps(x + k) : _mm256_setzero_ps();
        quantize_block(parts, matrix->format.code == CODE_INT4, block++);
    }
}

static inline __m256i low_nibbles(__m256i words) { return _mm256_and_si256(words, _mm256_set1_epi8(15)); }
static inline __m256i high_nibbles(__m256i words) { return low_nibbles(_mm256_srli_epi16(words, 4)); }

/* One block of eight matrix rows stays in registers while all inputs pass by. */
SPECIALIZED void accumulate(const __m256i codes[QUADS], __m256 zeros, __m256 scales, const uint8_t *blocks,
                            size_t stride, int rows, float *out) {
    for (int r = 0; r < rows; r++, blocks += stride, out += PANEL_ROWS) {
        const Block *block = (const Block *)blocks;
        __m256i pairs = _mm256_maddubs_epi16(codes[0], _mm256_set1_epi32(block->quads[0]));
        for (int j = 1; j < QUADS; j++)
            pairs =
                _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes[j], _mm256_set1_epi32(block->quads[j])));
        __m256 dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        dot = _mm256_fnmadd_ps(zeros, _mm256_set1_ps(block->sum), dot);
        __m256 scale = _mm256_mul_ps(scales, _mm256_set1_ps(block->scale));
        _mm256_storeu_ps(out, _mm256_fmadd_ps(dot, scale, _mm256_loadu_ps(out)));
    }
}

SPECIALIZED void multiply_block(CodeType code, const uint8_t *lines, int half, __m256 zeros, __m256 scales,
                                const uint8_t *blocks, size_t stride, int rows, float *out) {
    __m256i codes[QUADS];
    if (code == CODE_INT4) {
        for (int j = 0; j < QUADS; j += 2) {
            codes[j] = low_nibbles(load_words(lines, j / 2, half));
            codes[j + 1] = high_nibbles(load_words(lines, j / 2, half));
        }
        accumulate(codes, zeros, scales, blocks, stride, rows, out);
        return;
    }
    /* The zero point is split like the code, which keeps both sums small. */
    __m256 high_zeros = _mm256_floor_ps(_mm256_mul_ps(zeros, _mm256_set1_ps(0.0625F)));
    __m256 low_zeros = _mm256_fnmadd_ps(high_zeros, _mm256_set1_ps(16), zeros);
    for (int j = 0; j < QUADS; j++) codes[j] = low_nibbles(load_words(lines, j, half));
    accumulate(codes, low_zeros, scales, blocks, stride, rows, out);
    for (int j = 0; j < QUADS; j++) codes[j] = high_nibbles(load_words(lines, j, half));
    accumulate(codes, high_zeros, _mm256_mul_ps(scales, _mm256_set1_ps(16)), blocks, stride, rows, out);
}

static inline __m256 load_zeros(const uint8_t *zeros) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)zeros)));
}

SPECIALIZED void multiply(CodeType code, const Packed *packed, int panel, const uint8_t *blocks, int rows,
                          float out[][PANEL_ROWS]) {
    const MatrixFormat format = packed->matrix->format;
    const int cols = packed->matrix->cols, block_lines = code_bits(code);
    const uint8_t *lines = panel_codes(packed, panel);
    size_t stride = input_bytes(cols), at = panel_group(packed, panel, 0);
    for (int k = 0; k < cols; at += PANEL_ROWS) {
        __m256 scales[HALVES], zeros[HALVES];
        __builtin_prefetch(packed->scales + (at + 16 * PANEL_ROWS) * scale_bytes(format.scale));
        if (format.has_zeros) __builtin_prefetch(packed->zeros + at + 16 * PANEL_ROWS);
        for (int half = 0; half < HALVES; half++) {
            scales[half] = load_scales(packed, format.scale, at + half * LANES);
            zeros[half] = format.has_zeros ? load_zeros(packed->zeros + at + half * LANES)
                                           : _mm256_set1_ps(code == CODE_INT4 ? 8 : 128);
        }
        for (int end = MIN(k + format.group, cols); k < end; k += BLOCK_COLS) {
            prefetch_lines(lines, block_lines);
            multiply_block(code, lines, 0, zeros[0], scales[0], blocks, stride, rows, out[0]);
            multiply_block(code, lines, 1, zeros[1], scales[1], blocks, stride, rows, out[0] + LANES);
            lines += block_lines * LINE_BYTES;
            blocks += sizeof(Block);
        }
    }
}

void avx2_multiply_integers(const Packed *packed, int panel, const void *inputs, int rows,
                            float out[][PANEL_ROWS]) {
    bool narrow = packed->matrix->format.code == CODE_INT4;
    if (rows > 1) {
        memset(out, 0, rows * sizeof *out);
        if (narrow)
            multiply(CODE_INT4, packed, panel, inputs, rows, out);
        else
            multiply(CODE_INT8, packed, panel, inputs, rows, out);
        return;
    }
    float sums[1][PANEL_ROWS] = {{0}}; /* a local, which can stay in registers */
    if (narrow)
        multiply(CODE_INT4, packed, panel, inputs, 1, sums);
    else
        multiply(CODE_INT8, packed, panel, inputs, 1, sums);
    memcpy(out, sums, sizeof sums);
}
