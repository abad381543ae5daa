/* NEON with i8mm, whose smmla multiplies eight columns of two inputs by those of two matrix rows. */
#include "backend/cpu/simd/neon.h"

static inline Bytes eight_of_each(const Block *first, const Block *second, int quad) {
    return (Bytes)vcombine_s32(vld1_s32(first->quads + quad), vld1_s32(second->quads + quad));
}

/* The codes are paired up alike for all inputs, so the compiler does that once for a block. */
SPECIALIZED void dot_blocks(int rows, int quads, const Words codes[QUADS], const Block *const blocks[],
                            Ints sums[]) {
    for (int r = 0; r + 2 <= rows; r += 2) {
        Ints low = {0}, high = {0}; /* [input][matrix row], for rows 0 and 1, and for rows 2 and 3 */
        for (int j = 0; j < quads; j += 2) {
            Bytes inputs = eight_of_each(blocks[r], blocks[r + 1], j);
            low = vmmlaq_s32(low, inputs, (Bytes)vzip1q_u32(codes[j], codes[j + 1]));
            high = vmmlaq_s32(high, inputs, (Bytes)vzip2q_u32(codes[j], codes[j + 1]));
        }
        sums[r] = (Ints)vzip1q_s64((int64x2_t)low, (int64x2_t)high);
        sums[r + 1] = (Ints)vzip2q_s64((int64x2_t)low, (int64x2_t)high);
    }
    if (rows % 2) sums[rows - 1] = dot_block(quads, codes, blocks[rows - 1]);
}

#include "backend/cpu/simd/table.h"

const Kernels I8MM_KERNELS = VECTOR_KERNELS("i8mm");
