/* Pages in host memory, which is taken from the system and pinned for the device only as they are first used.
 * Between open and close, any thread. */
#pragma once

#include "backend/backend.h"
#include "backend/tiers/gate.h"

typedef struct HostMemory HostMemory;

/* `page_bytes` is a multiple of DISK_BLOCK_BYTES. It only reserves addresses. Other programs may take what is
 * free now, so it will not grow into the machine's last `spared_bytes`. It grows only while the gate is open.
 */
HostMemory *host_memory_open(Backend *device, Gate *gate, int pages, size_t page_bytes, size_t spared_bytes,
                             Error *error);
void host_memory_close(HostMemory *memory); /* NULL is allowed */

/* Takes the page's memory if this is its first use, which lasts milliseconds. NULL if there is none. */
uint8_t *host_memory_page(HostMemory *memory, int page);
