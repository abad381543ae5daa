/* A program on a GPU: where its weights, state and scratch lie, and from those the tasks of any step. It is
 * plain C and touches no device, so `inspect`, --dry-run and the tests plan for cards that are not there. The
 * CUDA back end runs what it says. One thread at a time. */
#pragma once

#include "backend/cuda/plan/batch.h"
#include "backend/cuda/plan/head_screen.h"
#include "backend/cuda/plan/planner.h"

typedef struct {
    const Program *program;
    const Gpu *gpu;
    const Limits *limits;
    bool taps; /* steps get the tasks for Backend.tap */
    PeerSlots peer_slots;
    void *host_block; /* pinned, for the offloaded experts; NULL to learn how much that takes */

    /* NULL, or that of an earlier plan for the same options. Measuring it is most of the time of planning. */
    const ScratchLayout *scratch;
} GpuPlanOptions;

/* It must not move once it is open. */
typedef struct {
    Gpu gpu;
    bool taps;
    Plan sizes; /* without page_count, which cache_size.h finds */
    GpuModel model;
    GpuLayer draft_heads[HEAD_CUTS]; /* by Step.head_cut: the first rows of one matrix */
    HeadScreen screen;
    Allocator allocator;
    Uploads uploads; /* that fill the weights */

    /* The state buffers. There is one slot more than the limits say, for the rows that pad a step. */
    GpuSlots slots;
    uint8_t *recurrent_state; /* of all slots but the spare one */
    DeltaKept kept_inputs;
    BatchLayout batch;
    uint32_t *masks;
    TokenLogprob *scores;
    TopLogprob *top;
    Drafts *drafts;
    PeerSlots peer_slots;
    View partial_sums; /* with several ranks, or slots */
    View half_sums[2];
    Gpu beside_link; /* with halves: the GPU, less the SMs that are left to NCCL */
    uint8_t *cache;  /* the caller sets it, and the guard among the workspaces */
    Workspaces workspaces;

    ScratchLayout scratch;
    int rows_sampled_at_once;
} GpuPlan;

/* `block` is cleared device memory for the weights, the recurrent state and the scratch, or NULL to learn how
 * much that takes. False if the kernels cannot run the program. Close it either way. */
bool gpu_plan_open(GpuPlan *plan, const GpuPlanOptions *options, void *block, Error *error);
void gpu_plan_close(GpuPlan *plan);

/* Only the sizes and, unless that is NULL, the layout of the scratch. */
bool gpu_plan_sizes(const GpuPlanOptions *options, Plan *sizes, ScratchLayout *scratch, Error *error);

static inline bool gpu_plan_has_mtp(const GpuPlan *plan) {
    return plan->sizes.limits.drafts && plan->model.program->draft_op_count;
}

static inline bool gpu_plan_may_screen(const GpuPlan *plan, StepClass class) {
    return plan->screen.most_rows && class.entries <= plan->screen.most_rows;
}

static inline int cache_value_bytes(const Limits *limits) {
    return limits->cache_type == CACHE_WIDE ? sizeof(Bf16) : 1;
}

static inline size_t recurrent_slot_bytes(const GpuPlan *plan) {
    const GpuDeltas *deltas = &plan->model.deltas;
    return (size_t)deltas->count * deltas->shape.value_heads * sizeof(DeltaHeadState);
}

static inline DeltaStates gpu_plan_delta_states(const GpuPlan *plan) {
    return (DeltaStates){.slots = plan->recurrent_state,
                         .pages = plan->cache,
                         .slot_bytes = (uint32_t)recurrent_slot_bytes(plan),
                         .page_bytes = (uint32_t)plan->sizes.page_bytes};
}
