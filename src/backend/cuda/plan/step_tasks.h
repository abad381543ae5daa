/* The tasks of a whole step. Each call replaces the list's contents, and schedules them. */
#pragma once

#include "backend/cuda/plan/plan.h"

/* Admissions and page updates. They differ from step to step, so they are in no graph. */
void plan_updates(GpuPlan *plan, const GpuBatch *batch, TaskList *list);

/* The layers, and from list->first_sampling on the head, the sampler and new drafts. Results go to the plan's
 * `scores`, `top` and `drafts`. */
void plan_step(GpuPlan *plan, const GpuBatch *batch, TaskList *list);
