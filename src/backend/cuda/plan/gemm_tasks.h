/* The tasks of a GEMM, with their grids and shared memory. */
#pragma once

#include "backend/cuda/plan/planner.h"

/* A GEMM's input rows. Unless the norm is NORM_NONE, x is FP32 and the GEMM applies it; see can_fuse_norm. */
typedef struct {
    View x;
    View fp8; /* the same rows for the FP8 GEMMs, if it has data; they make their own otherwise */
    int rows;
    int stride; /* 0 for dense rows */
    Norm norm;
} GemmInput;

/* A step's (token, expert) pairs, sorted by expert. */
typedef struct {
    View runs, tokens; /* BUFFER_EXPERT_RUNS, which starts with the number in use, and BUFFER_SORTED_TOKENS */
    int pairs, run_count, run_rows;
    int likely_experts; /* as in Gemm */
    bool fp8_inputs;    /* the runs are for the FP8 GEMMs, which cannot gather */
} ExpertRows;

/* Strides, steps and a scale of 0 mean dense rows and 1. */
typedef struct {
    const GpuMatrix *matrix;
    GemmInput input;
    View y;
    int y_stride;
    Epilogue epilogue;
    float scale, limit;
    int x_head_step, y_head_step;
    const ExpertRows *experts; /* for a matrix of experts. y has a row for each pair */
    bool gathers;              /* x has a row for each token, not for each pair */
} GemmOp;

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

/* Declares the results and any runs, and gives the GEMM their addresses. */
Gemm bind_all_but_input(Task *task, Gemm gemm, const GemmOp *op);

/* The part of BUFFER_EXPERT_RUNS before the runs. */
enum { USED_RUNS_BYTES = sizeof(ExpertRun) };
