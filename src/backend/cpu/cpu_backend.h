/* The back end that interprets a Program on the host's processors. A step runs inside `wait`. */
#pragma once

#include "backend/backend.h"

typedef struct {
    int threads; /* 0 means one for each processor that this process may use */
    /* NULL or "auto" for the fastest that the processor has, else a choice of --cpu-isa. Plain C is the
     * reference: exact weights, FP32 activations and an FP32 cache. */
    const char *isa;
} CpuOptions;

/* Release it with its `close`. NULL if the instruction set is unknown or the processor lacks it. */
Backend *cpu_backend_open(const CpuOptions *options, Error *error);
