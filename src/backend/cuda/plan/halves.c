#include "backend/cuda/plan/halves.h"

/* Recurrent state is updated a whole entry at a time. Residual streams and taps have all rows. Offloaded
 * experts would be streamed twice. */
static bool may_halve(const GpuPlan *plan) {
    int least = plan->gpu.halving_rows;
    return (plan->model.program->ranks > 1 || plan->gpu.imitated_ranks) && least &&
           least <= plan->sizes.limits.max_rows && !plan->model.deltas.count &&
           !program_streams(plan->model.program) && !plan->taps && !plan->model.offload.layer_count;
}

void place_halves(GpuPlan *plan) {
    if (!may_halve(plan)) return;
    const Limits *limits = &plan->sizes.limits;
    size_t values = (size_t)first_half_rows(limits->max_rows) * plan->model.program->hidden;
    for (int i = 0; i < 2; i++)
        plan->half_sums[i] = (View){.id = BUFFER_FIRST_HALF_SUMS + i,
                                    .data = allocator_take(&plan->allocator, values * sizeof(Bf16)),
                                    .elements = values};
    plan->batch.half_entries = xcalloc(limits->max_slots + 1, sizeof(Entry));

    /* A GEMM with a block for every SM would need a second wave for those that NCCL holds. Over PCIe or a
     * network, that is a few. Clusters need an even number. */
    plan->beside_link = plan->gpu;
    plan->beside_link.sms -= MAX(4, plan->gpu.sms / 32 * 2);
}

static View rows_from(View view, size_t first, size_t rows, size_t width) {
    view = view_from(view, first * width);
    view.elements = rows * width;
    return view;
}

void halves_split(const Pass *whole, Pass halves[2]) {
    const GpuPlan *plan = whole->plan;
    for (int i = 0, first = 0; i < 2; first += halves[i++].count) {
        Pass *half = &halves[i];
        *half = *whole;
        half->rows = &whole->batch->halves[i];
        half->count = half->rows->row_count;
        half->residual = rows_from(whole->residual, first, half->count, whole->program->hidden);
        half->sums = plan->partial_sums;
        half->background_sums = plan->half_sums[i];
        half->cache_indices = rows_from(whole->cache_indices, first, half->count, MAX_CACHE_GROUPS);
        for (int r = 0; r < plan->model.rope_count; r++)
            half->cos_sin[r] = rows_from(whole->cos_sin[r], first, half->count, plan->model.ropes[r].dims);
    }
    whole->planner->gpu = &plan->beside_link;
}

void halves_join(Pass halves[2]) {
    Planner *planner = halves->planner;
    pass_flush(&halves[0]);
    planner->gpu = &halves->plan->gpu;
    planner_add(planner, TASK_COLLECTIVE, (Launch){0})->collective.kind = COLLECTIVE_AWAIT_BACKGROUND;
    pass_flush(&halves[1]);
}
