#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN
enum { READ_THREADS = 512, READ_BLOCK_BYTES = 4 * 16 * READ_THREADS };

/* Reads `bytes`, a multiple of 16, and does nothing with them: the ceiling for every other kernel. */
void launch_read(const Launch *launch, const void *data, size_t bytes);
C_END
