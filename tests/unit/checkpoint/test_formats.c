/* Each format is written here one field at a time, and must read back exactly in any range of rows or inputs.
 */
#include "base/half.h"
#include "base/mix.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/scratch.h"
#include "checkpoint/slices.h"

enum { ROWS = 152, COLS = 160 }; /* several tiles, and the last one short */

typedef enum { GPTQ_V1, GPTQ_V2, AWQ, PACKED, PACKED_OLD_ZEROS, UNPACKED } Layout;

typedef struct {
    Layout layout;
    int bits, group;
    bool reordered;
} Case;

static uint32_t code_at(Case c, int row, int col) { return mix64(row * COLS + col) % (1U << c.bits); }
static uint32_t zero_at(Case c, int row, int group) { return mix64(~(row * COLS + group)) % (1U << c.bits); }
static float scale_at(int row, int group) { return (float)((row * 7 + group * 3) % 31 - 15) / 64; }
static int group_at(Case c, int col) { return (c.reordered ? col * 37 % COLS : col) / c.group; }

typedef struct {
    uint32_t words[ROWS * COLS];
} Words;

/* Fields fill the words `first`, `first + step` and so on. */
static void set_field(Words *tensor, int first, int step, int field, int bits, uint32_t value) {
    tensor->words[first + field * bits / 32 * step] |= value << field * bits % 32;
}

static void add_matrix(Scratch *scratch, const char *name, const char *dtype, int rows, int cols,
                       const void *data) {
    char shape[32];
    snprintf(shape, sizeof shape, "%d,%d", rows, cols);
    size_t bytes = strstr(dtype, "32") ? 4 : strstr(dtype, "16") ? 2 : 1;
    add_tensor(scratch, name, dtype, shape, data, (size_t)rows * (size_t)cols * bytes);
}

static int awq_field(int row) { return row / 8 * 8 + (int[]){0, 4, 1, 5, 2, 6, 3, 7}[row % 8]; }

static void add_codes(Scratch *scratch, Case c) {
    Words codes = {0};
    int row_words = COLS * c.bits / 32;
    for (int n = 0; n < ROWS; n++) {
        for (int k = 0; k < COLS; k++) {
            uint32_t code = code_at(c, n, k);
            if (c.layout <= GPTQ_V2) set_field(&codes, n, ROWS, k, c.bits, code);
            if (c.layout == AWQ) set_field(&codes, k * ROWS / 8, 1, awq_field(n), 4, code);
            if (c.layout == UNPACKED) code = (code - 128) & 255;
            if (c.layout >= PACKED) set_field(&codes, n * row_words, 1, k, c.bits, code);
        }
    }
    if (c.layout <= GPTQ_V2)
        add_matrix(scratch, "m.qweight", "I32", row_words, ROWS, &codes);
    else if (c.layout == AWQ)
        add_matrix(scratch, "m.qweight", "I32", COLS, ROWS / 8, &codes);
    else if (c.layout == UNPACKED)
        add_matrix(scratch, "m.weight", "I8", ROWS, COLS, &codes);
    else
        add_matrix(scratch, "m.weight_packed", "I32", ROWS, row_words, &codes);
}

static void add_groups_by_column(Scratch *scratch, Case c) {
    int groups = CEIL_DIV(COLS, c.group), words = ROWS * c.bits / 32;
    uint16_t scales[ROWS * COLS];
    Words zeros = {0};
    for (int n = 0; n < ROWS; n++) {
        for (int g = 0; g < groups; g++) {
            scales[g * ROWS + n] = f16_from_float(scale_at(n, g));
            set_field(&zeros, g * words, 1, c.layout == AWQ ? awq_field(n) : n, c.bits, zero_at(c, n, g));
        }
    }
    for (int i = 0; c.layout == GPTQ_V1 && i < groups * words; i++)
        zeros.words[i] -= c.bits == 4 ? 0x11111111 : 0x01010101;
    add_matrix(scratch, "m.scales", "F16", groups, ROWS, scales);
    add_matrix(scratch, "m.qzeros", "I32", groups, words, &zeros);
}

