/* NVFP4: E2M1 codes in U8 [rows, cols / 2], an E4M3 `weight_scale [rows, cols / 16]` and a tensor scale.
 * The settings read here are Model Optimizer's, which may also ask for FP8. */
#include <fnmatch.h>

#include "checkpoint/formats.h"

enum { GROUP = 16, FP8_BLOCK = 128 };

static bool open_matrix(const Module *module, const Tensor *codes, StoredMatrix *stored) {
    int rows = module->rows, groups = CEIL_DIV(module->cols, GROUP);
    if (!tensor_expect(codes, DTYPE_U8, rows, module->cols / 2, module->error)) return false;
    const Tensor *scales = module_need(module, "weight_scale");
    if (!scales || !tensor_expect(scales, DTYPE_E4M3, rows, groups, module->error)) return false;
    stored->layout = "";
    stored->matrix.format = (MatrixFormat){CODE_FP4, SCALE_BF16, MIN(GROUP, module->cols), false};
    stored->scales = (Grid){scales->data, DTYPE_E4M3, 1, (size_t)groups, 1};

    /* compressed-tensors stores the reciprocal of what Model Optimizer stores. */
    bool reciprocal = module_find(module, "weight_packed");
    const Tensor *whole = module_need(module, reciprocal ? "weight_global_scale" : "weight_scale_2");
    if (!whole) return false;
    float value =
        tensor_is_float(whole) && whole->count == 1 ? load_float(whole->data, whole->dtype, 0) : NAN;
    stored->matrix.tensor_scale = reciprocal ? 1 / value : value;
    if (!isfinite(stored->matrix.tensor_scale))
        return tensor_reject(whole, module->error, "one finite scale");
    return stored_order(module, "weight_g_idx", stored);
}

static bool claims(const Module *module, const Tensor *codes, bool packed) {
    (void)module, (void)packed;
    return codes->dtype == DTYPE_U8;
}

static Scheme modelopt_scheme(Recipe *recipe, Config config) {
    enum { FP8, FP8_BY_CHANNEL, FP8_BY_BLOCK, MXFP8, FP4, FP4_WEIGHTS, MIXED };
    int algorithm = config_choice(config, "quant_algo",
                                  CHOICES("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4",
                                          "W4A16_NVFP4", "MIXED_PRECISION"));
    if (algorithm == MIXED || !config_find(config, "quant_algo")) return PLAIN_SCHEME;
    bool weights_only = algorithm == FP8_BY_BLOCK || algorithm == FP4_WEIGHTS;
    recipe_declare_inputs(recipe, algorithm >= FP4 ? CODE_FP4 : CODE_FP8, !weights_only);
    if (algorithm >= FP4) return (Scheme){&NVFP4_FORMAT, .format = NVFP4_MATRIX};
    if (algorithm == MXFP8) return (Scheme){&NVFP4_FORMAT, .format = {CODE_FP8, SCALE_BF16, MX_GROUP, false}};
    int block = algorithm == FP8_BY_BLOCK ? FP8_BLOCK : 0;
    return (Scheme){&NVFP4_FORMAT, .format = {CODE_FP8, SCALE_F32, block, false}, .block_rows = block};
}

static void read_settings(Recipe *recipe, Config config) {
    if (config_find(config, "quantization")) config = config_object(config, "quantization");
    recipe->usual = modelopt_scheme(recipe, config);
    recipe->packs_head = true;
    const json_t *excluded = config_array(config, config_spelling(config, "exclude_modules", "ignore"));
    for (size_t i = 0; i < json_array_size(excluded); i++) {
        const char *text = settings_name(config, excluded, i);
        rules_add(recipe->rules, config, strchr(text, '*') ? MATCH_GLOB : MATCH_NAME, text, PLAIN_SCHEME);
    }
    Config layers = config_object(config, "quantized_layers");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)layers.object, key, value) {
        Scheme scheme = modelopt_scheme(recipe, config_object(layers, key));
        rules_add(recipe->rules, config, MATCH_NAME, key, scheme);
        if (fnmatch("*.experts", key, 0) != 0) continue;
        char *each = xasprintf("%s.*", key); /* one entry may stand for all of a layer's experts */
        rules_add(recipe->rules, config, MATCH_GLOB, each, scheme);
        free(each);
    }
}

const WeightFormat NVFP4_FORMAT = {
    .quant_methods = CHOICES("modelopt", "modelopt_fp4", "modelopt_mixed"),
    .telltale_keys = CHOICES("quant_algo", "quantization"),
    .side_file = "hf_quant_config.json",
    .read_settings = read_settings,
    .packed_suffix = "weight_packed",
    .claims = claims,
    .open = open_matrix,
};
