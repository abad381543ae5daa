/* The integer formats of compressed-tensors: `weight_packed [rows, cols * bits / 32]` or a signed
 * `weight [rows, cols]`, with `weight_scale` and perhaps `weight_zero_point` and `weight_g_idx`.
 * Its settings may also ask for FP8 or NVFP4. */
#include "checkpoint/formats.h"

#include "base/words.h"

static void unsign_rows(const StoredMatrix *stored, MatrixBlock block, uint8_t *out) {
    size_t row_words = (size_t)stored->matrix.cols / 4, first = (size_t)block.first_row * row_words;
    for (size_t left = (size_t)block.first_col / 4; left < (size_t)block.rows * row_words;
         left += row_words) {
        for (size_t i = left; i < left + (size_t)block.cols / 4; i++) {
            uint32_t word = load_word(stored->codes, first + i) ^ 0x80808080;
            memcpy(out + 4 * i, &word, sizeof word);
        }
    }
}

static void read_signed_zeros(const StoredMatrix *stored, int row, uint8_t *out) {
    Grid grid = stored->zeros;
    const uint8_t *zeros = grid.data + (size_t)(row / grid.block_rows) * grid.row_step;
    int levels = 1 << code_bits(stored->matrix.format.code);
    for (int g = 0, groups = matrix_groups(&stored->matrix); g < groups; g++)
        out[g] = (uint8_t)((zeros[g] + levels / 2) & (levels - 1));
}

static bool open_zeros(const Module *module, const Tensor *scales, StoredMatrix *stored) {
    bool needed = module->scheme.method == &COMPRESSED_FORMAT && module->scheme.format.has_zeros;
    const Tensor *zeros = (needed ? module_need : module_find)(module, "weight_zero_point");
    if (!zeros) return !needed;
    if (zeros->dtype != DTYPE_I8) return stored_packed_zeros(module, zeros, false, stored);
    /* Unpacked: from before version 0.9.4, beside unpacked codes, or one for the whole tensor. */
    if (zeros->count != scales->count || (zeros->count > 1 && zeros->shape[0] != scales->shape[0]))
        return tensor_reject(zeros, module->error, "the shape of weight_scale");
    stored->zeros = stored->scales;
    stored->zeros.data = zeros->data;
    stored->read_zeros = read_signed_zeros;
    stored->matrix.format.has_zeros = true;
    return true;
}

/* Packed sizes alone cannot tell 8-bit codes from 4-bit codes of a model twice as wide. */
static bool check_true_shape(const Module *module) {
    const Tensor *shape = module_find(module, "weight_shape");
    if (!shape) return true;
    if (shape->count == 2 && (shape->dtype == DTYPE_I64 || shape->dtype == DTYPE_I32) &&
        load_word(shape->data, 0) == (uint32_t)module->rows &&
        load_word(shape->data, shape->dtype == DTYPE_I64 ? 2 : 1) == (uint32_t)module->cols)
        return true;
    return tensor_reject(shape, module->error, "the values %d and %d", module->rows, module->cols);
}

static bool open_matrix(const Module *module, const Tensor *codes, StoredMatrix *stored) {
    int rows = module->rows, cols = module->cols;
    bool narrow = tensor_is(codes, DTYPE_I32, rows, cols / 8);
    if (codes->dtype == DTYPE_I8) {
        if (!tensor_expect(codes, DTYPE_I8, rows, cols, module->error)) return false;
        stored->read_codes = unsign_rows;
    } else if (!narrow && !tensor_is(codes, DTYPE_I32, rows, cols / 4)) {
        return tensor_reject(codes, module->error, "I32 [%d, %d] for 4 bits or [%d, %d] for 8", rows,
                             cols / 8, rows, cols / 4);
    }
    stored->layout = "compressed-tensors ";
    stored->matrix.format.code = narrow ? CODE_INT4 : CODE_INT8;
    const Tensor *scales = module_need(module, "weight_scale");
    return scales && check_true_shape(module) && stored_scales_by_row(module, scales, stored) &&
           open_zeros(module, scales, stored) && stored_order(module, "weight_g_idx", stored);
}

static bool claims(const Module *module, const Tensor *codes, bool packed) {
    (void)module;
    return packed ? codes->dtype != DTYPE_U8 : codes->dtype == DTYPE_I8;
}

