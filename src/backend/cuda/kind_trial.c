#include "backend/cuda/kind_trial.h"

#include <math.h>

#include "backend/cuda/kind_kernel.h"
#include "backend/cuda/trial.h"

enum { ROTATE_BYTES = 300 << 20, REPLAYS = 3 };

/* The best of a few replays of a graph, in seconds for each of its runs. */
static double time_runs(const Gpu *gpu, Trial *trial, int m, int runs) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t ready = NULL;
    cudaStreamBeginCapture(gpu->stream, cudaStreamCaptureModeRelaxed);
    for (int i = 0; i < runs; i++) trial_run(trial, m, i, NULL);
    cudaStreamEndCapture(gpu->stream, &graph);
    cudaGraphInstantiate(&ready, graph, 0);

    cudaEvent_t marks[REPLAYS + 1];
    for (int i = 0; i <= REPLAYS; i++) {
        cudaEventCreate(&marks[i]);
        cudaGraphLaunch(ready, gpu->stream);
        cudaEventRecord(marks[i], gpu->stream);
    }
    cudaStreamSynchronize(gpu->stream);
    float best = INFINITY, milliseconds = 0;
    for (int i = 0; i < REPLAYS; i++) {
        cudaEventElapsedTime(&milliseconds, marks[i], marks[i + 1]);
        best = fminf(best, milliseconds);
    }
    for (int i = 0; i <= REPLAYS; i++) cudaEventDestroy(marks[i]);
    cudaGraphExecDestroy(ready), cudaGraphDestroy(graph);
    return best / 1e3 / runs;
}

bool cuda_try_kind(const CudaOptions *options, const MatrixKind *kind, KindResult *results, int count,
                   Error *error) {
    enum { LEAST_ROUTINGS = 16 };
    CudaDevice device;
    if (!cuda_device_open(&device, options->kernel, error)) return false;
    device.gpu.invariant = options->invariant;
    TrialShape shape = {.format = kind->first->format,
                        .shuffled = kind->first->order != NULL,
                        .n = kind->rows,
                        .k = kind->cols,
                        .max_m = results[count - 1].tokens,
                        .experts = kind->experts,
                        .chosen = kind->chosen,
                        .rotate_bytes = ROTATE_BYTES};
    if (matrix_groups(kind->first) <= 1) shape.format.group = 0;
    Trial *trial = trial_open(&device, &shape, error);
    bool ok = trial != NULL;
    for (KindResult *result = results; ok && result < results + count; result++) {
        result->kernel = kind_kernel(&device.gpu, kind, result->tokens);
        result->error = trial_error(trial, result->tokens, NULL);
        result->right = result->error < TRIAL_TOLERANCE;
        int runs = MAX(trial_copies(trial), kind->experts ? LEAST_ROUTINGS : 1);
        result->seconds = result->right ? time_runs(&device.gpu, trial, result->tokens, runs) : 0;
        ok = device_finish(&device, error);
    }
    if (trial) trial_close(trial);
    cuda_device_close(&device);
    return ok;
}
