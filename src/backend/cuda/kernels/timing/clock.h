/* Readings of the GPU's clock between a step's kernels, which go on overlapping as they do without. */
#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"

C_BEGIN
#include "backend/profile.h"

typedef struct {
    uint64_t *last; /* the latest reading, in nanoseconds */
    Profile *sums;  /* NULL takes no readings */
} Clock;

/* Books the time from the last reading to the end of the kernels queued so far. One warp. */
typedef struct {
    Clock clock;
    Part part;
    const ExpertRun *runs; /* unless NULL, the experts that they use are counted too */
    const int32_t *used_runs;
} ClockReading;

void launch_clock_reading(const Launch *launch, const ClockReading *reading);
C_END
