/* Brings weights to the GPU. Threads read pieces of matrices into a few pinned buffers while earlier pieces
 * are copied and packed, so the host never holds a whole matrix. */
#pragma once

#include "backend/cuda/device.h"

/* The memory must have been cleared. A `label` shows a progress bar. */
bool upload_all(const CudaDevice *device, const Uploads *uploads, const char *label, Error *error);
