/* Holds a scheduled list against the rules of CUDA, by address and without the scheduler's reasoning. */
#pragma once

#include "backend/cuda/plan/plan.h"

/* False, with the task and the rule, if a launch passes a limit, a buffer is used out of bounds or after
 * another has overwritten it, or two tasks that may run at the same time conflict. */
bool check_tasks(const GpuPlan *plan, const TaskList *list, Error *error);
