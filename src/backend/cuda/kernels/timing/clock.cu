#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/timing/clock.h"

/* Its additions are atomic only because those need not wait for a read.
 * Their order is that of the kernels. */
static __global__ void read_clock(Clock clock, Part part, const ExpertRun *runs, const int32_t *used_runs) {
    pdl_launch_and_wait();
    uint64_t now = nanoseconds();
    if (threadIdx.x == 0) {
        atomicAdd(&clock.sums->seconds[part], 1e-9 * (now - *clock.last));
        atomicAdd(&clock.sums->readings[part], 1);
        *clock.last = now;
    }

    /* Count the experts in use. The runs of one expert are neighbours. */
    if (!runs) return;
    int hit = 0;
    for (int i = threadIdx.x; i < *used_runs; i += 32) hit += i == 0 || runs[i].expert != runs[i - 1].expert;
    hit = warp_reduce(hit, Add());
    if (threadIdx.x == 0) {
        atomicAdd(&clock.sums->experts_hit, hit);
        atomicAdd(&clock.sums->sorted_layers, 1);
    }
}

void launch_clock_reading(const Launch *launch, const ClockReading *p) {
    launch_kernel<read_clock>(launch, p->clock, p->part, p->runs, p->used_runs);
}