static void add_groups_by_row(Scratch *scratch, Case c) {
    int groups = CEIL_DIV(COLS, c.group);
    float scales[ROWS * COLS];
    int8_t signed_zeros[ROWS * COLS];
    Words zeros = {0};
    for (int n = 0; n < ROWS; n++) {
        for (int g = 0; g < groups; g++) {
            scales[n * groups + g] = scale_at(n, g);
            signed_zeros[n * groups + g] = (int8_t)((int)zero_at(c, n, g) - (1 << (c.bits - 1)));
            set_field(&zeros, g, groups, n, c.bits, zero_at(c, n, g));
        }
    }
    add_matrix(scratch, "m.weight_scale", "F32", ROWS, groups, scales);
    if (c.layout == PACKED)
        add_matrix(scratch, "m.weight_zero_point", "I32", ROWS * c.bits / 32, groups, &zeros);
    else
        add_matrix(scratch, "m.weight_zero_point", "I8", ROWS, groups, signed_zeros);
}

static void add_g_idx(Scratch *scratch, const char *name, Case c) {
    int32_t groups[COLS];
    for (int k = 0; k < COLS; k++) groups[k] = group_at(c, k);
    add_tensor(scratch, name, "I32", "160", groups, sizeof groups);
}

static void assert_rows(const Matrix *matrix, const float *expected) {
    for (int first = 0; first < matrix->rows; first += 13) {
        int rows = first ? 1 + (int)(mix64(first) % (matrix->rows - first)) : matrix->rows;
        float *found = xcalloc((size_t)rows * matrix->cols, sizeof *found);
        matrix_dequantize(matrix, first, rows, found);
        for (int i = 0; i < rows * matrix->cols; i++)
            if (found[i] != expected[first * matrix->cols + i])
                fail_msg("row %d, column %d", first + i / matrix->cols, i % matrix->cols);
        free(found);
    }
}

/* matrix_dequantize asks for 64 rows at most, so compare one large read with single rows. */
static void assert_whole_read(const Matrix *matrix) {
    size_t bytes = matrix_row_bytes(matrix);
    static uint8_t whole[2 * ROWS * COLS], one[2 * COLS], zeros[ROWS * COLS];
    static float scales[ROWS * COLS];
    matrix->read(matrix, 0, matrix->rows, (MatrixRows){whole, scales, zeros});
    for (int row = 0; row < matrix->rows; row++) {
        matrix->read(matrix, row, 1, (MatrixRows){one, scales, zeros});
        assert_memory_equal(one, whole + row * bytes, bytes);
    }
}

/* Padding counts as a product does: each stored column adds to the input that it names. */
static void assert_slice(const Matrix *matrix, Picks picks, const float *expected) {
    Matrix *slice = slice_inputs(matrix, picks);
    int group = slice->format.group, least = slice->format.code == CODE_FP4 ? 16 : 32;
    assert_true(slice->cols % 8 == 0 && (group == slice->cols || group % least == 0));
    if (picks.list == matrix->order && picks.first % slice_unit(matrix) == 0)
        assert_true(slice->cols == picks.count && !slice->order);
    const int32_t *order = slice->order;
    slice->order = NULL;
    float *weights = xcalloc((size_t)slice->rows * slice->cols, sizeof *weights);
    matrix_dequantize(slice, 0, slice->rows, weights);
    for (int n = 0; n < slice->rows; n++) {
        float sums[COLS] = {0};
        for (int k = 0; k < slice->cols; k++) sums[order ? order[k] : k] += weights[n * slice->cols + k];
        for (int i = 0; i < picks.count; i++)
            if (sums[i] != expected[n * matrix->cols + pick(picks, i)])
                fail_msg("row %d, input %d of those from %d on", n, i, picks.first);
    }
    free(weights);
    free(slice);
}

static void assert_slices(const Matrix *matrix, const float *expected) {
    for (int first = 0; first < matrix->cols; first += 8) {
        for (int count = matrix->cols - first; count > 0; count -= 40) {
            assert_slice(matrix, (Picks){first, count, NULL}, expected);
            if (matrix->order) assert_slice(matrix, (Picks){first, count, matrix->order}, expected);
        }
    }
}

/* Opens the tensors added so far as module "m". With no `expected` weights, it must be refused. */
static void check(Scratch *scratch, const char *settings, int rows, int cols, const float *expected) {
    put_shard(scratch, "model.safetensors");
    json_t *config = json_pack("{so}", "quantization_config", parse_quoted(settings));
    scratch->error.message[0] = 0;
    Checkpoint *checkpoint = checkpoint_open(&(CheckpointOptions){.folder = scratch->folder},
                                             (Config){config, "config", &scratch->error});
    assert_non_null(checkpoint);
    const Matrix *matrix = checkpoint_matrix(checkpoint, "m", (MatrixSpec){.rows = rows, .cols = cols});
    if (expected) {
        assert_string_equal(scratch->error.message, "");
        assert_rows(matrix, expected);
        assert_whole_read(matrix);
        assert_slices(matrix, expected);
    } else {
        assert_null(matrix);
    }
    checkpoint_close(checkpoint);
    json_decref(config);
}

