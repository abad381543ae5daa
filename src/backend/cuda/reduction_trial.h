/* One rank's part in a graph of all-reduces of known sums, which change with every launch. It tests and times
 * the link. The caller keeps the ranks in step: all must launch the same graphs equally often. */
#pragma once

#include "backend/cuda/executor.h"

enum { TRIAL_REDUCTIONS = 16 }; /* in a graph */

typedef struct {
    PeerSlots slots; /* without ranks, NCCL reduces, and the sums are not checked */
    int rows, hidden;
    /* The reductions differ in their rows, up to `rows`, and in whether they poll the sums. Warps are delayed
     * at random. */
    bool varied;
} TrialOptions;

typedef struct {
    Executor executor;
    cudaGraphExec_t graph;
    cudaEvent_t start, end;
    float *block; /* on the device */
} ReductionTrial;

/* `nccl` may be NULL if there are slots. Close it either way. */
bool trial_open(ReductionTrial *trial, const CudaDevice *device, const Nccl *nccl, TrialOptions options,
                Error *error);

/* Queues the graph once, which brings the ranks together, and then so many timed launches of it. */
void trial_launch(const ReductionTrial *trial, int launches);

typedef struct {
    double seconds;  /* of the latest timed launches */
    int wrong;       /* values whose total over all launches is not the known one */
    int silent_rank; /* whose terms did not come in time, or -1 */
} TrialResult;

/* Waits for the launches. False if the GPU has failed. */
bool trial_finish(const ReductionTrial *trial, TrialResult *result, Error *error);

void trial_close(ReductionTrial *trial);
