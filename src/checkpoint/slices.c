#include "checkpoint/slices.h"

#include <string.h>

#include "checkpoint/rows.h"

enum { NOT_PICKED = -1, PADDING = -1 };

typedef struct {
    Matrix matrix;
    const Matrix *source;
    Picks rows;
} RowSlice;

typedef struct {
    Matrix matrix;
    const Matrix *source;
    int first_col, end_col; /* all stored columns that are taken lie in this range of the source's */
    const int32_t *homes; /* [cols]: each one's column there, or PADDING; NULL if they are just that range */
    int32_t lists[];      /* what the order and the homes point to */
} InputSlice;

static void read_picked_rows(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    const RowSlice *slice = (const RowSlice *)matrix;
    for (int done = 0, run; done < rows; done += run) {
        int start = pick(slice->rows, first_row + done);
        for (run = 1; done + run < rows && pick(slice->rows, first_row + done + run) == start + run;) run++;
        slice->source->read(slice->source, start, run, rows_skip(matrix, out, (size_t)done));
    }
}

Matrix *slice_rows(const Matrix *source, Picks rows) {
    RowSlice *slice = xmalloc(sizeof *slice);
    *slice = (RowSlice){*source, source, rows};
    slice->matrix.rows = rows.count;
    slice->matrix.read = read_picked_rows;
    slice->matrix.read_block = NULL;
    return &slice->matrix;
}

static int home_of(const InputSlice *slice, int k) {
    return slice->homes ? slice->homes[k] : slice->first_col + k;
}

/* The code whose weight is zero in a group. */
static unsigned zero_code(MatrixFormat format, MatrixRows row, int group) {
    if (format.has_zeros) return row.zeros[group];
    return format.code == CODE_INT4 ? 8 : format.code == CODE_INT8 ? 128 : 0;
}

/* The scales and zero points of `to` are in place. Codes of 16 bits are never padded. */
static void gather_codes(const InputSlice *slice, MatrixRows from, MatrixRows to) {
    MatrixFormat format = slice->matrix.format;
    int bits = code_bits(format.code);
    for (int k = 0; k < slice->matrix.cols; k++) {
        int home = slice->homes[k];
        if (bits == 16) {
            memcpy(to.codes + 2 * k, from.codes + 2 * home, 2);
            continue;
        }
        unsigned code = home == PADDING ? zero_code(format, to, k / format.group)
                        : bits == 8     ? from.codes[home]
                                        : from.codes[home / 2] >> home % 2 * 4 & 15U;
        if (bits == 8)
            to.codes[k] = (uint8_t)code;
        else
            to.codes[k / 2] = (uint8_t)(k % 2 ? to.codes[k / 2] | code << 4 : code);
    }
}

static void cut_row(const InputSlice *slice, MatrixRows from, MatrixRows to) {
    const Matrix *matrix = &slice->matrix;
    for (int g = 0, groups = matrix_groups(matrix); g < groups; g++) {
        int home = home_of(slice, g * matrix->format.group) / slice->source->format.group;
        to.scales[g] = from.scales[home];
        if (matrix->format.has_zeros) to.zeros[g] = from.zeros[home];
    }
    if (slice->homes)
        gather_codes(slice, from, to);
    else
        memcpy(to.codes, from.codes + slice->first_col * code_bits(matrix->format.code) / 8,
               matrix_row_bytes(matrix));
}

static void read_picked_inputs(const Matrix *matrix, int first_row, int rows, MatrixRows out) {
    enum { BLOCK_ROWS = 64 };
    const InputSlice *slice = (const InputSlice *)matrix;
    const Matrix *source = slice->source;
    MatrixRows whole = rows_new(source, (size_t)MIN(rows, BLOCK_ROWS));
    int left = slice->first_col / 8 * 8, right = ROUND_UP(slice->end_col, 8);
    for (int done = 0; done < rows; done += BLOCK_ROWS) {
        MatrixBlock block = {first_row + done, MIN(BLOCK_ROWS, rows - done), left, right - left};
        if (source->read_block)
            source->read_block(source, block, whole);
        else
            source->read(source, block.first_row, block.rows, whole);
        for (size_t r = 0; r < (size_t)block.rows; r++)
            cut_row(slice, rows_skip(source, whole, r), rows_skip(matrix, out, (size_t)done + r));
    }
    rows_free(whole);
}

