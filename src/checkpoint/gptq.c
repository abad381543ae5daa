/* GPTQ: `qweight [cols * bits / 32, rows]`, `scales [groups, rows]`, `qzeros [groups, rows * bits / 32]` and
 * `g_idx [cols]`. A word of codes runs along a row, so reading is a transposition of words. */
#include "checkpoint/stored.h"

/* A tile reads few enough lines to stay in L1 when the row count is a power of two. */
enum { TILE_ROWS = 64, TILE_WORDS = 8 };

static void transpose_words(const Stored *stored, MatrixBlock block, uint8_t *out) {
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

bool gptq_open(const Module *module, const Tensor *codes, Stored *stored) {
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
    if (module->scheme.method == METHOD_GPTQ && !module->scheme.format.has_zeros) return true;
    /* Version 1 took one from every field in a single subtraction, so a zero point of 0 borrowed. */
    stored->zero_offset = module->gptq_v2 ? 0 : wide ? 0x01010101 : 0x11111111;
    const Tensor *zeros = module_need(module, "qzeros");
    return zeros && stored_packed_zeros(module, zeros, true, stored);
}