static void check_integers(Scratch *scratch, Case c) {
    static float expected[ROWS * COLS];
    for (int n = 0; n < ROWS; n++)
        for (int k = 0, g; k < COLS; k++) {
            g = group_at(c, k);
            expected[n * COLS + k] = ((float)code_at(c, n, k) - (float)zero_at(c, n, g)) * scale_at(n, g);
        }
    add_codes(scratch, c);
    (c.layout <= AWQ ? add_groups_by_column : add_groups_by_row)(scratch, c);
    if (c.layout != AWQ) add_g_idx(scratch, c.layout < AWQ ? "m.g_idx" : "m.weight_g_idx", c);
    /* The settings say GPTQ throughout: the tensors decide. */
    char *settings = xasprintf("{'quant_method': 'gptq', 'sym': false, 'group_size': %d, 'format': '%s'}",
                               c.group, c.layout == GPTQ_V2 ? "gptq_v2" : "gptq");
    check(scratch, settings, ROWS, COLS, expected);
    free(settings);
}

static void integer_formats_read_back_exactly(void **state) {
    static const int groups[] = {32, 64, 128, COLS};
    for (Layout layout = GPTQ_V1; layout <= UNPACKED; layout++)
        for (int bits = layout == UNPACKED ? 8 : 4; bits <= (layout == AWQ ? 4 : 8); bits += 4)
            for (size_t i = 0; i < COUNT_OF(groups); i++)
                for (int reordered = 0; reordered <= (layout != AWQ); reordered++)
                    check_integers(*state, (Case){layout, bits, groups[i], reordered});
}

static void symmetric_gptq_sets_its_zero_points_aside(void **state) {
    Case c = {GPTQ_V1, 4, 32, false};
    static float expected[ROWS * COLS];
    for (int i = 0; i < ROWS * COLS; i++)
        expected[i] = ((float)code_at(c, i / COLS, i % COLS) - 8) * scale_at(i / COLS, i % COLS / 32);
    add_codes(*state, c);
    add_groups_by_column(*state, c);
    check(*state, "{'quant_method': 'gptq', 'sym': true}", ROWS, COLS, expected);
}

static void fp8_scales_cover_a_tensor_a_row_or_a_block(void **state) {
    /* Codes with their values by the definition of E4M3: the least, a subnormal, normals and the largest. */
    static const uint8_t samples[] = {0x01, 0x87, 0x08, 0x38, 0xC5, 0x7E, 0x00};
    static const float values[] = {0x1p-9F, -0x7p-9F, 0x1p-6F, 1, -3.25F, 448, 0};
    static const struct {
        const char *name, *shape;
        int rows, cols;
    } blocks[] = {{"m.weight_scale", "", ROWS, COLS},
                  {"m.weight_scale", "1", ROWS, COLS},
                  {"m.weight_scale", "152,1", 1, COLS},
                  {"m.weight_scale", "152", 1, COLS},
                  {"m.weight_scale_inv", "2,2", 128, 128}};
    static uint8_t codes[ROWS * COLS];
    static float expected[ROWS * COLS], scales[ROWS];
    for (int i = 0; i < ROWS; i++) scales[i] = (float)(i + 2) / 8;
    for (size_t b = 0; b < COUNT_OF(blocks); b++) {
        int across = CEIL_DIV(COLS, blocks[b].cols), down = CEIL_DIV(ROWS, blocks[b].rows);
        for (int i = 0; i < ROWS * COLS; i++) {
            codes[i] = samples[i % 7];
            expected[i] =
                values[i % 7] * scales[i / COLS / blocks[b].rows * across + i % COLS / blocks[b].cols];
        }
        add_matrix(*state, "m.weight", "F8_E4M3", ROWS, COLS, codes);
        add_tensor(*state, blocks[b].name, "F32", blocks[b].shape, scales, 4 * (size_t)(across * down));
        check(*state, "{'quant_method': 'fp8', 'weight_block_size': [128, 128]}", ROWS, COLS, expected);
    }
}

