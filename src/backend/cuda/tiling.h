/* Picks a matrix kernel from the product's shape and the GPU's size. Nothing is timed at start-up;
 * `nibble bench kernels --sweep` shows how the choice compares with all others. */
#pragma once

#include "backend/cuda/kernels/matmul.h"

Tiling choose_tiling(const Gpu *gpu, const Matmul *matmul);

/* The longest run to make when `rows` are dealt among `experts`. */
int choose_run_rows(const Gpu *gpu, int rows, int experts);
