#include "backend/cuda/tiling.h"
#include <stdio.h>

int choose_run_rows(const Gpu *gpu, int rows, int experts) {
    int wanted = 3 * rows / (2 * experts) + 4;
    return wanted <= 8 ? 8 : wanted <= 16 ? 16 : wanted <= 32 ? 32 : wanted <= 96 || !gpu->wgmma ? 64 : 128;
}

int list_tilings(const Gpu *gpu, CodeType code, Tiling list[MAX_TILINGS]) {
    int count = mma_tilings(code, list, matvec_tilings(list, 0));
    return gpu->wgmma ? wgmma_tilings(code, list, count) : count;
}

void launch_tiled(const Gpu *gpu, const Matmul *matmul, Tiling tiling) {
    switch (tiling.family) {
    case FAMILY_MATVEC: launch_matvec(gpu, matmul, tiling); break;
    case FAMILY_MMA: launch_matmul_mma(gpu, matmul, tiling); break;
    case FAMILY_WGMMA: launch_matmul_wgmma(gpu, matmul, tiling); break;
    }
}

const char *family_name(Family family) {
    return family == FAMILY_MATVEC ? "matvec" : family == FAMILY_MMA ? "mma" : "wgmma";
}

bool can_fuse_norm(const Gpu *gpu, int m, int k) { return !gpu->only_wgmma && m <= 2 && m * k <= 12288; }

static Tiling choose_matvec(const Gpu *gpu, const Matmul *p) {
    int strips = CEIL_DIV(p->n, STRIP_ROWS) * MAX(p->heads, 1), col_blocks = CEIL_DIV(p->k, TILE_COLS),
        warps = 8;
    while (warps > 1 && (strips * warps > KNOB("MVW", 24) * gpu->processors || warps > col_blocks))
        warps /= 2;
    bool deep = code_bits(p->weights.code) * CEIL_DIV(col_blocks, warps) > 16 &&
                strips * warps <= 8 * gpu->processors;
    return (Tiling){FAMILY_MATVEC, MATVEC_TOKENS, 8 * STRIP_ROWS / warps,
                    deep || p->weights.code == CODE_BF16, 1};
}

Tiling choose_tiling(const Gpu *gpu, const Matmul *p) {
    Tiling t;
    if (getenv("TILING") &&
        sscanf(getenv("TILING"), "%u,%d,%d,%d,%d", &t.family, &t.tokens, &t.rows, &t.variant, &t.splits))
        return t;
    if (p->norm.weight || (!p->experts && !gpu->only_wgmma && p->m <= 8 && p->m * p->k <= 24576))
        return choose_matvec(gpu, p);
    int m = p->experts ? p->run_rows : p->m;
    bool ragged_heads = p->heads && p->k % TILE_COLS && p->weights.code != CODE_BF16;
    Tiling tiling = {FAMILY_MMA, m <= 8 ? 8 : m <= 16 ? 16 : m <= 32 ? 32 : 64, m <= 32 ? 64 : 128, 0, 1};
    if (gpu->wgmma && !ragged_heads && (m > 32 || gpu->only_wgmma))
        tiling = (Tiling){FAMILY_WGMMA, m <= 16 ? 16 : m <= 64 ? 64 : 128, 128, m <= 16, 1};
    int jobs = p->experts ? p->run_count : CEIL_DIV(m, tiling.tokens) * MAX(p->heads, 1);
    int blocks = jobs * CEIL_DIV(p->n, tiling.rows);
    tiling.splits =
        MAX(1, MIN(p->k / 1024, tiling.family == FAMILY_WGMMA ? 4 : 2 * gpu->processors / blocks));
    return tiling;
}
