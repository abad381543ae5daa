#include "checkpoint/dummy.h"

#include <math.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/mix.h"
#include "checkpoint/scale.h"

#define EACH_BYTE 0x0101010101010101ULL
#define EACH_HALF 0x0001000100010001ULL

typedef struct {
    Matrix matrix;
    uint64_t key;
    uint64_t keep, add; /* a word of codes is (random bits & keep) + add */
    float least_scale;
    int32_t order[]; /* then the name */
} Dummy;

static uint64_t name_key(const char *name, uint64_t seed) { return XXH64(name, strlen(name), seed); }

/* Turns E4M3's two NaNs into its largest values. */
static uint64_t without_nans(uint64_t word) {
    return word ^ (((word & 0x7F * EACH_BYTE) + EACH_BYTE) >> 7 & EACH_BYTE);
}

static uint64_t code_word(uint64_t key, uint64_t keep, uint64_t add, bool is_fp8) {
    return is_fp8 ? without_nans(mix64(key)) : (mix64(key) & keep) + add;
}

static void fill_codes(const Dummy *dummy, uint64_t key, uint8_t *codes, size_t bytes) {
    uint64_t keep = dummy->keep, add = dummy->add;
    bool is_fp8 = dummy->matrix.format.code == CODE_FP8;
    for (size_t i = 0; i < bytes / 8; i++) {
        uint64_t word = code_word(key + i, keep, add, is_fp8);
        memcpy(codes + 8 * i, &word, 8);
    }
    uint64_t last = code_word(key + bytes / 8, keep, add, is_fp8);
    memcpy(codes + bytes / 8 * 8, &last, bytes % 8);
}

/* The random sign also cancels the mean of symmetric codes, which run from -8 to 7. */
static float random_scale(const Dummy *dummy, uint64_t bits) {
    MatrixFormat format = dummy->matrix.format;
    if (format.code == CODE_FP4) return (float)(8 + (bits & 7)) / 8; /* as in files: positive, and E4M3 */
    float size = dummy->least_scale * (1 + (float)(uint32_t)(bits >> 40) * 0x1p-24F);
    return scale_round(format.scale, size * (float)((int)(bits >> 8 & 2) - 1));
}

static void read_rows(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    const Dummy *dummy = (const Dummy *)matrix;
    size_t row_bytes = matrix_row_bytes(matrix), groups = (size_t)matrix_groups(matrix);
    uint64_t zero_mask = matrix->format.code == CODE_INT4 ? 15 : 255;
    for (size_t r = 0; r < (size_t)rows; r++) {
        uint64_t key = mix64(dummy->key + (uint64_t)first_row + r);
        fill_codes(dummy, key, out.codes + r * row_bytes, row_bytes);
        for (size_t g = 0; g < groups; g++) {
            uint64_t bits = mix64(key - 1 - g);
            out.scales[r * groups + g] = random_scale(dummy, bits);
            if (matrix->format.has_zeros) out.zeros[r * groups + g] = (uint8_t)(bits & zero_mask);
        }
    }
}

/* Root mean squares of values drawn evenly from one octave and from two, in units of the least. */
static const float ONE_OCTAVE = 1.528F, TWO_OCTAVES = 2.415F;

static void set_deviation(Dummy *dummy, float deviation) {
    MatrixFormat format = dummy->matrix.format;
    float zero_spread = format.has_zeros ? sqrtf(2) : 1;
    dummy->keep = UINT64_MAX;
    switch (format.code) {
    case CODE_BF16:
        dummy->keep = 0x80FF * EACH_HALF;
        dummy->add = bf16_from_float(deviation / TWO_OCTAVES) * EACH_HALF;
        break;
    case CODE_F16:
        dummy->keep = 0x87FF * EACH_HALF;
        dummy->add = f16_from_float(deviation / TWO_OCTAVES) * EACH_HALF;
        break;
    /* Each constant is the root mean square of evenly drawn codes. */
    case CODE_INT4: dummy->least_scale = deviation / (4.62F * zero_spread * ONE_OCTAVE); break;
    case CODE_INT8: dummy->least_scale = deviation / (73.9F * zero_spread * ONE_OCTAVE); break;
    case CODE_FP8: dummy->least_scale = deviation / (107.2F * ONE_OCTAVE); break;
    case CODE_FP4: dummy->matrix.tensor_scale = deviation / (2.93F * ONE_OCTAVE); break;
    }
}

static void shuffle(int32_t *order, int count, uint64_t key) {
    for (int i = 0; i < count; i++) {
        int other = (int)(mix64(key + (uint64_t)i) % (uint64_t)(i + 1));
        order[i] = order[other];
        order[other] = i;
    }
}

Matrix *dummy_matrix(const DummyOptions *options) {
    CHECK(options->rows > 0 && options->cols > 0 && options->cols % 8 == 0);
    const char *given_name = options->name ? options->name : "dummy";
    size_t order_count = options->shuffled ? (size_t)options->cols : 0, name_bytes = strlen(given_name) + 1;
    Dummy *dummy = xcalloc(1, sizeof *dummy + order_count * sizeof(int32_t) + name_bytes);
    Matrix *matrix = &dummy->matrix;
    *matrix = (Matrix){.name = memcpy(dummy->order + order_count, given_name, name_bytes),
                       .rows = options->rows,
                       .cols = options->cols,
                       .format = options->format,
                       .tensor_scale = 1,
                       .order = options->shuffled ? dummy->order : NULL,
                       .read = read_rows};
    MatrixFormat *format = &matrix->format;
    if (format->group <= 0 || format->group > matrix->cols || code_bits(format->code) == 16)
        format->group = matrix->cols;
    if (format->code != CODE_INT4 && format->code != CODE_INT8) format->has_zeros = false;
    dummy->key = name_key(given_name, options->seed);
    set_deviation(dummy, options->deviation > 0 ? options->deviation : 1 / sqrtf((float)options->cols));
    shuffle(dummy->order, (int)order_count, ~dummy->key);
    return matrix;
}

void dummy_vector(const char *name, uint64_t seed, float mean, float deviation, int count, float *out) {
    uint64_t key = name_key(name, seed);
    for (int i = 0; i < count; i++) {
        float unit = (float)(uint32_t)(mix64(key + (uint64_t)i) >> 40) * 0x1p-23F - 1;
        out[i] = mean + deviation * sqrtf(3) * unit;
    }
}
