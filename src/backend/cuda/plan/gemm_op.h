/* A GEMM as the planner asks for it, and how that becomes a kernel's arguments. */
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

/* The part of BUFFER_EXPERT_RUNS before the runs. */
enum { USED_RUNS_BYTES = sizeof(ExpertRun) };

/* The elements from the start of the first row to the end of the last head of the last. */
static inline size_t gemm_extent(int rows, int stride, int heads, int head_step, int width) {
    return (size_t)(rows - 1) * stride + (size_t)MAX(heads - 1, 0) * head_step + width;
}

/* All but the addresses of activations. */
Gemm describe_gemm(const GemmOp *op);

const ExpertRun *bind_expert_runs(Task *task, const ExpertRows *experts);

/* Declares the results and any runs, and gives the GEMM their addresses. */
Gemm bind_all_but_input(Task *task, Gemm gemm, const GemmOp *op);

/* The same, with the input too. */
Gemm bind_gemm_buffers(Task *task, Gemm gemm, const GemmOp *op);
