#include "backend/cuda/reduction_trial.h"

#include "backend/cuda/plan/row_tasks.h"

enum { MAX_DELAY_NS = 4000 };

/* Each part of the block has SLOT_VALUES floats. */
enum { RESIDUAL, EXPECTED, SUMS, COUNTS, NCCL_TERMS, NORM_WEIGHTS, NORMED, PARTS };

static View part(const ReductionTrial *trial, int index, BufferId id) {
    return (View){.id = id, .data = trial->block + index * SLOT_VALUES, .elements = SLOT_VALUES};
}

static void add_reduction(const ReductionTrial *trial, Planner *planner, const TrialOptions *options,
                          int index) {
    uint64_t dice = mix64(index);
    NormOp sums = {
        .x = part(trial, SUMS, BUFFER_PARTIAL_SUMS), .rows = options->rows, .width = options->hidden};
    if (options->varied && index > 0) sums.rows = 1 + (int)(dice % options->rows);
    int values = sums.rows * sums.width;
    Task *task = planner_add(planner, TASK_TRIAL_TERMS, launch_for_each(values / PACK_VALUES, FUSED_THREADS));
    task->trial_terms = (TrialTerms){.rank = options->slots.rank,
                                     .ranks = options->slots.ranks,
                                     .values = values,
                                     .sums = sums.x.data,
                                     .expected = trial->block + EXPECTED * SLOT_VALUES,
                                     .counts = (uint32_t *)trial->block + COUNTS * SLOT_VALUES,
                                     .max_delay_ns = options->varied ? MAX_DELAY_NS : 0};
    if (!options->slots.ranks) {
        sums.out = part(trial, NCCL_TERMS, BUFFER_ALL_REDUCE);
        plan_all_reduce(planner, sums,
                        (Collective){.kind = COLLECTIVE_SUM_BF16, .data = sums.out.data, .count = values});
        return;
    }
    bool may_norm = gpu_has_clusters(planner->gpu) && sums.width <= MAX_FUSED_NORM_WIDTH;
    if (options->varied && may_norm && (dice >> 40) % 2) {
        sums.norm = (Norm){.kind = NORM_RMS, .weight = trial->block + NORM_WEIGHTS * SLOT_VALUES, .eps = 1};
        sums.out = part(trial, NORMED, BUFFER_NORMED);
    }
    task = plan_fused_all_reduce(planner, sums, part(trial, RESIDUAL, BUFFER_RESIDUAL), &options->slots);
    task->fused_all_reduce.polls_sums = !options->varied || (dice >> 32) % 4;
    task->fused_all_reduce.guard = trial->executor.device->guard;
}

bool trial_open(ReductionTrial *trial, const CudaDevice *device, const Nccl *nccl, TrialOptions options,
                Error *error) {
    size_t bytes = sizeof(float) * PARTS * SLOT_VALUES;
    *trial = (ReductionTrial){.executor = {.device = device, .nccl = nccl}};
    if (!cuda_check(cudaEventCreate(&trial->start), error) ||
        !cuda_check(cudaEventCreate(&trial->end), error) ||
        !cuda_check(cudaMalloc((void **)&trial->block, bytes), error))
        return false;
    cudaMemsetAsync(trial->block, 0, bytes, device->streams[MAIN_STREAM]);
    device_prepare_sums(device, part(trial, SUMS, BUFFER_PARTIAL_SUMS));

    TaskList list = {0};
    Planner planner = planner_start(&device->gpu, NULL, &list);
    for (int i = 0; i < TRIAL_REDUCTIONS; i++) add_reduction(trial, &planner, &options, i);
    for (size_t i = 0; i < list.count; i++) list.tasks[i].launch.pdl = device->gpu.pdl;
    bool ok = executor_capture(&trial->executor, &list, 0, list.count, &trial->graph, error) &&
              cuda_check(cudaGraphUpload(trial->graph, device->streams[MAIN_STREAM]), error) &&
              device_finish(device, error);
    free(list.tasks);
    return ok;
}

void trial_launch(const ReductionTrial *trial, int launches) {
    cudaStream_t stream = trial->executor.device->streams[MAIN_STREAM];
    cudaGraphLaunch(trial->graph, stream);
    cudaEventRecord(trial->start, stream);
    for (int i = 0; i < launches; i++) cudaGraphLaunch(trial->graph, stream);
    cudaEventRecord(trial->end, stream);
}

bool trial_finish(const ReductionTrial *trial, TrialResult *result, Error *error) {
    const CudaDevice *device = trial->executor.device;
    if (!device_finish(device, error)) return false;
    size_t bytes = sizeof(float) * 2 * SLOT_VALUES;
    float *totals = xmalloc(bytes), milliseconds = 0;
    cudaMemcpyAsync(totals, trial->block, bytes, cudaMemcpyDeviceToHost, device->streams[MAIN_STREAM]);
    cudaEventElapsedTime(&milliseconds, trial->start, trial->end);
    bool ok = device_finish(device, error);

    uint32_t fault = *(volatile uint32_t *)device->guard.fault;
    *device->guard.fault = SPIN_FAULT_NONE;
    *result = (TrialResult){.seconds = milliseconds / 1e3,
                            .silent_rank = fault ? (int)fault - SPIN_FAULT_OF_RANK : -1};
    for (int i = 0; ok && i < SLOT_VALUES; i++)
        result->wrong += totals[RESIDUAL * SLOT_VALUES + i] != totals[EXPECTED * SLOT_VALUES + i];
    free(totals);
    return ok;
}

void trial_close(ReductionTrial *trial) {
    if (trial->graph) cudaGraphExecDestroy(trial->graph);
    if (trial->start) cudaEventDestroy(trial->start);
    if (trial->end) cudaEventDestroy(trial->end);
    cudaFree(trial->block);
    *trial = (ReductionTrial){0};
}
