/* Readings of the GPU's clock between a step's kernels, which go on overlapping as they do without. */
#pragma once

#include "backend/cuda/kernels/matmul.h"

C_BEGIN
#include "backend/profile.h"

typedef struct {
    uint64_t *last; /* the latest reading, in nanoseconds */
    Profile *sums;  /* NULL takes no readings */
} Clock;

/* Books the time from the last reading to the end of the kernels queued so far. */
void launch_reading(const Gpu *gpu, Clock clock, Part part);

/* The same, and counts the experts that these runs use. */
void launch_experts_reading(const Gpu *gpu, Clock clock, const ExpertRun *runs, const int32_t *used_runs);
C_END
