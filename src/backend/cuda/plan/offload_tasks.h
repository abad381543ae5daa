/* The tasks that bring experts from host memory (docs/dev/plan.md). */
#pragma once

#include "backend/cuda/plan/pass.h"

/* At the start of a step. If it streams experts ahead, the first offloaded layer's set out. */
void plan_first_stream(const Pass *pass);

/* Between a layer's routing and its experts. It adds nothing for a resident layer. `sorted` is NULL for the
 * direct kernels. */
void plan_expert_fetch(const Pass *pass, const GpuLayer *layer, ExpertsOp *op, const ExpertRows *sorted);
