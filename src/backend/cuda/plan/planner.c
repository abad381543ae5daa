#include "backend/cuda/plan/planner.h"

#include <string.h>

Planner planner_start(const Gpu *gpu, ScratchLayout *scratch, TaskList *list) {
    list->count = 0;
    list->first_sampling = 0;
    list->scheduled = 0;
    return (Planner){.gpu = gpu, .scratch = scratch, .list = list};
}

View planner_buffer(Planner *planner, BufferId id, size_t rows, size_t width) {
    planner->beginning |= BUFFER_BIT(id);
    return scratch_view(planner->scratch, id, rows * width);
}

Task *planner_add(Planner *planner, TaskKind kind, Launch launch) {
    TaskList *list = planner->list;
    RESERVE(list->tasks, list->capacity, list->count + 1);
    Task *task = memset(&list->tasks[list->count++], 0, sizeof *task);
    task->kind = kind;
    task->part = planner->part;
    task->launch = launch;
    task->launch.grid.y = MAX(launch.grid.y, 1);
    task->launch.grid.z = MAX(launch.grid.z, 1);
    task->begins = planner->beginning;
    planner->beginning = 0;
    return task;
}

void planner_finish(Planner *planner, const Workspaces *workspaces) {
    schedule_tasks(planner->list, planner->gpu, workspaces);
    scratch_admit(planner->scratch, planner->list);
}