static void add_nvfp4(Scratch *scratch, const char *codes, const char *tensor_scale, float value) {
    const char *all = "\x10\x32\x54\x76\x98\xBA\xDC\xFE\x10\x32\x54\x76\x98\xBA\xDC\xFE";
    add_matrix(scratch, codes, "U8", 1, 16, all);
    add_matrix(scratch, "m.weight_scale", "F8_E4M3", 1, 2, "\x38\x44"); /* 1 and 3 */
    add_tensor(scratch, tensor_scale, "F32", "", &value, sizeof value);
}

static void the_two_nvfp4_tensor_scales_are_reciprocals(void **state) {
    static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    float expected[32];
    for (int k = 0; k < 32; k++) expected[k] = sizes[k % 8] * (k & 8 ? -1.0F : 1) * (k < 16 ? 1.0F : 3) / 8;
    add_nvfp4(*state, "m.weight", "m.weight_scale_2", 0.125F);
    check(*state, "{}", 1, 32, expected);
    add_nvfp4(*state, "m.weight_packed", "m.weight_global_scale", 8);
    check(*state, "{}", 1, 32, expected);
}

static void f32_weights_round_to_bf16(void **state) {
    const float stored[8] = {1, -2.5F, 1 + 0x1p-9F, 1 + 0x3p-9F}, expected[8] = {1, -2.5F, 1, 1 + 0x1p-7F};
    add_matrix(*state, "m.weight", "F32", 1, 8, stored);
    check(*state, "{}", 1, 8, expected);
}

static void refuse(Scratch *scratch, const char *settings, int rows, int cols, const char *words) {
    check(scratch, settings, rows, cols, NULL);
    assert_says(&scratch->error, words);
}

static void what_would_give_wrong_weights_is_refused(void **state) {
    Case gptq = {GPTQ_V1, 4, 32, false}, packed = {PACKED, 8, 32, false};
    static const float scales[ROWS * 10];
    add_codes(*state, gptq);
    add_groups_by_column(*state, gptq);
    refuse(*state, "{'quant_method': 'gptq', 'desc_act': true}", ROWS, COLS, "no tensor m.g_idx");

    add_codes(*state, gptq);
    add_groups_by_column(*state, gptq);
    add_g_idx(*state, "m.g_idx", (Case){.group = 40});
    refuse(*state, "{}", ROWS, COLS, "column 32 does not fit in its group 0");

    add_codes(*state, packed);
    add_matrix(*state, "m.weight_scale", "F32", ROWS, 10, scales);
    refuse(*state, "{}", ROWS, COLS, "multiple of 32");

    add_codes(*state, packed);
    add_matrix(*state, "m.weight_scale", "F32", ROWS, 5, scales);
    refuse(*state, "{'config_groups': {'g': {'targets': ['Linear'], 'weights': {'symmetric': false}}}}", ROWS,
           COLS, "no tensor m.weight_zero_point");

    add_codes(*state, packed);
    add_matrix(*state, "m.weight_scale", "F32", ROWS, 5, scales);
    add_tensor(*state, "m.weight_shape", "I64", "2", (int64_t[]){ROWS, COLS}, 16);
    refuse(*state, "{}", ROWS, 2 * COLS, "m.weight_shape");

    add_nvfp4(*state, "m.weight_packed", "m.weight_global_scale", 0);
    refuse(*state, "{}", 1, 32, "one finite scale");

    add_nvfp4(*state, "m.weight", "m.weight_scale_2", 1);
    add_tensor(*state, "m.pre_quant_scale", "F32", "32", scales, 128);
    refuse(*state, "{}", 1, 32, "m.pre_quant_scale");

    add_matrix(*state, "m.weight", "F8_E5M2", 1, 8, scales);
    refuse(*state, "{}", 1, 8, "F8_E5M2 [1, 8]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(integer_formats_read_back_exactly),
        SCRATCH_TEST(symmetric_gptq_sets_its_zero_points_aside),
        SCRATCH_TEST(fp8_scales_cover_a_tensor_a_row_or_a_block),
        SCRATCH_TEST(the_two_nvfp4_tensor_scales_are_reciprocals),
        SCRATCH_TEST(f32_weights_round_to_bf16),
        SCRATCH_TEST(what_would_give_wrong_weights_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
