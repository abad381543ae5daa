/* Unquantized weights: `weight [rows, cols]`. F32 is rounded to BF16. */
#include "base/half.h"
#include "checkpoint/formats.h"

static void narrow_rows(const StoredMatrix *stored, MatrixBlock block, uint8_t *out) {
    size_t cols = (size_t)stored->matrix.cols, first = (size_t)block.first_row * cols;
    for (size_t left = (size_t)block.first_col; left < (size_t)block.rows * cols; left += cols) {
        for (size_t i = left; i < left + (size_t)block.cols; i++) {
            uint16_t half = bf16_from_float(load_float(stored->codes, DTYPE_F32, first + i));
            memcpy(out + 2 * i, &half, sizeof half);
        }
    }
}

bool plain_open(const Module *module, const Tensor *codes, StoredMatrix *stored) {
    if (!tensor_is_float(codes) || !tensor_is(codes, codes->dtype, module->rows, module->cols))
        return tensor_reject(codes, module->error, "BF16, F16 or F32 [%d, %d]", module->rows, module->cols);
    stored->matrix.format.code = codes->dtype == DTYPE_F16 ? CODE_F16 : CODE_BF16;
    stored->layout = codes->dtype == DTYPE_F32 ? "F32 rounded to " : "";
    if (codes->dtype == DTYPE_F32) stored->read_codes = narrow_rows;
    return true;
}