static void check_compressed_format(Config config) {
    config_choice(config, "format",
                  CHOICES("pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                          "nvfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense"));
}

static bool has_group_order(Config weights) {
    if (json_is_boolean(config_find(weights, "actorder"))) return config_bool(weights, "actorder", false);
    return config_choice(weights, "actorder", CHOICES("weight", "static", "group", "dynamic")) >= 2;
}

static Scheme compressed_scheme(Config group, ScaleType model_type) {
    check_compressed_format(group);
    Config weights = config_object(group, "weights");
    if (!weights.object) return PLAIN_SCHEME;
    Scheme scheme = {&COMPRESSED_FORMAT, .reordered = has_group_order(weights)};
    scheme.format = (MatrixFormat){settings_code(weights, "num_bits", 8), model_type,
                                   settings_group(weights, "group_size", 0), false};
    settings_block(weights, "block_structure", &scheme);
    if (config_choice(weights, "type", CHOICES("int", "float")) == 0)
        scheme.format.has_zeros = !config_bool(weights, "symmetric", true);
    else if (scheme.format.code == CODE_INT8)
        scheme.format.code = CODE_FP8;
    else
        scheme.format = NVFP4_MATRIX;
    return scheme;
}

/* Adds the entries of one kind. Modules are named in lower case, and classes are not. */
static void add_targets(Rules *rules, Config config, const char *key, MatchKind wanted, Scheme scheme) {
    const json_t *list = config_array(config, key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *text = settings_name(config, list, i);
        bool is_class = text[0] >= 'A' && text[0] <= 'Z';
        MatchKind kind = starts_with(text, "re:") ? MATCH_REGEX : is_class ? MATCH_CLASS : MATCH_NAME;
        if (kind == wanted) rules_add(rules, config, kind, kind == MATCH_REGEX ? text + 3 : text, scheme);
    }
}

/* A rotation of a weight's input or output was multiplied into it before saving. The others act on
 * activations. */
static void check_transforms(Config transforms) {
    transforms.source = "the quantization's \"transform_config\"";
    Config groups = config_object(transforms, "config_groups");
    const char *name;
    json_t *group;
    json_object_foreach((json_t *)groups.object, name, group) {
        const json_t *uses = config_array(config_object(groups, name), "apply");
        for (size_t i = 0; i < json_array_size(uses); i++) {
            Config use = {json_array_get(uses, i), transforms.source, transforms.error};
            const char *location = config_string(use, "location", "none");
            if (strcmp(location, "weight_input") != 0 && strcmp(location, "weight_output") != 0)
                config_fail(
                    transforms,
                    "%.100s rotates activations, at the location \"%.100s\", which is not supported; use a "
                    "checkpoint whose rotations are all at weight_input or weight_output",
                    name, location);
        }
    }
}

static bool declares_narrow_inputs(Config group) {
    Config inputs = config_object(group, "input_activations");
    return inputs.object && config_int(inputs, "num_bits", 8, 1, 32) <= 8;
}

static void read_settings(Recipe *recipe, Config config) {
    ScaleType model_type = recipe->plain_code == CODE_F16 ? SCALE_F16 : SCALE_BF16;
    check_compressed_format(config);
    Config sparsity = config_object(config, "sparsity_config");
    if (json_object_size(sparsity.object) && strcmp(config_string(sparsity, "format", ""), "dense") != 0)
        config_fail(config, "\"sparsity_config\" asks for sparse storage, which is not supported; use a "
                            "checkpoint without it");
    check_transforms(config_object(config, "transform_config"));
    recipe->packs_head = recipe->packs_embedding = true;

    static const MatchKind precedence[] = {MATCH_NAME, MATCH_REGEX, MATCH_CLASS};
    for (size_t i = 0; i < COUNT_OF(precedence); i++)
        add_targets(recipe->rules, config, "ignore", precedence[i], PLAIN_SCHEME);
    Config groups = config_object(config, "config_groups");
    for (size_t i = 0; i < COUNT_OF(precedence); i++) {
        const char *key;
        json_t *value;
        json_object_foreach((json_t *)groups.object, key, value) {
            Config group = config_object(groups, key);
            Scheme scheme = compressed_scheme(group, model_type);
            add_targets(recipe->rules, group, "targets", precedence[i], scheme);
            recipe_declare_inputs(recipe, scheme.format.code, declares_narrow_inputs(group));
        }
    }
}

const WeightFormat COMPRESSED_FORMAT = {
    .quant_methods = CHOICES("compressed-tensors"),
    .telltale_keys = CHOICES("config_groups"),
    .read_settings = read_settings,
    .packed_suffix = "weight_packed",
    .claims = claims,
    .open = open_matrix,
};
