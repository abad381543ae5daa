#include "backend/cuda/kernels/delta/snapshot.cuh"

static __global__ void restore_states(const RestoreStates p) {
    pdl_launch_and_wait();
    StateCopy copy = p.copies[blockIdx.y];
    uint4 *state = (uint4 *)(p.states.slots + (size_t)copy.slot * p.states.slot_bytes);
    uint32_t vectors = p.states.slot_bytes / sizeof(uint4);
#pragma unroll 4
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < vectors; i += gridDim.x * blockDim.x)
        state[i] =
            __ldcg((const uint4 *)snapshot_address(p.states, p.words + copy.pages_at, i * sizeof(uint4)));
}

void launch_restore_states(const Launch *launch, const RestoreStates *p) {
    launch_kernel<restore_states>(launch, *p);
}
