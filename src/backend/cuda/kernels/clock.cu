#include "backend/cuda/kernels/clock.h"
#include "backend/cuda/kernels/device.cuh"

/* Its additions are atomic only because those need not wait for a read. Their order is that of the kernels.
 */
static __global__ void read_clock(Clock clock, Part part, const ExpertRun *runs, const int32_t *used_runs) {
    enter_kernel();
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (threadIdx.x == 0) {
        atomicAdd(&clock.sums->seconds[part], 1e-9 * (now - *clock.last));
        atomicAdd(&clock.sums->readings[part], 1);
        *clock.last = now;
    }
    if (!runs) return;
    int hit = 0;
    for (int i = threadIdx.x; i < *used_runs; i += 32) hit += i == 0 || runs[i].expert != runs[i - 1].expert;
    hit = warp_reduce(hit, Add());
    if (threadIdx.x == 0) atomicAdd(&clock.sums->experts_hit, hit), atomicAdd(&clock.sums->sorted_layers, 1);
}

void launch_reading(const Gpu *gpu, Clock clock, Part part) {
    if (clock.sums) launch(gpu, read_clock, 1, 32, 0, clock, part, nullptr, nullptr);
}

void launch_experts_reading(const Gpu *gpu, Clock clock, const ExpertRun *runs, const int32_t *used_runs) {
    if (clock.sums) launch(gpu, read_clock, 1, 32, 0, clock, PART_EXPERTS, runs, used_runs);
}
