#include "backend/cuda/tiling.h"

int choose_run_rows(const Gpu *gpu, int rows, int experts) {
    int wanted = 3 * rows / (2 * experts) + 4;
    return wanted <= 8 ? 8 : wanted <= 16 ? 16 : wanted <= 32 ? 32 : wanted <= 96 || !gpu->wgmma ? 64 : 128;
}

Tiling choose_tiling(const Gpu *gpu, const Matmul *p) {
    int m = p->experts ? p->run_rows : p->m;
    bool ragged_heads = p->heads && p->k % TILE_COLS && p->weights.code != CODE_BF16;
    Tiling tiling = {false, m <= 8 ? 8 : m <= 16 ? 16 : m <= 32 ? 32 : 64, m <= 32 ? 64 : 128, 0, 1};
    if (gpu->wgmma && !ragged_heads && (m > 32 || gpu->only_wgmma))
        tiling = (Tiling){true,
                          m <= 16   ? 16
                          : m <= 64 ? 64
                                    : 128,
                          m > 256 || (p->experts && m > 64) ? 256 : 128, 0, 1};
    int jobs = p->experts ? p->run_count : CEIL_DIV(m, tiling.tokens) * MAX(p->heads, 1);
    if (tiling.tokens == 8 && jobs * CEIL_DIV(p->n, 64) < gpu->processors) tiling.rows = 16;
    int blocks = jobs * CEIL_DIV(p->n, tiling.rows);
    if (tiling.rows > 16)
        tiling.splits = MAX(1, MIN(p->k / 1024, tiling.wgmma ? 4 : 2 * gpu->processors / blocks));
    return tiling;
}
