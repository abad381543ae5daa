/* The integer formats of compressed-tensors: `weight_packed [rows, cols * bits / 32]` or a signed
 * `weight [rows, cols]`, with `weight_scale` and perhaps `weight_zero_point` and `weight_g_idx`. */
#include "checkpoint/stored.h"

static void unsign_rows(const Stored *stored, MatrixBlock block, uint8_t *out) {
    size_t row_words = (size_t)stored->matrix.cols / 4, first = (size_t)block.first_row * row_words;
    for (size_t left = (size_t)block.first_col / 4; left < (size_t)block.rows * row_words;
         left += row_words) {
        for (size_t i = left; i < left + (size_t)block.cols / 4; i++) {
            uint32_t word = load_word(stored->codes, first + i) ^ 0x80808080;
            memcpy(out + 4 * i, &word, sizeof word);
        }
    }
}

static void read_signed_zeros(const Stored *stored, int row, uint8_t *out) {
    Grid grid = stored->zeros;
    const uint8_t *zeros = grid.data + (size_t)(row / grid.block_rows) * grid.row_step;
    int levels = 1 << code_bits(stored->matrix.format.code);
    for (int g = 0, groups = matrix_groups(&stored->matrix); g < groups; g++)
        out[g] = (uint8_t)((zeros[g] + levels / 2) & (levels - 1));
}

static bool open_zeros(const Module *module, const Tensor *scales, Stored *stored) {
    bool needed = module->scheme.method == METHOD_COMPRESSED && module->scheme.format.has_zeros;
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

bool compressed_open(const Module *module, const Tensor *codes, Stored *stored) {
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
