/* The CUDA back end. Built only where a toolkit was found; NIBBLE_CUDA is then defined. */
#pragma once

#include "backend/backend.h"

/* Opens the first visible GPU. Without a usable one: NULL, and a message that names what is needed.
 * `kernel` is the family of kernels: "mma", "wgmma", or "auto" to choose by shape. */
Backend *cuda_backend_open(const char *kernel, Error *error);
