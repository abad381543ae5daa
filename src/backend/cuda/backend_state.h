/* What the parts of the CUDA back end share: loading.c sets it up, stepping.c runs steps with it, and
 * cuda_backend.c has the rest of the Backend interface. */
#pragma once

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/graphs.h"
#include "backend/cuda/page_copies.h"
#include "backend/cuda/slot_memory.h"

/* The pinned staging buffers of one step in flight. */
typedef struct {
    uint8_t *input;
    uint32_t *masks;
    TokenLogprob *scores;
    TopLogprob *top;
    Drafts *drafts;
    ExpertCounts *residency; /* NULL, or a copy of the block of Residency */

    GpuBatch batch;
    cudaGraphExec_t sampling; /* or NULL, to launch the planned tasks */
    int mask_count;
    cudaEvent_t done;
} Staging;

typedef struct {
    Backend backend;
    CudaDevice device;
    char kind[128];
    Peers *peers; /* these two are NULL with one rank */
    Nccl *nccl;
    CudaOptions options;
    SlotMemory slot_memory;
    PeerSlots peer_slots;
    Sampling *samplings; /* by slot */
    GpuPlan plan;
    Graphs graphs;
    TaskList tasks; /* of the latest step, unless graphs hold all of it */
    Clock clock;    /* with sums for the steps without a graph, and then for each graph */
    bool profiling;
    Staging stagings[STEPS_IN_FLIGHT];
    unsigned submitted, awaited;
    cudaError_t failure;
    PageCopies page_copies;
    ExpertStore experts;
} CudaBackend;

/* CUDA keeps its choice of GPU for each thread. */
static inline CudaBackend *enter(Backend *backend) {
    CudaBackend *self = (CudaBackend *)backend;
    cudaSetDevice(self->device.index);
    return self;
}

static inline cudaStream_t main_stream(const CudaBackend *self) { return self->device.streams[MAIN_STREAM]; }

static inline Executor executor_of(const CudaBackend *self) {
    return (Executor){.device = &self->device,
                      .nccl = self->nccl,
                      .experts = &self->experts,
                      .tap = self->backend.tap,
                      .tap_context = self->backend.tap_context,
                      .clock = self->profiling ? self->clock : (Clock){0}};
}

static inline void copy_to_host(const CudaBackend *self, void *to, const void *from, size_t bytes) {
    if (bytes) cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, main_stream(self));
}
