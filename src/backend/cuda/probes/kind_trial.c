#include "backend/cuda/probes/kind_trial.h"

#include "backend/cuda/probes/kind_kernel.h"
#include "backend/cuda/probes/trial.h"

enum { ROTATE_BYTES = 300 << 20, REPLAYS = 3 };

bool cuda_try_kind(const CudaOptions *options, const MatrixKind *kind, KindResult *results, int count,
                   Error *error) {
    enum { LEAST_ROUTINGS = 16 };
    CudaDevice device;
    if (!cuda_device_open(&device, options, error)) return false;
    TrialShape shape = {.format = kind->first->format,
                        .shuffled = kind->first->order != NULL,
                        .n = kind->rows,
                        .k = kind->cols,
                        .max_m = results[count - 1].tokens,
                        .experts = kind->experts,
                        .top_k = kind->top_k,
                        .rotate_bytes = ROTATE_BYTES};
    if (matrix_groups(kind->first) <= 1) shape.format.group = 0;
    Trial *trial = trial_open(&device, &shape, error);
    bool ok = trial != NULL;
    for (KindResult *result = results; ok && result < results + count; result++) {
        result->kernel = kind_kernel(&device.gpu, kind, result->tokens);
        result->error = trial_error(trial, result->tokens, NULL);
        result->right = result->error < TRIAL_TOLERANCE;
        int runs = MAX(trial_copies(trial), kind->experts ? LEAST_ROUTINGS : 1);
        result->seconds =
            result->right ? trial_seconds(trial, result->tokens, NULL, (Replays){runs, REPLAYS, false}) : 0;
        ok = device_finish(&device, error);
    }
    if (trial) trial_close(trial);
    cuda_device_close(&device);
    return ok;
}
