/* The bound on a spin-wait. It reads only the clock's high word, which costs one register. */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"

DEVICE uint32_t spin_clock() {
    uint32_t high;
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(high));
    return high;
}

/* `start` is the spin_clock of the wait's first try. */
DEVICE void spin_check(const SpinGuard &guard, uint32_t start, SpinFault fault) {
    if (spin_clock() - start < guard.limit) return;
    *(volatile uint32_t *)guard.fault = fault;
    __threadfence_system();
    __trap();
}
