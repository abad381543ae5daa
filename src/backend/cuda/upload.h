/* Brings weights to the GPU. Threads read pieces of matrices into a few pinned buffers while earlier pieces
 * are copied and packed, so the host never holds a whole matrix. */
#pragma once

#include "backend/cuda/device.h"

typedef struct Transfer Transfer;

/* Starts after what the main stream has queued, which must include clearing the memory. It then runs on
 * threads and a stream of its own, so the caller can capture graphs meanwhile. A `label` shows a progress
 * bar. */
Transfer *upload_start(const CudaDevice *device, const Uploads *uploads, const char *label, Error *error);

/* Waits until all weights are there, and frees the transfer. */
bool upload_finish(Transfer *transfer, Error *error);
