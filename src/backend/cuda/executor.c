#include "backend/cuda/executor.h"

static Launch on_stream(const CudaDevice *device, Launch launch, StreamId stream) {
    launch.stream = device->streams[stream];
    launch.shared_scale = device->shared_scale;
    return launch;
}

/* The first rank stands in for all: it receives what it has sent. */
static void imitate_collective(const CudaDevice *device, const Collective *collective) {
    uint8_t *parts = collective->data;
    size_t bytes = collective->count, ranks = device->gpu.imitated_ranks;
    cudaStream_t stream = device->streams[MAIN_STREAM];
    if (collective->kind == COLLECTIVE_ALL_TO_ALL)
        cudaMemcpyAsync(parts + ranks * bytes, parts, ranks * bytes, cudaMemcpyDeviceToDevice, stream);
    for (size_t rank = 1; collective->kind == COLLECTIVE_ALL_GATHER && rank < ranks; rank++)
        cudaMemcpyAsync(parts + rank * bytes, parts, bytes, cudaMemcpyDeviceToDevice, stream);
}

static void run_collective(const Executor *executor, const Collective *collective) {
    const Nccl *nccl = executor->nccl;
    if (!nccl) {
        imitate_collective(executor->device, collective);
        return;
    }
    switch (collective->kind) {
    case COLLECTIVE_SUM_F32: nccl_all_reduce_f32(nccl, collective->data, collective->count); break;
    case COLLECTIVE_SUM_BF16: nccl_all_reduce_bf16(nccl, collective->data, collective->count); break;
    case COLLECTIVE_MAX_U64: nccl_all_reduce_max(nccl, collective->data, collective->count); break;
    case COLLECTIVE_ALL_GATHER: nccl_all_gather(nccl, collective->data, collective->count); break;
    case COLLECTIVE_SUM_IN_BACKGROUND:
        nccl_all_reduce_in_background(nccl, collective->data, collective->count);
        break;
    case COLLECTIVE_AWAIT_BACKGROUND: nccl_await_background(nccl); break;
    case COLLECTIVE_ALL_TO_ALL: nccl_all_to_all(nccl, collective->data, collective->count); break;
    }
}

static void run_tap(const Executor *executor, const Tap *tap, cudaStream_t stream) {
    size_t row_bytes = tap->width * sizeof(float);
    float *copy = xmalloc(tap->rows * row_bytes);
    cudaMemcpy2DAsync(copy, row_bytes, tap->values, tap->stride * sizeof(float), row_bytes, tap->rows,
                      cudaMemcpyDeviceToHost, stream);
    if (cudaStreamSynchronize(stream) == cudaSuccess)
        executor->tap(executor->tap_context, tap->op_index, copy, tap->rows);
    free(copy);
}

#define LAUNCH_KERNEL(kind, name, type)                                                                      \
    case kind: launch_##name(&launch, &task->name); break;

static void run_task(const Executor *executor, const Task *task) {
    Launch launch = on_stream(executor->device, task->launch, task->stream);
    switch (task->kind) {
        KERNEL_TASKS(LAUNCH_KERNEL)
    case TASK_ALL_REDUCE:
        launch_take_partial_sums(&launch, &task->all_reduce.partial_sums);
        run_collective(executor, &task->all_reduce.collective);
        break;
    case TASK_COLLECTIVE: run_collective(executor, &task->collective); break;
    case TASK_STREAM_EXPERTS:
        expert_store_stream(executor->experts, &task->stream_experts, launch.stream);
        break;
    case TASK_TAP: run_tap(executor, &task->tap, launch.stream); break;
    case TASK_KINDS: CHECK(false);
    }
}

static void make_wait(const CudaDevice *device, StreamId waiting, StreamId awaited, cudaEvent_t event) {
    cudaEventRecord(event, device->streams[awaited]);
    cudaStreamWaitEvent(device->streams[waiting], event, 0);
}

static void read_clock(const Executor *executor, ClockReading reading) {
    Launch launch = {
        .grid = {.x = 1, .y = 1, .z = 1}, .threads = WARP_THREADS, .pdl = executor->device->gpu.pdl};
    launch = on_stream(executor->device, launch, MAIN_STREAM);
    reading.clock = executor->clock;
    launch_clock_reading(&launch, &reading);
}

/* Books the time up to the end of this task, which ends a part. */
static void end_part(const Executor *executor, Task *last) {
    ClockReading reading = {.part = last->part};
    Gemm *gemms[2];
    if (last->part == PART_EXPERTS && task_gemms(last, gemms)) {
        reading.runs = gemms[0]->runs;
        reading.used_runs = gemms[0]->used_runs;
    }
    read_clock(executor, reading);
}

void executor_run(const Executor *executor, const TaskList *list, size_t first, size_t end) {
    const CudaDevice *device = executor->device;
    bool timed = executor->clock.sums != NULL;
    Task *previous = NULL; /* on the main stream; the side stream's time counts towards its parts */
    if (timed && first == 0 && end > 0) read_clock(executor, (ClockReading){.part = PART_IDLE});
    for (size_t i = first; i < end; i++) {
        Task *task = &list->tasks[i];
        if (task->joins) make_wait(device, MAIN_STREAM, SIDE_STREAM, device->joined);
        if (task->forks) make_wait(device, SIDE_STREAM, MAIN_STREAM, device->forked);
        if (timed && task->stream == MAIN_STREAM) {
            if (previous && previous->part != task->part) end_part(executor, previous);
            previous = task;
        }
        run_task(executor, task);
    }
    if (previous) end_part(executor, previous);
}

bool executor_capture(const Executor *executor, const TaskList *list, size_t first, size_t end,
                      cudaGraphExec_t *graph, Error *error) {
    cudaStream_t stream = executor->device->streams[MAIN_STREAM];
    cudaGraph_t nodes = NULL;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
    executor_run(executor, list, first, end);
    cudaError_t launched = cudaGetLastError();
    cudaError_t captured = cudaStreamEndCapture(stream, &nodes);
    bool ok = cuda_check(launched, error) && cuda_check(captured, error) &&
              cuda_check(cudaGraphInstantiate(graph, nodes, 0), error);
    if (nodes) cudaGraphDestroy(nodes);
    return ok;
}
