/* Multiplies activations by the sigmoid of a gate. */
#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN

/* A thread for each eight values. Exactly one kind of gate is given. */
typedef struct {
    Bf16 *x; /* [rows][width], with a width that is a multiple of 8 */
    int rows, width;
    const Bf16 *gates;      /* one for each value */
    const float *row_gates; /* one for each row */
    int gate_stride;
} SigmoidGate;

void launch_sigmoid_gate(const Launch *launch, const SigmoidGate *gate);
C_END
