/* Some rows on their way through the layers: the state of their residual stream while tasks are added. */
#pragma once

#include "backend/cuda/plan/plan.h"
#include "backend/cuda/plan/row_tasks.h"

/* With several residual streams, an operation adds its result to `residual` as zeros. */
typedef struct {
    View values, logits;
    const StreamMixer *open; /* that of the latest operation, until its result has entered the streams */
} PassStreams;

typedef struct {
    Planner *planner;
    const GpuPlan *plan;
    const Program *program;
    const GpuBatch *batch;
    const BatchRows *rows;
    int count;
    bool only_stores; /* attention fills the KV cache, and goes no further */

    View residual;
    View sums;            /* where operations add their results: the residual stream itself, with one rank */
    View background_sums; /* only for one of two halves (halves.h) */
    Pending pending;
    bool unreduced;          /* the sums and the pending add are left to the next norm's fused all-reduce */
    View normed, normed_fp8; /* the latest norm's result; the second with Planner.fp8_codes */
    PassStreams streams;

    /* From pass_embed on. */
    View cache_indices;
    View cos_sin[MAX_ROPES];
} Pass;

/* Begins the lifetime of its residual stream. */
Pass pass_start(Planner *planner, const GpuPlan *plan, const GpuBatch *batch, const BatchRows *rows,
                BufferId residual);

/* Books the next tasks under `part`, unless they make drafts. */
static inline void pass_enter(const Pass *pass, Part part) {
    if (pass->planner->part != PART_DRAFT) pass->planner->part = part;
}

/* Looks up the rows' pages and rotations, and writes the embeddings of the tokens `ahead` positions after
 * them. */
void pass_embed(Pass *pass, int ahead, View out);

/* The layer's normed input. If `may_fuse`, it may leave the norm of a few tokens to the GEMM. */
GemmInput pass_input(Pass *pass, const GpuLayer *layer, bool may_fuse);

/* Ends an operation: adds the matrix times x to the sums. */
void pass_output(const Pass *pass, const GpuMatrix *matrix, View x, float scale);

/* Whether the ranks, real or imitated, sum their results after the layer. */
bool pass_reduces(const Pass *pass, const GpuLayer *layer);

/* Sums the ranks' results, if that is due after the layer. That, or their addition to the residual stream,
 * may be left to the next pass_input or pass_flush. */
void pass_all_reduce(Pass *pass, const GpuLayer *layer);

/* Completes the residual stream. */
void pass_flush(Pass *pass);

/* In place on the view's first bytes. With one rank it adds no task. */
void pass_collective(const Pass *pass, View view, Collective collective);

/* Adds a task for Backend.tap, if the plan has them. */
void pass_tap(const Pass *pass, View values, Tap tap);
