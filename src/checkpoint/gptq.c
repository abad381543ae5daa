/* GPTQ: `qweight [cols * bits / 32, rows]`, `scales [groups, rows]`, `qzeros [groups, rows * bits / 32]` and
 * `g_idx [cols]`. A word of codes runs along a row, so reading is a transposition of words. */
#include "checkpoint/formats.h"

#include "base/words.h"

/* A tile reads few enough lines to stay in L1 when the row count is a power of two. */
enum { TILE_ROWS = 64, TILE_WORDS = 8 };

static void transpose_words(const StoredMatrix *stored, MatrixBlock block, uint8_t *out) {
    size_t words = matrix_row_bytes(&stored->matrix) / 4, stride = 4 * (size_t)stored->matrix.rows;
    size_t per_word = 32 / (size_t)code_bits(stored->matrix.format.code), rows = (size_t)block.rows;
    size_t first_word = (size_t)block.first_col / per_word,
           end_word = first_word + (size_t)block.cols / per_word;
    const uint8_t *codes = stored->codes + 4 * (size_t)block.first_row;
    for (size_t top = 0; top < rows; top += TILE_ROWS) {
        size_t bottom = MIN(top + TILE_ROWS, rows);
        for (size_t left = first_word; left < end_word; left += TILE_WORDS) {
            size_t right = MIN(left + TILE_WORDS, end_word);
            for (size_t r = top; r < bottom; r++)
                for (size_t w = left; w < right; w++)
                    memcpy(out + 4 * (r * words + w), codes + w * stride + 4 * r, 4);
        }
    }
}

static bool open_matrix(const Module *module, const Tensor *codes, StoredMatrix *stored) {
    int rows = module->rows, cols = module->cols;
    bool wide = tensor_is(codes, DTYPE_I32, cols / 4, rows);
    if (!wide && !tensor_is(codes, DTYPE_I32, cols / 8, rows))
        return tensor_reject(codes, module->error, "I32 [%d, %d] for 4 bits or [%d, %d] for 8", cols / 8,
                             rows, cols / 4, rows);
    stored->layout = "GPTQ ";
    stored->matrix.format.code = wide ? CODE_INT8 : CODE_INT4;
    stored->read_codes = transpose_words;
    const Tensor *scales = module_need(module, "scales");
    if (!scales || !stored_scales_by_column(module, scales, stored) || !stored_order(module, "g_idx", stored))
        return false;

    /* Tools disagree on what the qzeros of a symmetric matrix hold, so the settings decide. */
    if (module->scheme.method == &GPTQ_FORMAT && !module->scheme.format.has_zeros) return true;
    /* Version 1 took one from every field in a single subtraction, so a zero point of 0 borrowed. */
    stored->zero_offset = module->recipe->gptq_v2 ? 0 : wide ? 0x01010101 : 0x11111111;
    const Tensor *zeros = module_need(module, "qzeros");
    return zeros && stored_packed_zeros(module, zeros, true, stored);
}

static bool claims(const Module *module, const Tensor *codes, bool packed) {
    /* AWQ has the same suffix. If the shape fits neither, the settings decide whose message the user gets. */
    bool may_be_awq = codes->shape[0] == module->cols || module->scheme.method == &AWQ_FORMAT;
    return packed && (codes->shape[1] == module->rows || !may_be_awq);
}

static Scheme gptq_scheme(Config config, Scheme scheme) {
    scheme.format.code = settings_code(config, "bits", code_bits(scheme.format.code));
    scheme.format.group = settings_group(config, "group_size", scheme.format.group);
    scheme.format.has_zeros = !config_bool(config, "sym", !scheme.format.has_zeros);
    scheme.reordered = config_bool(config, "desc_act", scheme.reordered);
    return scheme;
}

static void read_settings(Recipe *recipe, Config config) {
    const char *layout = config_spelling(config, "checkpoint_format", "format");
    recipe->gptq_v2 = config_choice(config, layout, CHOICES("gptq", "gptq_v2")) == 1;
    config_choice(config, "pack_dtype", CHOICES("int32"));
    if (config_bool(config, "is_marlin_format", false))
        config_fail(config, "the marlin layout is not supported; use a checkpoint in the gptq layout");
    recipe->usual = gptq_scheme(config, (Scheme){&GPTQ_FORMAT, .format = {CODE_INT4, SCALE_F16, 128, false}});
    recipe->packs_head = config_bool(config, "lm_head", false);

    const json_t *only = config_array(config, "modules_in_block_to_quantize");
    if (json_array_size(only))
        settings_add_names(recipe->only = rules_open(), config, only, MATCH_PART, PLAIN_SCHEME);

    /* Exclusions come first, as in GPTQModel, which wrote the tensors. */
    Config dynamic = config_object(config, "dynamic");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)dynamic.object, key, value) {
        if (starts_with(key, "-:")) rules_add(recipe->rules, config, MATCH_REGEX, key + 2, PLAIN_SCHEME);
    }
    json_object_foreach((json_t *)dynamic.object, key, value) {
        if (starts_with(key, "-:")) continue;
        Scheme scheme = gptq_scheme(config_object(dynamic, key), recipe->usual);
        rules_add(recipe->rules, config, MATCH_REGEX, starts_with(key, "+:") ? key + 2 : key, scheme);
    }
}

const WeightFormat GPTQ_FORMAT = {
    .quant_methods = CHOICES("gptq", "gptq_marlin"),
    .telltale_keys = CHOICES("desc_act"),
    .side_file = "quantize_config.json",
    .read_settings = read_settings,
    .packed_suffix = "qweight",
    .claims = claims,
    .open = open_matrix,
};
