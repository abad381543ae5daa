/* Copies pages of the KV cache to and from host memory on the copy engines, beside the steps. Between open
 * and close any thread may call, once it has made the GPU its current one. */
#pragma once

#include "backend/cuda/device.h"

/* One stream for each direction: more would share hardware queues with the steps' streams, and wait there. */
typedef struct {
    cudaStream_t to_host, to_device;
} PageCopies;

bool page_copies_open(PageCopies *copies, Error *error);
void page_copies_close(PageCopies *copies); /* a zeroed one is allowed */

bool page_copies_pin(void *host, size_t bytes, Error *error);
void page_copies_unpin(void *host);

/* Both block until the bytes have arrived. */
bool page_copies_to_host(const PageCopies *copies, void *host, const void *page, size_t bytes);
bool page_copies_to_device(const PageCopies *copies, void *page, const void *host, size_t bytes);
