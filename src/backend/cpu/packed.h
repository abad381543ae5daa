/* The one copy of a matrix that every instruction set multiplies by, at every batch size.
 *
 * Rows are taken 16 at a time into a panel. A panel is a run of 64-byte lines, and line j holds the j-th four
 * bytes of each of its rows. A vector lane thus belongs to one output, so sums never cross lanes, and its
 * four bytes are what a dot-product instruction consumes. F16 and FP8 codes are converted instead, which is
 * cheapest from neighbours, so within a line they lie column by column. Padding rows and columns hold zero
 * bytes. */
#pragma once

#include "base/half.h"
#include "checkpoint/matrix.h"

enum { PANEL_ROWS = 16, LINE_BYTES = 64, BLOCK_COLS = 32 };

typedef struct {
    const Matrix *matrix;
    int first_row, rows; /* the part of the matrix that is held */
    int panels, groups;
    int lines;       /* in a panel, whose columns are padded to BLOCK_COLS */
    uint8_t *codes;  /* [panels][lines][LINE_BYTES] */
    uint8_t *scales; /* [panels][groups][PANEL_ROWS], in the format's scale type */
    uint8_t *zeros;  /* [panels][groups][PANEL_ROWS], if the format has them */
} Packed;

/* The shape alone. packed_place gives it packed_bytes of zeroed memory on a 64-byte boundary. */
Packed packed_describe(const Matrix *matrix, int first_row, int rows);
size_t packed_bytes(const Packed *packed);
void packed_place(Packed *packed, uint8_t *memory);

/* Reads a range of panels from the matrix. Threads may fill different ranges at once. Allocates. */
void packed_fill(const Packed *packed, int first_panel, int panels);

/* The weights of up to BLOCK_COLS columns from `first_col`, a multiple of it, in the stored column order.
 * They are exact if `rule` is NULL. Returns how many there are. */
int packed_expand(const Packed *packed, WeightRule *rule, int panel, int first_col,
                  float out[BLOCK_COLS][PANEL_ROWS]);

/* Exact weights of one row, in the model's column order. */
void packed_row(const Packed *packed, int row, float *out);

static inline size_t scale_bytes(ScaleType type) { return type == SCALE_F32 ? 4 : 2; }

static inline const uint8_t *panel_codes(const Packed *packed, int panel) {
    return packed->codes + (size_t)panel * packed->lines * LINE_BYTES;
}

/* Where a panel's 16 scales or zero points for a group start, in elements. */
static inline size_t panel_group(const Packed *packed, int panel, int group) {
    return ((size_t)panel * packed->groups + group) * PANEL_ROWS;
}
