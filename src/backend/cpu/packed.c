#include "backend/cpu/packed.h"

#include "checkpoint/minifloat.h"
#include "checkpoint/rows.h"

Packed packed_describe(const Matrix *matrix, int first_row, int rows) {
    return (Packed){.matrix = matrix,
                    .first_row = first_row,
                    .rows = rows,
                    .panels = CEIL_DIV(rows, PANEL_ROWS),
                    .groups = matrix_groups(matrix),
                    .lines = CEIL_DIV(matrix->cols, BLOCK_COLS) * code_bits(matrix->format.code)};
}

static size_t all_code_bytes(const Packed *packed) {
    return (size_t)packed->panels * packed->lines * LINE_BYTES;
}

static size_t all_scale_bytes(const Packed *packed) {
    return panel_group(packed, packed->panels, 0) * scale_bytes(packed->matrix->format.scale);
}

size_t packed_bytes(const Packed *packed) {
    size_t zero_bytes = packed->matrix->format.has_zeros ? panel_group(packed, packed->panels, 0) : 0;
    return ROUND_UP(all_code_bytes(packed) + all_scale_bytes(packed) + zero_bytes, LINE_BYTES);
}

void packed_place(Packed *packed, uint8_t *memory) {
    packed->codes = memory;
    packed->scales = packed->codes + all_code_bytes(packed);
    packed->zeros = packed->scales + all_scale_bytes(packed);
}

static void set_scale(const Packed *packed, size_t at, float scale) {
    switch (packed->matrix->format.scale) {
    case SCALE_BF16: ((uint16_t *)packed->scales)[at] = bf16_from_float(scale); break;
    case SCALE_F16: ((uint16_t *)packed->scales)[at] = f16_from_float(scale); break;
    case SCALE_F32: ((float *)packed->scales)[at] = scale; break;
    }
}

static float get_scale(const Packed *packed, size_t at) {
    ScaleType type = packed->matrix->format.scale;
    if (type == SCALE_F32) return ((const float *)packed->scales)[at];
    uint16_t half = ((const uint16_t *)packed->scales)[at];
    return type == SCALE_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

/* Constant `unit` bytes of each row lie together. */
static inline void fill_codes(const Packed *packed, int panel, const uint8_t *codes, int rows, size_t unit) {
    size_t row_bytes = matrix_row_bytes(packed->matrix);
    uint8_t *to = (uint8_t *)panel_codes(packed, panel);
    for (size_t at = 0; at < row_bytes; at += unit, to += PANEL_ROWS * unit)
        for (int r = 0; r < rows; r++) memcpy(to + r * unit, codes + r * row_bytes + at, unit);
}

static void fill_panel(const Packed *packed, int panel, MatrixRows from, int rows) {
    switch (packed->matrix->format.code) {
    case CODE_FP8: fill_codes(packed, panel, from.codes, rows, 1); break;
    case CODE_F16: fill_codes(packed, panel, from.codes, rows, 2); break;
    default: fill_codes(packed, panel, from.codes, rows, 4); break;
    }
    for (int g = 0; g < packed->groups; g++) {
        size_t at = panel_group(packed, panel, g);
        for (int r = 0; r < rows; r++) {
            set_scale(packed, at + r, from.scales[r * packed->groups + g]);
            if (packed->matrix->format.has_zeros) packed->zeros[at + r] = from.zeros[r * packed->groups + g];
        }
    }
}

void packed_fill(const Packed *packed, int first_panel, int panels) {
    const Matrix *matrix = packed->matrix;
    int first = first_panel * PANEL_ROWS, rows = MIN(panels * PANEL_ROWS, packed->rows - first);
    MatrixRows all = rows_new(matrix, rows);
    matrix->read(matrix, packed->first_row + first, rows, all);
    for (int r = 0; r < rows; r += PANEL_ROWS)
        fill_panel(packed, first_panel + r / PANEL_ROWS, rows_skip(matrix, all, r),
                   MIN(PANEL_ROWS, rows - r));
    rows_free(all);
}

/* The values of the codes that lie `shift` bits into each row's four bytes of a line. */
static void decode_column(CodeType code, const uint32_t *restrict words, int shift, float *restrict out) {
    const uint8_t *column = (const uint8_t *)words + shift / 8 * PANEL_ROWS;
    switch (code) {
    case CODE_BF16:
        for (int r = 0; r < PANEL_ROWS; r++) out[r] = bf16_to_float((uint16_t)(words[r] >> shift));
        break;
    case CODE_F16:
        for (int r = 0; r < PANEL_ROWS; r++) out[r] = f16_to_float(((const uint16_t *)column)[r]);
        break;
    case CODE_INT4:
        for (int r = 0; r < PANEL_ROWS; r++) out[r] = (float)(int)(words[r] >> shift & 15);
        break;
    case CODE_INT8:
        for (int r = 0; r < PANEL_ROWS; r++) out[r] = (float)(int)(words[r] >> shift & 255);
        break;
    case CODE_FP8:
        for (int r = 0; r < PANEL_ROWS; r++) out[r] = fp8_to_float(column[r]);
        break;
    case CODE_FP4:
        for (int r = 0; r < PANEL_ROWS; r++) out[r] = fp4_to_float(words[r] >> shift & 15);
        break;
    }
}

static void apply_group(const Packed *packed, WeightRule *rule, size_t at, float columns[][PANEL_ROWS],
                        int count) {
    MatrixFormat format = packed->matrix->format;
    float middle = format.code == CODE_INT4 ? 8.0F : format.code == CODE_INT8 ? 128.0F : 0.0F;
    float tensor_scale = packed->matrix->tensor_scale, zeros[PANEL_ROWS], scales[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) {
        zeros[r] = format.has_zeros ? (float)packed->zeros[at + r] : middle;
        scales[r] = get_scale(packed, at + r);
    }
    for (int k = 0; k < count; k++) {
        float *weights = columns[k];
        if (rule)
            for (int r = 0; r < PANEL_ROWS; r++)
                weights[r] = rule(packed->matrix, weights[r] - zeros[r], scales[r]);
        else
            for (int r = 0; r < PANEL_ROWS; r++)
                weights[r] = (weights[r] - zeros[r]) * scales[r] * tensor_scale;
    }
}

int packed_expand(const Packed *packed, WeightRule *rule, int panel, int first_col,
                  float out[BLOCK_COLS][PANEL_ROWS]) {
    MatrixFormat format = packed->matrix->format;
    int bits = code_bits(format.code), count = MIN(BLOCK_COLS, packed->matrix->cols - first_col);
    const uint32_t *words = (const uint32_t *)panel_codes(packed, panel) + first_col * bits / 32 * PANEL_ROWS;
    for (int k = 0; k < count; k++)
        decode_column(format.code, words + k * bits / 32 * PANEL_ROWS, k * bits % 32, out[k]);
    for (int k = 0; packed->groups > 0 && k < count; k += format.group)
        apply_group(packed, rule, panel_group(packed, panel, (first_col + k) / format.group), out + k,
                    MIN(format.group, count - k));
    return count;
}

void packed_row(const Packed *packed, int row, float *out) {
    const int32_t *order = packed->matrix->order;
    float block[BLOCK_COLS][PANEL_ROWS];
    for (int first = 0; first < packed->matrix->cols; first += BLOCK_COLS) {
        int count = packed_expand(packed, NULL, row / PANEL_ROWS, first, block);
        for (int k = 0; k < count; k++)
            out[order ? order[first + k] : first + k] = block[k][row % PANEL_ROWS];
    }
}
