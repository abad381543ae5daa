/* When the two GEMV kernels are the fastest, and with which tiling. tiling.h asks here first. */
#pragma once

#include "backend/cuda/kernels/gemm/gemv.h"
#include "backend/cuda/plan/tiling.h"

enum { MAX_REGISTER_GEMV_COLS = 4 * REGISTER_GEMV_WARPS * REGISTER_GEMV_COLS };

/* Without splits. */
Tiling register_gemv(void);
Tiling stream_gemv(int rows, bool deep_ring);

/* Whether the kernels for a few tokens may run at all. They add their sums in an order of their own. */
bool uses_gemv(const Gpu *gpu);

/* Whether GEMMs with up to n rows in all may have an InputNorm. An n of 0 stands for any. */
bool can_fuse_norm(const Gpu *gpu, int m, int n, int k);

/* Whether a whole run of rows of k columns is too much for the streaming GEMV to stage. */
bool has_long_rows(int k);

/* False if a tiled kernel would be faster. Only if uses_gemv. */
bool choose_gemv(const Gpu *gpu, const Gemm *gemm, Tiling *tiling);

/* The streaming GEMV that comes nearest to mma, for a large matrix and up to GEMV_TOKENS. */
Tiling tall_stream_gemv(const Gemm *gemm);
