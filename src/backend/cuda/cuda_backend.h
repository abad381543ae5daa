/* The CUDA back end, which runs the steps that backend/cuda/plan lays out. Built only where a toolkit was
 * found; NIBBLE_CUDA is then defined. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/plan/gpu.h"

/* Where the slots of the fused all-reduce lie. */
typedef enum { SLOTS_ANYWHERE, SLOTS_IN_PEERS, SLOTS_IN_HOST, SLOTS_NOWHERE } SlotHome;

typedef struct {
    GpuOptions gpu;
    SlotHome slots;
    bool always_halves; /* if not, a fast link turns GpuOptions.halving_rows off */
    int index;          /* among the visible GPUs; past them it wraps around, which the caller must refuse */
} CudaOptions;

/* Also describes the GPU. Without a usable one: NULL, and a message that names what is needed. */
Backend *cuda_backend_open(const CudaOptions *options, Gpu *gpu, Error *error);
