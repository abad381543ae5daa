/* NVFP4: E2M1 codes in U8 [rows, cols / 2], an E4M3 `weight_scale [rows, cols / 16]` and a tensor scale. */
#include "checkpoint/stored.h"

enum { GROUP = 16 };

bool nvfp4_open(const Module *module, const Tensor *codes, Stored *stored) {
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
