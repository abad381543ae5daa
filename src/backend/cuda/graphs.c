#include "backend/cuda/graphs.h"

#include "backend/cuda/plan/graph_classes.h"
#include "backend/cuda/plan/step_tasks.h"

/* A step that is all padding has the same tasks as any other of its class. */
static bool capture_class(StepGraph *graph, GpuPlan *plan, const Executor *executor, uint8_t *bytes,
                          TaskList *list, Error *error) {
    for (LogitSharing sharing = least_sharing(plan->model.program); sharing < SHARINGS; sharing++) {
        for (int screened = 0; screened <= gpu_plan_may_screen(plan, graph->class); screened++) {
            graph->class.sharing = sharing;
            graph->class.screened = screened;
            GpuBatch batch = batch_write(&plan->batch, &(Step){0}, graph->class, bytes);
            plan_step(plan, &batch, list);
            if (!executor_capture(executor, list, list->first_sampling, list->count,
                                  &graph->sampling[sharing][screened], error))
                return false;
        }
    }
    return executor_capture(executor, list, 0, list->first_sampling, &graph->layers, error);
}

bool graphs_capture(Graphs *graphs, GpuPlan *plan, Executor executor, Error *error) {
    uint8_t *bytes = xmalloc(batch_max_bytes(&plan->batch));
    TaskList list = {0};
    bool ok = true;
    for (StepClass class = {0};
         ok && next_graph_class(&plan->sizes.limits, gpu_plan_has_mtp(plan), &class);) {
        RESERVE(graphs->classes, graphs->capacity, graphs->count + 1);
        StepGraph *graph = &graphs->classes[graphs->count++];
        *graph = (StepGraph){.class = class};
        ok = capture_class(graph, plan, &executor, bytes, &list, error);
        if (executor.clock.sums) executor.clock.sums++;
    }
    free(list.tasks);
    free(bytes);
    return ok;
}

const StepGraph *graphs_find(const Graphs *graphs, const Limits *limits, const Step *step) {
    for (size_t i = 0; i < graphs->count; i++)
        if (graph_class_holds(limits, graphs->classes[i].class, step)) return &graphs->classes[i];
    return NULL;
}

void graphs_close(Graphs *graphs) {
    for (size_t i = 0; i < graphs->count; i++) {
        const StepGraph *graph = &graphs->classes[i];
        if (graph->layers) cudaGraphExecDestroy(graph->layers);
        for (LogitSharing sharing = 0; sharing < SHARINGS; sharing++)
            for (int screened = 0; screened < 2; screened++)
                if (graph->sampling[sharing][screened])
                    cudaGraphExecDestroy(graph->sampling[sharing][screened]);
    }
    free(graphs->classes);
    *graphs = (Graphs){0};
}
