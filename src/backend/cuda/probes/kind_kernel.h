/* Names the kernel that a kind of a model's matrices gets. Only arithmetic: the Gpu need not exist. */
#pragma once

#include "backend/cuda/kernels/launch.h"
#include "model/inventory.h"

/* For experts, that of the gate and up matrices. The text is a constant. */
const char *kind_kernel(const Gpu *gpu, const MatrixKind *kind, int tokens);