static int common_divisor(int a, int b) {
    while (b) {
        int rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static int least_group(MatrixFormat format) { return format.code == CODE_FP4 ? 16 : 32; }

int slice_unit(const Matrix *source) { return matrix_groups(source) > 1 ? least_group(source->format) : 8; }

/* The group of a slice that takes `count` of the columns from `first` to `end` as they come; 0 if none will
 * do. */
static int unpadded_group(MatrixFormat format, int first, int end, int count) {
    if (first / format.group == (end - 1) / format.group) return count;
    int group = common_divisor(format.group, first);
    return end - first == count && first % 8 == 0 && group % least_group(format) == 0 ? group : 0;
}

/* Lists the taken columns, filling up the last of each source group's with padding. Padding repeats an input
 * of its own group, so that a back end which rounds inputs group by group sees no larger one. */
static int list_columns(const Matrix *source, const int32_t *inputs, int unit, int32_t *order,
                        int32_t *homes) {
    int count = 0;
    for (int k = 0; k < source->cols; k++) {
        if (inputs[k] != NOT_PICKED) order[count] = inputs[k], homes[count++] = k;
        if ((k + 1) % source->format.group && k + 1 < source->cols) continue;
        for (; count % unit; count++) order[count] = order[count - 1], homes[count] = PADDING;
    }
    return count;
}

/* For each stored column of the source, the slice's input that it multiplies, or NOT_PICKED. */
static int32_t *inputs_of_columns(const Matrix *source, Picks picks) {
    size_t cols = (size_t)source->cols;
    int32_t *inputs = xmalloc(2 * cols * sizeof *inputs), *by_source_input = inputs + cols;
    for (size_t k = 0; k < cols; k++) by_source_input[k] = NOT_PICKED;
    for (int i = 0; i < picks.count; i++) by_source_input[pick(picks, i)] = i;
    for (size_t k = 0; k < cols; k++)
        inputs[k] = by_source_input[source->order ? (size_t)source->order[k] : k];
    return inputs;
}

Matrix *slice_inputs(const Matrix *source, Picks picks) {
    CHECK(picks.count > 0 && picks.count % 8 == 0);
    int32_t *inputs = inputs_of_columns(source, picks);
    int first = 0, end = source->cols;
    while (inputs[first] == NOT_PICKED) first++;
    while (inputs[end - 1] == NOT_PICKED) end--;
    int group = unpadded_group(source->format, first, end, picks.count);
    bool as_they_lie = group && first % 8 == 0;
    for (int i = 0; as_they_lie && i < picks.count; i++) as_they_lie = inputs[first + i] == i;

    size_t room = as_they_lie ? 0 : (size_t)ROUND_UP(source->cols, least_group(source->format));
    InputSlice *slice = xcalloc(1, sizeof *slice + 2 * room * sizeof(int32_t));
    slice->source = source;
    slice->first_col = first;
    slice->end_col = end;
    Matrix *matrix = &slice->matrix;
    *matrix = *source;
    matrix->cols = picks.count;
    matrix->order = NULL;
    matrix->read = read_picked_inputs;
    matrix->read_block = NULL;
    if (!as_they_lie) {
        int unit = group ? 1 : least_group(source->format);
        matrix->cols = list_columns(source, inputs, unit, slice->lists, slice->lists + room);
        matrix->order = slice->lists;
        slice->homes = slice->lists + room;
        if (!group) group = unit;
    }
    matrix->format.group = MIN(group, matrix->cols);
    free(inputs);
    return matrix;
}
