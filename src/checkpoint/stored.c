#include "checkpoint/stored.h"

#include <stdio.h>

static const Tensor *find_any(const Module *module, const char *suffix) {
    char name[256];
    snprintf(name, sizeof name, "%s.%s", module->name, suffix);
    return tensors_find(module->tensors, name);
}

const Tensor *module_find(const Module *module, const char *suffix) {
    const Tensor *tensor = find_any(module, suffix);
    return tensor && (tensor->source != SOURCE_SPARE || module->spare) ? tensor : NULL;
}

const Tensor *module_need(const Module *module, const char *suffix) {
    const Tensor *tensor = find_any(module, suffix);
    if (!tensor) tensor_missing(arena_printf(module->arena, "%s.%s", module->name, suffix), module->error);
    return tensor && tensor_is_sole(tensor, module->error) ? tensor : NULL;
}

static void copy_rows(const StoredMatrix *stored, MatrixBlock block, uint8_t *out) {
    size_t row_bytes = matrix_row_bytes(&stored->matrix),
           bits = (size_t)code_bits(stored->matrix.format.code);
    const uint8_t *codes = stored->codes + (size_t)block.first_row * row_bytes;
    for (size_t r = 0, at = (size_t)block.first_col * bits / 8; r < (size_t)block.rows; r++, at += row_bytes)
        memcpy(out + at, codes + at, (size_t)block.cols * bits / 8);
}

static void sort_columns(const Matrix *matrix, int rows, uint8_t *codes) {
    size_t row_bytes = matrix_row_bytes(matrix);
    const int32_t *order = matrix->order;
    uint8_t *fields = xmalloc((size_t)matrix->cols);
    for (uint8_t *row = codes; row < codes + (size_t)rows * row_bytes; row += row_bytes) {
        if (code_bits(matrix->format.code) == 8) {
            memcpy(fields, row, row_bytes);
            for (size_t i = 0; i < row_bytes; i++) row[i] = fields[order[i]];
            continue;
        }
        for (size_t i = 0; i < row_bytes; i++) {
            fields[2 * i] = row[i] & 15;
            fields[2 * i + 1] = row[i] >> 4;
        }
        for (size_t i = 0; i < row_bytes; i++)
            row[i] = (uint8_t)(fields[order[2 * i]] | fields[order[2 * i + 1]] << 4);
    }
    free(fields);
}

static void read_scales(Grid grid, int row, size_t first_group, size_t end_group, float *out) {
    size_t first = (size_t)(row / grid.block_rows) * grid.row_step;
    for (size_t g = first_group; g < end_group; g++)
        out[g] = load_float(grid.data, grid.dtype, first + g * grid.group_step);
}

static void stored_read_block(const Matrix *matrix, MatrixBlock block, MatrixRows out) {
    const StoredMatrix *stored = (const StoredMatrix *)matrix;
    int first_row = block.first_row, rows = block.rows, group = matrix->format.group;
    CHECK(first_row >= 0 && rows >= 0 && rows <= matrix->rows - first_row);
    if (matrix->order) block.first_col = 0, block.cols = matrix->cols; /* they may lie anywhere in the file */
    stored->read_codes(stored, block, out.codes);
    if (matrix->order) sort_columns(matrix, rows, out.codes);
    size_t groups = (size_t)matrix_groups(matrix);
    for (int r = 0; groups && r < rows; r++) {
        read_scales(stored->scales, first_row + r, (size_t)(block.first_col / group),
                    (size_t)CEIL_DIV(block.first_col + block.cols, group), out.scales + (size_t)r * groups);
        if (matrix->format.has_zeros)
            stored->read_zeros(stored, first_row + r, out.zeros + (size_t)r * groups);
    }
    tensors_count_read(stored->tensors, (size_t)rows * matrix_row_bytes(matrix));
}

static void stored_read(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    stored_read_block(matrix, (MatrixBlock){first_row, rows, 0, matrix->cols}, out);
}

StoredMatrix *stored_new(const Module *module) {
    StoredMatrix *stored = ARENA_NEW(module->arena, StoredMatrix, 1);
    stored->matrix = (Matrix){.name = arena_keep(module->arena, xstrdup(module->name)),
                              .rows = module->rows,
                              .cols = module->cols,
                              .format = {.group = module->cols},
                              .tensor_scale = 1,
                              .read = stored_read,
                              .read_block = stored_read_block};
    stored->tensors = module->tensors;
    stored->read_codes = copy_rows;
    return stored;
}

/* The size of `count` equal parts of `extent`, or 0. Only the settings can tell it if the last part is short.
 */
static int part_size(int extent, int64_t count, int stated) {
    if (count == 1) return extent;
    if (stated > 0 && CEIL_DIV(extent, stated) == count) return stated;
    return count > 0 && extent % count == 0 ? (int)(extent / count) : 0;
}

