/* The tasks of a GEMM with 8-bit activations. */
#pragma once

#include "backend/cuda/plan/gemm_op.h"

static inline int fp8_tile_tokens(const Gpu *gpu) { return gpu->wgmma ? FP8_WGMMA_TOKENS : FP8_MMA_TOKENS; }

bool gets_fp8_inputs(const Planner *planner, const GpuMatrix *matrix);

/* If their runs are long enough. */
bool experts_get_fp8_inputs(const Planner *planner, const GpuMlp *experts);

/* Returns the input's own FP8 rows, or else adds a task that makes them. */
View plan_fp8_input(Planner *planner, GemmInput input, int cols);

/* For one code of the op's matrix. It reads `op->input.fp8`. */
void plan_fp8_gemm(Planner *planner, Gemm gemm, const GemmOp *op);
