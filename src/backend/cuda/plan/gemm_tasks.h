/* The tasks of a GEMM, with their grids and shared memory. */
#pragma once

#include "backend/cuda/plan/gemm_op.h"

/* Permutes the input if the matrix has a column order, and adds a GEMM for each of its codes. */
void plan_gemm(Planner *planner, GemmOp op);

/* These take the matrices from their second argument. y = silu(gate x) * up x for the second. */
void plan_projection(Planner *planner, const Projection *projection, GemmOp op);
void plan_gate_up(Planner *planner, const GpuMlp *mlp, GemmOp op);

/* Two GEMVs of one input in one launch, for up to GEMV_TOKENS rows and no column order. */
void plan_gemv_pair(Planner *planner, GemmOp first, GemmOp second);

/* Two projections of one input. Where it can, the small one rides in the large one's launch. */
void plan_two_projections(Planner *planner, const Projection *small, GemmOp small_op, const Projection *large,
                          GemmOp large_op);

/* For a task whose launch includes a register GEMV: declares its buffers, and sets the launch to the GEMV's.
 */
RegisterGemv bind_register_gemv(Task *task, GemmOp op);
