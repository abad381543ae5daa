#include "backend/cuda/plan/gemv_tiling.h"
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

/* Returns the shared expert's activations, if there is one. It comes first, so that the scheduler can run it
 * beside the router. */
static View add_shared_up_and_router(const Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    const GpuMlp *shared = &layer->moe.shared;
    View activations = {0};
    if (layer->op->moe.shared) {
        pass_enter(pass, PART_SHARED);
        activations = begin_activations(pass, shared);
        plan_gate_up(pass->planner, shared, (GemmOp){.input = experts->input, .y = activations});
    }
    pass_enter(pass, PART_ROUTER);
    GemmOp router = router_op(pass, layer, experts);
    plan_gemm(pass->planner, router);
    if (layer->moe.shared_gate.n) {
        router.matrix = &layer->moe.shared_gate;
        router.y = shared_gate_logits(layer, experts);
        plan_gemm(pass->planner, router);
    }
    return activations;
}

/* Whether the shared expert's gate and up matrices can share the router's launch. */
static bool pairs_with_router(const Pass *pass, const GpuLayer *layer) {
    const GpuMlp *shared = &layer->moe.shared;
    return layer->op->moe.shared && shared->fused && !mlp_permutes(shared) && !layer->moe.router.orders &&
           !layer->moe.shared_gate.n && uses_gemv(pass->planner->gpu) && pass->count <= GEMV_TOKENS;
}

/* The same, in one launch if that is possible. */
static View add_router_and_shared_up(const Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    const GpuMlp *shared = &layer->moe.shared;
    if (!pairs_with_router(pass, layer)) return add_shared_up_and_router(pass, layer, experts);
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
    experts->input = pass_input(pass, layer, false);
    View activations = add_router_and_shared_up(pass, layer, experts);
    ExpertRows rows = plan_routing(pass->planner, experts, &pass->pending);
    /* After the sort, it lets the routed experts learn their runs, and load their weights, early. */
    if (layer->op->moe.shared) add_shared_down(pass, layer, experts, activations);
    plan_expert_fetch(pass, layer, experts, &rows);
    pass_enter(pass, PART_EXPERTS);
    plan_sorted_experts(pass->planner, experts, &rows, &pass->pending);
}

/* The direct kernels read the shared expert's down matrix once for each token, so they take that on only for
 * few. */
static void add_direct_moe(Pass *pass, const GpuLayer *layer, ExpertsOp *experts) {
    const GpuMlp *shared = &layer->moe.shared;
    bool has_shared = layer->op->moe.shared != NULL;
    bool takes_down = pairs_with_router(pass, layer) && pass->count <= FEW_DIRECT_TOKENS &&
                      shared->down.k == experts->experts->down.k;
    experts->input = pass_input(pass, layer, takes_down || !has_shared);
    View activations = add_router_and_shared_up(pass, layer, experts);
    if (has_shared && !takes_down) {
        pass_enter(pass, PART_SHARED);
        add_shared_down(pass, layer, experts, activations);
    }
    plan_expert_fetch(pass, layer, experts, NULL);
    pass_enter(pass, PART_EXPERTS);
    experts->next_attention = describe_kv_prefetch(pass, layer + 1);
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
    if (!runs_experts_directly(pass->planner->gpu, &experts, pass->count))
        add_sorted_moe(pass, layer, &experts);
    else
        add_direct_moe(pass, layer, &experts);
}
