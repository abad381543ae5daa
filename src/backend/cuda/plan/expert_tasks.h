/* The tasks of an MoE layer's routed experts, from the router's logits on. */
#pragma once

#include "backend/cuda/plan/gemm_tasks.h"

enum { FEW_DIRECT_TOKENS = 4 }; /* up to it, the direct kernels win on every card */

typedef struct {
    const GpuMlp *experts;
    Route route; /* its settings, without tokens, run_rows and buffers */
    View logits;
    GemmInput input;
    KvPrefetch next_attention; /* for the direct kernels, which may lower its blocks */

    /* Set by plan_expert_fetch, for the direct kernels. */
    FetchedExperts fetched;
    View top_k_ids, top_k_weights;
} ExpertsOp;

/* A residual add that is left to the next norm, which saves a kernel. */
typedef struct {
    PendingAdd add;
    BufferSet buffers;
} Pending;

/* Sorts the tokens by expert, for grouped GEMMs. The input must have no norm. */
ExpertRows plan_routing(Planner *planner, const ExpertsOp *op, Pending *pending);
void plan_sorted_experts(Planner *planner, const ExpertsOp *op, const ExpertRows *rows, Pending *pending);

/* Whether so few tokens are better served without sorting them, and the direct kernels can. */
bool runs_experts_directly(const Gpu *gpu, const ExpertsOp *op, int tokens);

/* A shared expert's second half, which the direct kernels can take on if it is as wide as the others. */
typedef struct {
    const GpuMatrix *down; /* or NULL */
    View activations;
    View gate; /* in the logits; without elements if it has none */
} SharedDown;

void plan_direct_experts(Planner *planner, const ExpertsOp *op, SharedDown shared, View residual);
