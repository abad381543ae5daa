#include "backend/cuda/pass.h"
#include "backend/cuda/tiling.h"

void run_mlp(const Pass *pass, const MlpWeights *mlp, Matmul input, Bf16 *inner) {
    input.y = inner;
    multiply_gated(pass->multiplier, mlp, input);
    add_to_residual(pass, &mlp->down, inner);
}

static Route route_for(const Pass *pass, const Moe *moe, const MoeLayer *layer) {
    Route route = pass->forward->route;
    route.tokens = pass->count, route.choice_bias = layer->choice_bias, route.route = moe->route;
    route.normalize = moe->normalize, route.scale = moe->scale;
    route.expert_count = moe->expert_count, route.top_k = moe->top_k;
    route.experts_before = moe->experts_before, route.experts_after = moe->experts_after;
    route.run_rows =
        choose_run_rows(pass->gpu, pass->count * moe->top_k, moe->expert_count,
                        layer->experts.gate.codes | layer->experts.up.codes | layer->experts.down.codes);
    return route;
}

static Matmul router_product(Matmul input, const Route *route) {
    input.y = (float *)route->logits, input.y_stride = route->logit_stride, input.output = OUT_F32;
    return input;
}

/* With up to some hundred rows, neither routing nor the shared expert fills the GPU, so they run side by
 * side. If this returns true, device_join is owed. */
static bool start_shared_aside(const Pass *pass, const MlpWeights *shared, Matmul input) {
    if (pass->count > 256 || !is_plain_mlp(shared)) return false;
    Pass aside = *pass;
    aside.multiplier = &pass->forward->aside;
    device_fork(pass->forward->device);
    run_mlp(&aside, shared, input, pass->forward->work[2]);
    return true;
}

/* The shared expert does not depend on the router, so its first half rides along with that. The direct
 * kernels would read its second half once for each token, so they take it only for a token or two. */
static void run_few_experts(Pass *pass, const Layer *whole, DirectExperts direct) {
    const MoeLayer *layer = &whole->moe;
    const MlpWeights *shared = whole->op->moe.shared ? &layer->shared : NULL;
    Bf16 *inner = pass->forward->work[2];
    bool rides = shared && is_plain_mlp(shared) && !layer->router.orders &&
                 pass->count * ROUND_UP(direct.hidden, TILE_COLS) <= MATVEC_PAIR_VALUES;
    bool finished = rides && pass->count <= 2 && shared->down.k == direct.inner;
    Matmul input = normed_input(pass, whole, finished || !shared),
           logits = router_product(input, &direct.route);
    logits.release_late = direct.x_ready = true;
    bool aside = shared && !rides && start_shared_aside(pass, shared, input);
    if (rides) {
        Matmul gated = input;
        gated.y = inner, gated.output = OUT_GLU, gated.release_late = true;
        logits = product_with(pass->multiplier, &layer->router, logits);
        gated = product_with(pass->multiplier, &shared->gate, gated);
        launch_matvec_pair(pass->gpu, &logits, &gated);
    } else {
        multiply(pass->multiplier, &layer->router, logits);
    }
    if (aside) device_join(pass->forward->device);
    read_clock(pass, PART_ROUTER);
    if (finished) {
        direct.shared = shared->down.packed, direct.shared_between = inner;
    } else if (shared && !aside) {
        rides ? add_to_residual(pass, &shared->down, inner) : run_mlp(pass, shared, input, inner);
        read_clock(pass, PART_SHARED);
    }
    direct.x = input.x, direct.norm = input.norm;
    launch_direct_experts(pass->gpu, &direct);
    read_clock(pass, PART_EXPERTS);
}

static void run_sorted_experts(Pass *pass, const Layer *whole, const Route *route) {
    const Forward *forward = pass->forward;
    const MoeLayer *layer = &whole->moe;
    Matmul input = normed_input(pass, whole, false);
    bool aside = whole->op->moe.shared && start_shared_aside(pass, &layer->shared, input);
    multiply(pass->multiplier, &layer->router, router_product(input, route));
    launch_route(pass->gpu, route);
    if (aside) device_join(forward->device);
    read_clock(pass, PART_ROUTER);
    if (whole->op->moe.shared && !aside) {
        run_mlp(pass, &layer->shared, input, forward->work[2]);
        read_clock(pass, PART_SHARED);
    }
    multiply_experts(pass->multiplier, &layer->experts, route, input.x, forward->work[0], forward->work[1]);
    pass->owed = (ExpertSum){forward->work[1], route->places, route->weights, route->top_k};
    launch_experts_reading(pass->gpu, pass->clock, route->runs, route->used_runs);
}

void run_moe(Pass *pass, const Layer *layer) {
    DirectExperts direct = {.route = route_for(pass, &layer->op->moe, &layer->moe),
                            .between = pass->forward->work[0],
                            .residual = pass->terms};
    if (runs_experts_directly(pass->gpu, pass->count) && direct_experts_of(&layer->moe.experts, &direct))
        run_few_experts(pass, layer, direct);
    else
        run_sorted_experts(pass, layer, &direct.route);
}
