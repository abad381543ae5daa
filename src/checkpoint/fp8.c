/* FP8: an E4M3 `weight [rows, cols]` with a scale for the tensor, each row, each group or each block.
 * MXFP8's scales are powers of two in one byte (E8M0), each for 32 columns of a row. */
#include "checkpoint/formats.h"

static bool take_mx_scales(const Module *module, const Tensor *scales, StoredMatrix *stored) {
    int groups = CEIL_DIV(module->cols, MX_GROUP);
    stored->layout = "MX ";
    stored->matrix.format = (MatrixFormat){CODE_FP8, SCALE_BF16, MIN(MX_GROUP, module->cols), false};
    stored->scales = (Grid){scales->data, DTYPE_U8, 1, (size_t)groups, 1};
    return tensor_expect(scales, DTYPE_U8, module->rows, groups, module->error);
}

static bool open_matrix(const Module *module, const Tensor *codes, StoredMatrix *stored) {
    if (!tensor_expect(codes, DTYPE_E4M3, module->rows, module->cols, module->error)) return false;
    stored->layout = "";
    stored->matrix.format.code = CODE_FP8;
    const Tensor *scales = module_find(module, "weight_scale_inv"); /* a multiplier despite its name */
    if (!scales) scales = module_need(module, "weight_scale");
    if (!scales) return false;
    if (scales->dtype == DTYPE_U8)
        return take_mx_scales(module, scales, stored) && stored_order(module, "weight_g_idx", stored);

    /* Model Optimizer leaves the blocks' own two axes in the shape: [down, 1, across, 1]. */
    Tensor grid = *scales;
    if (grid.rank == 4 && grid.shape[1] == 1 && grid.shape[3] == 1) {
        grid.rank = 2;
        grid.shape[1] = grid.shape[2];
    }
    return stored_scales_by_row(module, &grid, stored) && stored_order(module, "weight_g_idx", stored);
}

static bool claims(const Module *module, const Tensor *codes, bool packed) {
    (void)module, (void)packed;
    return codes->dtype == DTYPE_E4M3;
}

static void read_settings(Recipe *recipe, Config config) {
    config_choice(config, "fmt", CHOICES("e4m3"));
    recipe->usual = (Scheme){&FP8_FORMAT, .format = {CODE_FP8, SCALE_F32, 0, false}};
    settings_block(config, "weight_block_size", &recipe->usual);
    recipe_declare_inputs(recipe, CODE_FP8,
                          true); /* "activation_scheme" only says where their scales come from */
    const char *excluded = config_spelling(config, "ignored_layers", "modules_to_not_convert");
    settings_add_names(recipe->rules, config, config_array(config, excluded), MATCH_NAME, PLAIN_SCHEME);
}

const WeightFormat FP8_FORMAT = {
    .quant_methods = CHOICES("fp8"),
    .read_settings = read_settings,
    .claims = claims,
    .open = open_matrix,
};
