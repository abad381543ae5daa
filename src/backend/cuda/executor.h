/* Queues scheduled tasks on the GPU, as launches or into a CUDA graph. It decides nothing. */
#pragma once

#include "backend/cuda/device.h"
#include "backend/cuda/expert_store.h"
#include "backend/cuda/kernels/timing/clock.h"
#include "backend/cuda/nccl.h"

typedef struct {
    const CudaDevice *device;
    const Nccl *nccl;           /* for collectives */
    const ExpertStore *experts; /* for streaming them */
    TapFunction *tap;           /* for taps, which wait for the GPU and so can be in no graph */
    void *tap_context;
    Clock clock; /* if it has sums, it is read after each run of tasks of one part */
} Executor;

/* Tasks `first` to `end` - 1. The range must hold the join of each of its forks. */
void executor_run(const Executor *executor, const TaskList *list, size_t first, size_t end);

/* The caller destroys the graph. */
bool executor_capture(const Executor *executor, const TaskList *list, size_t first, size_t end,
                      cudaGraphExec_t *graph, Error *error);
