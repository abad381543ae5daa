/* Derives from the tasks' buffers all that lets them overlap: the side stream, and programmatic dependent
 * launch (PDL). docs/dev/plan.md has the rules. */
#pragma once

#include "backend/cuda/plan/gpu.h"
#include "backend/cuda/plan/task.h"

/* What kernels need that depends on their stream, or on the process. */
typedef struct {
    float *split_k[STREAM_COUNT]; /* without the second, all tasks stay on the main stream */
    SpinGuard guard;
} Workspaces;

/* Schedules the tasks that were added since the last call. Any kernel may still be running when they start.
 */
void schedule_tasks(TaskList *list, const Gpu *gpu, const Workspaces *workspaces);
