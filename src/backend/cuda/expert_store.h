/* The pinned host memory that holds offloaded experts, and the copy engine's stream that reads it. */
#pragma once

#include "backend/cuda/device.h"
#include "backend/cuda/plan/offload.h"
#include "base/region.h"

/* Zeroed, it is closed. */
typedef struct {
    Region region;
    uint8_t *data; /* as the GPU addresses it */
    cudaStream_t stream;
    cudaEvent_t released, copied;
} ExpertStore;

/* Refuses more than is free. Close it on failure too. */
bool expert_store_open(ExpertStore *store, size_t bytes, Error *error);
void expert_store_close(ExpertStore *store);

/* Once the weights are in: fills the pools' slots and the tables of residency. */
void expert_store_fill_pools(const GpuOffload *offload, cudaStream_t stream);

/* The bytes a second at which a copy engine reads the store, at best. Only while the GPU is idle. */
double expert_store_copy_rate(const GpuOffload *offload, const CudaDevice *device);

/* Queues a TASK_STREAM_EXPERTS. */
void expert_store_stream(const ExpertStore *store, const StreamExperts *task, cudaStream_t main_stream);
