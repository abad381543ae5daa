#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN
/* Reads `bytes`, a multiple of 16, and does nothing with them: the ceiling for every other kernel. */
void launch_read(const Gpu *gpu, const void *data, size_t bytes);
C_END
