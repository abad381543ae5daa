#include "backend/cuda/plan/offload_tasks.h"
#include "backend/cuda/plan/operations.h"

static View begin_activations(const Pass *pass, const GpuMlp *mlp) {
    return planner_buffer(pass->planner, BUFFER_MLP_ACTIVATIONS, pass->count, mlp->down.k);
}

static void add_mlp(const Pass *pass, const GpuMlp *mlp, GemmInput input) {
    View activations = begin_activations(pass, mlp);
    plan_gate_up(pass->planner, mlp, (GemmOp){.input = input, .y = activations});
    pass_output(pass, &mlp->down, activations, 1);
}

void plan_mlp(Pass *pass, const GpuLayer *layer) {
    pass_enter(pass, PART_MLP);
    add_mlp(pass, &layer->mlp, pass_input(pass, layer, true));
}

/* Begins the logits, and gives the GEMM that writes them. */
static GemmOp router_op(const Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    int stride = experts->route.logit_stride;
    experts->logits = planner_buffer(pass->planner, BUFFER_ROUTER_LOGITS, pass->count, stride);
    return (GemmOp){.matrix = &layer->moe.router,
                    .input = experts->input,
                    .y = experts->logits,
                    .y_stride = stride,
                    .epilogue = EPILOGUE_F32};
}

static View shared_gate_logits(const GpuLayer *layer, const ExpertsOp *experts) {
    return view_from(experts->logits, layer->moe.shared_gate_at);
}

/* After the router. A gate scales the activations, which are fewer than the results. */
static void add_shared_down(const Pass *pass, const GpuLayer *layer, const ExpertsOp *experts,
                            View activations) {
    const GpuMatrix *down = &layer->moe.shared.down;
    if (layer->op->moe.shared_gate)
        plan_sigmoid_gate(pass->planner, (GateOp){.x = activations,
                                                  .rows = pass->count,
                                                  .width = down->k,
                                                  .gates = shared_gate_logits(layer, experts),
                                                  .gate_stride = experts->route.logit_stride});
    pass_output(pass, down, activations, 1);
}

/* A shared expert that does not depend on the router comes first, so that the scheduler can run them side by
 * side. */
static void add_router_and_shared(const Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    const Moe *moe = &layer->op->moe;
    const GpuMlp *shared = &layer->moe.shared;
    pass_enter(pass, PART_SHARED);
    if (moe->shared && !moe->shared_gate) add_mlp(pass, shared, experts->input);
    pass_enter(pass, PART_ROUTER);
    GemmOp router = router_op(pass, layer, experts);
    plan_gemm(pass->planner, router);
    if (!moe->shared_gate) return;

    pass_enter(pass, PART_SHARED);
    router.matrix = &layer->moe.shared_gate;
    router.y = shared_gate_logits(layer, experts);
    if (router.matrix->n) plan_gemm(pass->planner, router);
    View activations = begin_activations(pass, shared);
    plan_gate_up(pass->planner, shared, (GemmOp){.input = experts->input, .y = activations});
    add_shared_down(pass, layer, experts, activations);
    pass_enter(pass, PART_ROUTER);
}

/* Whether the shared expert's gate and up matrices can share the router's launch. */
static bool pairs_with_router(const Pass *pass, const GpuLayer *layer) {
    const GpuMlp *shared = &layer->moe.shared;
    return layer->op->moe.shared && shared->fused && !mlp_permutes(shared) && !layer->moe.router.orders &&
           !layer->moe.shared_gate.n && uses_gemv(pass->planner->gpu) && pass->count <= GEMV_TOKENS;
}

/* Returns the shared expert's activations. */
static View add_router_and_shared_up(const Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    const GpuMlp *shared = &layer->moe.shared;
    View activations = begin_activations(pass, shared);
    plan_gemv_pair(pass->planner, router_op(pass, layer, experts),
                   (GemmOp){.matrix = &shared->gate,
                            .input = experts->input,
                            .y = activations,
                            .epilogue = EPILOGUE_GLU,
                            .limit = shared->limit});
    return activations;
}

static void add_sorted_moe(Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    bool paired = pairs_with_router(pass, layer);
    View activations = {0};
    experts->input = pass_input(pass, layer, false);
    if (paired) {
        activations = add_router_and_shared_up(pass, layer, experts);
    } else {
        add_router_and_shared(pass, layer, experts);
    }
    ExpertRows rows = plan_routing(pass->planner, experts, &pass->pending);
    /* After the sort, it lets the routed experts learn their runs, and load their weights, early. */
    if (paired) add_shared_down(pass, layer, experts, activations);
    plan_expert_fetch(pass, layer, experts, &rows);
    pass_enter(pass, PART_EXPERTS);
    plan_sorted_experts(pass->planner, experts, &rows, &pass->pending);
}

static void add_direct_moe(Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    experts->input = pass_input(pass, layer, !layer->op->moe.shared);
    add_router_and_shared(pass, layer, experts);
    plan_expert_fetch(pass, layer, experts, NULL);
    pass_enter(pass, PART_EXPERTS);
    plan_direct_experts(pass->planner, experts, (SharedDown){0}, pass->sums);
}

/* The shared expert's gate and up matrices share the router's launch. The direct kernels would read its down
 * matrix once for each token, so they take that on only for one or two. */
static void add_direct_moe_with_pair(Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    const GpuMlp *shared = &layer->moe.shared;
    bool takes_down = pass->count <= 2 && shared->down.k == experts->experts->down.k;
    experts->input = pass_input(pass, layer, takes_down);
    View activations = add_router_and_shared_up(pass, layer, experts);
    if (!takes_down) {
        pass_enter(pass, PART_SHARED);
        add_shared_down(pass, layer, experts, activations);
    }
    plan_expert_fetch(pass, layer, experts, NULL);
    pass_enter(pass, PART_EXPERTS);
    SharedDown down = {.down = takes_down ? &shared->down : NULL, .activations = activations};
    if (layer->op->moe.shared_gate) down.gate = shared_gate_logits(layer, experts);
    plan_direct_experts(pass->planner, experts, down, pass->sums);
}

void plan_moe(Pass *pass, const GpuLayer *layer) {
    const Moe *moe = &layer->op->moe;
    int logits = moe->shared_gate ? layer->moe.shared_gate_at + 1 : moe->expert_count;
    ExpertsOp experts = {.experts = &layer->moe.experts,
                         .route = {.logit_stride = ROUND_UP(logits, 2),
                                   .choice_bias = layer->moe.choice_bias,
                                   .route = moe->route,
                                   .normalize = moe->normalize,
                                   .scale = moe->scale,
                                   .expert_count = moe->expert_count,
                                   .top_k = moe->top_k,
                                   .experts_before = moe->experts_before,
                                   .experts_after = moe->experts_after,
                                   .rows = pass->rows->rows,
                                   .spare_slot = pass->plan->sizes.limits.max_slots}};
    pass_enter(pass, PART_ROUTER);
    if (!runs_experts_directly(pass->planner->gpu, experts.experts, pass->count, moe->top_k))
        add_sorted_moe(pass, layer, &experts);
    else if (pairs_with_router(pass, layer))
        add_direct_moe_with_pair(pass, layer, &experts);
    else
        add_direct_moe(pass, layer, &experts);
}