static bool take_scales(const Module *module, const Tensor *scales, int64_t groups, StoredMatrix *stored) {
    if (!tensor_is_float(scales)) return tensor_reject(scales, module->error, "BF16, F16 or F32 scales");
    int group = part_size(module->cols, groups, module->scheme.format.group);
    if (group == 0 || (group != module->cols && group % 32 != 0))
        return tensor_reject(scales, module->error,
                             "one scale for each of %d rows, or for each group of a multiple of 32 of its %d "
                             "columns",
                             module->rows, module->cols);
    MatrixFormat *format = &stored->matrix.format;
    format->group = group;
    format->scale = scales->dtype == DTYPE_F32   ? SCALE_F32
                    : scales->dtype == DTYPE_F16 ? SCALE_F16
                                                 : SCALE_BF16;
    return true;
}

bool stored_scales_by_column(const Module *module, const Tensor *scales, StoredMatrix *stored) {
    if (scales->rank != 2 || scales->shape[1] != module->rows)
        return tensor_reject(scales, module->error, "[groups, %d]", module->rows);
    stored->scales = (Grid){scales->data, scales->dtype, 1, 1, (size_t)module->rows};
    return take_scales(module, scales, scales->shape[0], stored);
}

bool stored_scales_by_row(const Module *module, const Tensor *scales, StoredMatrix *stored) {
    int64_t blocks = scales->rank > 0 ? scales->shape[0] : 1,
            groups = scales->rank > 1 ? scales->shape[1] : 1;
    int block_rows = part_size(module->rows, blocks, module->scheme.block_rows);
    bool in_blocks = module->scheme.block_rows > 0 || stored->matrix.format.code == CODE_FP8;
    if (scales->rank > 2 || block_rows == 0 || (block_rows > 1 && scales->count > 1 && !in_blocks))
        return tensor_reject(scales, module->error, "[%d, groups]%s", module->rows,
                             in_blocks ? ", or one scale for each block" : "");
    stored->scales = (Grid){scales->data, scales->dtype, block_rows, (size_t)groups, 1};
    return take_scales(module, scales, groups, stored);
}

static void read_packed_zeros(const StoredMatrix *stored, int row, uint8_t *out) {
    Grid grid = stored->zeros;
    int bits = code_bits(stored->matrix.format.code), groups = matrix_groups(&stored->matrix);
    int shift = row % grid.block_rows * bits;
    size_t first = (size_t)(row / grid.block_rows) * grid.row_step;
    uint32_t offset = stored->zero_offset, mask = (1U << bits) - 1;
    for (size_t g = 0; g < (size_t)groups; g++)
        out[g] = (uint8_t)((load_word(grid.data, first + g * grid.group_step) + offset) >> shift & mask);
}

bool stored_packed_zeros(const Module *module, const Tensor *zeros, bool by_column, StoredMatrix *stored) {
    int per_word = 32 / code_bits(stored->matrix.format.code);
    int words = CEIL_DIV(module->rows, per_word), groups = matrix_groups(&stored->matrix);
    stored->zeros = (Grid){zeros->data, DTYPE_I32, per_word, by_column ? 1 : (size_t)groups,
                           by_column ? (size_t)words : 1};
    stored->read_zeros = read_packed_zeros;
    stored->matrix.format.has_zeros = true;
    return tensor_expect(zeros, DTYPE_I32, by_column ? groups : words, by_column ? words : groups,
                         module->error);
}

/* Whether column k is in group k / group, or all entries are -1, which means the same. */
static bool in_order(const uint8_t *homes, int cols, int group) {
    uint32_t differs = 0, unset = UINT32_MAX;
    for (int first = 0, g = 0; first < cols; first += group, g++) {
        for (int k = first, end = MIN(first + group, cols); k < end; k++) {
            uint32_t home = load_word(homes, (size_t)k);
            differs |= home ^ (uint32_t)g;
            unset &= home;
        }
    }
    return !differs || unset == UINT32_MAX;
}

bool stored_order(const Module *module, const char *suffix, StoredMatrix *stored) {
    int cols = module->cols, group = stored->matrix.format.group, groups = matrix_groups(&stored->matrix);
    if (groups == 1) return true;
    const Tensor *homes =
        module->scheme.reordered ? module_need(module, suffix) : module_find(module, suffix);
    if (!homes) return !module->scheme.reordered;
    if (homes->dtype != DTYPE_I32 || homes->rank != 1 || homes->shape[0] != cols)
        return tensor_reject(homes, module->error, "I32 [%d]", cols);
    if (in_order(homes->data, cols, group)) return true;

    /* A counting sort. If no group overflows, each is exactly full. */
    int32_t *order = ARENA_NEW(module->arena, int32_t, cols);
    int *filled = xcalloc((size_t)groups, sizeof *filled);
    int k = 0;
    for (; k < cols; k++) {
        uint32_t home = load_word(homes->data, (size_t)k);
        if (home >= (uint32_t)groups || filled[home] == MIN(group, cols - (int)home * group)) break;
        order[(int)home * group + filled[home]++] = k;
    }
    free(filled);
    stored->matrix.order = order;
    return k == cols || tensor_reject(homes, module->error,
                                      "%d groups of %d columns, but column %d does not fit in its group %d",
                                      groups, group, k, (int32_t)load_word(homes->data, (size_t)k));
}
