/* The tasks of a whole step. Each call replaces the list's contents, and schedules them. */
#pragma once

#include "backend/cuda/plan/pass.h"
#include "backend/cuda/plan/plan.h"

/* Admissions and page updates. They differ from step to step, so they are in no graph. */
void plan_updates(GpuPlan *plan, const GpuBatch *batch, TaskList *list);

/* The layers, and from list->first_sampling on the head, the sampler and new drafts. Results go to the plan's
 * `scores`, `top` and `drafts`. */
void plan_step(GpuPlan *plan, const GpuBatch *batch, TaskList *list);

/* plan_step in two calls. Planning takes some tenths of a millisecond, so an idle GPU can be given the first
 * layers meanwhile: after plan_first_layers, the list's tasks are final. A StepPlanner must not be moved. */
typedef struct {
    GpuPlan *plan;
    Planner planner;
    Pass pass, halves[2];
    int next_op;
} StepPlanner;

void plan_first_layers(StepPlanner *step, GpuPlan *plan, const GpuBatch *batch, TaskList *list);
void plan_rest_of_step(StepPlanner *step);
