/* add_block for sets with 32 registers and an instruction that sums four products of bytes. A block of LANES
 * matrix rows is unpacked into registers, and stays there while all inputs pass by. */
#pragma once

#include "backend/cpu/simd/vectors.h"

enum { DOT_ROWS = 4 };

/* sums[r] = `quads` words of codes of each lane times block r, for up to DOT_ROWS blocks. Codes are bytes,
 * which are signed if DOT_SIGNED. */
SPECIALIZED void dot_blocks(int rows, int quads, const Words codes[QUADS], const Block *const blocks[],
                            Ints sums[]);

typedef struct {
    Words codes[QUADS];
    Reals zeros, scales;
} Slice;

SPECIALIZED void add_rows(int rows, int quads, const Slice *slice, Blocks all, int first, float *out) {
    const Block *blocks[DOT_ROWS];
    Ints sums[DOT_ROWS];
    for (int r = 0; r < rows; r++) blocks[r] = block_at(all, first + r);
    dot_blocks(rows, quads, slice->codes, blocks, sums);
    for (int r = 0; r < rows; r++)
        add_scaled(sums[r], slice->zeros, slice->scales, blocks[r], out + (first + r) * PANEL_ROWS);
}

SPECIALIZED void add_block(CodeType code, const Codes *codes, Blocks blocks, float out[][PANEL_ROWS]) {
    const int quads = block_quads(code);
#pragma GCC unroll 4
    for (int s = 0; s < SLICES; s++) {
        Slice slice = {.zeros = codes->zeros[s], .scales = codes->scales[s]};
        if (code != CODE_INT8) {
            for (int j = 0; j < quads; j++) slice.codes[j] = load_nibbles(code, codes->lines, j, s);
        } else {
            for (int j = 0; j < QUADS; j++)
                slice.codes[j] = load_words(codes->lines, j, s) ^ (DOT_SIGNED ? 0x80808080 : 0);
            if (DOT_SIGNED) slice.zeros -= 128;
        }
        int r = 0;
        for (; r + DOT_ROWS <= blocks.rows; r += DOT_ROWS)
            add_rows(DOT_ROWS, quads, &slice, blocks, r, out[0] + s * LANES);
        for (; r < blocks.rows; r++) add_rows(1, quads, &slice, blocks, r, out[0] + s * LANES);
    }
}
