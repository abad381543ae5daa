/* An estimate of the time that a tiled GEMM takes. */
#pragma once

#include "backend/cuda/plan/tiling.h"

/* How the mma kernel runs a tile on this GPU. */
typedef struct {
    int stages, shared_bytes, blocks_per_sm;
} MmaOccupancy;

MmaOccupancy mma_occupancy(const Gpu *gpu, const Gemm *gemm, int tile);

/* What the busiest block does. The estimate is a fitted formula in these. */
typedef struct {
    float col_blocks; /* that it multiplies, weighted for sharing its SM and for where it finds x */
    float tiles;      /* whose prologue and epilogue it runs */
    float partials;   /* sets of partial sums that it adds */
    float results;    /* of a tile, in units of 1,024 */
    float reading;    /* microseconds to read all weights */
} GemmWork;

GemmWork gemm_work(const Gpu *gpu, const Gemm *gemm, Tiling tiling);

/* Microseconds, for GEMM_MMA or GEMM_WGMMA. Only comparisons between tilings mean anything. */
float gemm_cost(const Gpu *gpu, const Gemm *gemm, Tiling tiling);

/* The part of that which split-K adds. */
float gemm_fix_up_cost(const Gpu *gpu, const Gemm *gemm, Tiling tiling);
