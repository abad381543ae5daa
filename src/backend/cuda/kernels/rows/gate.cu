#include "backend/cuda/kernels/rows/gate.h"

#include "backend/cuda/kernels/common/primitives.cuh"

static __global__ void sigmoid_gate(const SigmoidGate p) {
    int item = blockIdx.x * blockDim.x + threadIdx.x;
    size_t row = item / (p.width / 8);
    int col = item % (p.width / 8) * 8;
    pdl_launch_and_wait();
    if (row >= p.rows) return;
    uint4 *own = (uint4 *)(p.x + row * p.width + col);
    uint4 x = __ldcg(own);
    uint4 gates = p.gates ? __ldcg((const uint4 *)(p.gates + row * p.gate_stride + col)) : uint4{};
    float row_gate = p.gates ? 0 : __ldcg(p.row_gates + row * p.gate_stride);
    auto gated = [&](uint32_t values, uint32_t pair) {
        return to_bf16x2(low_half(values) * sigmoid(p.gates ? low_half(pair) : row_gate),
                         high_half(values) * sigmoid(p.gates ? high_half(pair) : row_gate));
    };
    __stcg(own, {gated(x.x, gates.x), gated(x.y, gates.y), gated(x.z, gates.z), gated(x.w, gates.w)});
}

void launch_sigmoid_gate(const Launch *launch, const SigmoidGate *p) {
    launch_kernel<sigmoid_gate>(launch, *p);
}
