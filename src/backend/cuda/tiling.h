/* Picks a matrix kernel from the product's shape and the GPU's size. Nothing is timed at start-up;
 * `nibble bench kernels --sweep` shows how the choice compares with all others. */
#pragma once

#include "backend/cuda/kernels/matmul.h"

Tiling choose_tiling(const Gpu *gpu, const Matmul *p);

/* Fills `list` with every kernel that this GPU has for the code, and returns their number. */
int list_tilings(const Gpu *gpu, CodeType code, Tiling list[MAX_TILINGS]);

/* Whether a listed kernel takes a product with k columns. */
bool can_take(Tiling tiling, int k, bool experts);

void launch_tiled(const Gpu *gpu, const Matmul *matmul, Tiling tiling);
const char *family_name(Family family);

/* Whether the kernels for a few tokens may run at all. Their sums meet in an order of their own. */
bool uses_matvec(const Gpu *gpu);

/* Whether products with up to n rows in all may have an InputNorm. An n of 0 stands for any. */
bool can_fuse_norm(const Gpu *gpu, int m, int n, int k);

/* Whether so few tokens are better served without sorting them by expert. */
bool runs_experts_directly(const Gpu *gpu, int tokens);

/* The longest run to make when `rows` are dealt among `experts`, with a bit in `codes` for each CodeType. */
int choose_run_rows(const Gpu *gpu, int rows, int experts, unsigned codes);
