/* FP8: an E4M3 `weight [rows, cols]` with a scale for the tensor, each row, each group or each block. */
#include "checkpoint/stored.h"

bool fp8_open(const Module *module, const Tensor *codes, Stored *stored) {
    if (!tensor_expect(codes, DTYPE_E4M3, module->rows, module->cols, module->error)) return false;
    stored->layout = "";
    stored->matrix.format.code = CODE_FP8;
    const Tensor *scales = module_find(module, "weight_scale_inv"); /* a multiplier despite its name */
    if (!scales) scales = module_need(module, "weight_scale");
    return scales && stored_scales_by_row(module, scales, stored) &&
           stored_order(module, "weight_g_idx", stored);
}
