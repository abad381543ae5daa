/* NEON with the dot product extension. */
#include "backend/cpu/simd/neon.h"

SPECIALIZED void dot_blocks(int rows, int quads, const Words codes[QUADS], const Block *const blocks[],
                            Ints sums[]) {
    for (int r = 0; r < rows; r++) sums[r] = dot_block(quads, codes, blocks[r]);
}

#include "backend/cpu/simd/table.h"

const Kernels NEON_KERNELS = VECTOR_KERNELS("neon");
