/* AWQ (GEMM): `qweight [cols, rows / 8]`, `scales [groups, rows]` and `qzeros [groups, rows / 8]`. A word
 * holds eight rows of one column, the even ones first. */
#include "checkpoint/formats.h"

enum { TILE_WORDS = 16 }; /* one cache line of the file */

static int field_of(int row) { return (row & 7) >> 1 | (row & 1) << 2; }

/* Exchanges the high fields of `a` with the low fields of `b`, in runs of `shift` bits. */
static void exchange(uint32_t *a, uint32_t *b, int shift, uint32_t low) {
    uint32_t difference = ((*a >> shift) ^ *b) & low;
    *a ^= difference << shift;
    *b ^= difference;
}

/* Transposes TILE_WORDS squares of 8 by 8 fields, one in each column of `tile`. */
static void transpose_squares(uint32_t tile[8][TILE_WORDS]) {
    static const uint32_t low[] = {0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
#pragma GCC unroll 3
    for (int level = 0; level < 3; level++)
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            if (!(i >> level & 1))
                for (int w = 0; w < TILE_WORDS; w++)
                    exchange(&tile[i][w], &tile[i + (1 << level)][w], 4 << level, low[level]);
}

static void transpose_fields(const StoredMatrix *stored, MatrixBlock block, uint8_t *out) {
    size_t row_bytes = matrix_row_bytes(&stored->matrix), stride = (size_t)stored->matrix.rows / 2;
    size_t first_col = (size_t)block.first_col, end_col = first_col + (size_t)block.cols;
    int first_row = block.first_row, end_row = first_row + block.rows;
    uint32_t tile[8][TILE_WORDS] = {0};
    for (int top = first_row / 8 * 8; top < end_row; top += 8 * TILE_WORDS) {
        int bottom = MIN(top + 8 * TILE_WORDS, end_row);
        size_t bytes = 4 * (size_t)CEIL_DIV(bottom - top, 8);
        for (size_t k = first_col; k < end_col; k += 8) {
            for (size_t i = 0; i < 8; i++) memcpy(tile[i], stored->codes + (k + i) * stride + top / 2, bytes);
            transpose_squares(tile);
            for (int row = MAX(top, first_row); row < bottom; row++)
                memcpy(out + (size_t)(row - first_row) * row_bytes + k / 2,
                       &tile[field_of(row)][(row - top) >> 3], 4);
        }
    }
}

static void read_zeros(const StoredMatrix *stored, int row, uint8_t *out) {
    Grid grid = stored->zeros;
    for (size_t g = 0, groups = (size_t)matrix_groups(&stored->matrix); g < groups; g++)
        out[g] = load_word(grid.data, g * grid.group_step + (size_t)row / 8) >> 4 * field_of(row) & 15;
}

static bool open_matrix(const Module *module, const Tensor *codes, StoredMatrix *stored) {
    if (module->rows % 8 != 0)
        return tensor_reject(codes, module->error, "%d rows, which AWQ cannot pack", module->rows);
    if (!tensor_expect(codes, DTYPE_I32, module->cols, module->rows / 8, module->error)) return false;
    stored->layout = "AWQ ";
    stored->matrix.format.code = CODE_INT4;
    stored->read_codes = transpose_fields;
    const Tensor *scales = module_need(module, "scales");
    if (!scales || !stored_scales_by_column(module, scales, stored)) return false;
    const Tensor *zeros = module_need(module, "qzeros");
    if (!zeros || !stored_packed_zeros(module, zeros, true, stored)) return false;
    stored->read_zeros = read_zeros;
    return true;
}

static bool claims(const Module *module, const Tensor *codes, bool packed) {
    (void)module, (void)codes;
    return packed; /* GPTQ has taken its own */
}

static void read_settings(Recipe *recipe, Config config) {
    const char *layout = config_spelling(config, "checkpoint_format", "format");
    config_choice(config, config_spelling(config, "version", layout), CHOICES("gemm"));
    const char *bits = config_spelling(config, "bits", "w_bit");
    if (settings_code(config, bits, 4) != CODE_INT4)
        config_fail(config, "\"%s\" is 8, which is not supported for AWQ; use a 4-bit checkpoint", bits);
    int group = settings_group(config, config_spelling(config, "group_size", "q_group_size"), 128);
    bool has_zeros = config_bool(config, "zero_point", true);
    recipe->usual = (Scheme){&AWQ_FORMAT, .format = {CODE_INT4, SCALE_F16, group, has_zeros}};
    settings_add_names(recipe->rules, config, config_array(config, "modules_to_not_convert"), MATCH_PART,
                       PLAIN_SCHEME);
}

const WeightFormat AWQ_FORMAT = {
    .quant_methods = CHOICES("awq", "awq_marlin"),
    .side_file = "quant_config.json",
    .read_settings = read_settings,
    .packed_suffix = "qweight",
    .claims = claims,
    .open = open_matrix,
};
