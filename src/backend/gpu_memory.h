/* Shares out a GPU's memory. Only arithmetic on the driver's readings, so it builds and is tested without
 * CUDA. Any thread. */
#pragma once

#include "backend/backend.h"

typedef struct {
    const char *name;
    size_t total_bytes;
    size_t free_bytes; /* before the weights and the scratch were taken */
} GpuMemory;

/* What may still be taken from a GPU whose driver reports `reported_bytes` free. Where the GPU shares the
 * host's memory, the driver counts the page cache as used, though the kernel gives it up on demand: the
 * answer is then MemAvailable, less a reserve for the host. `root` is "" outside tests. */
size_t gpu_free_bytes(size_t reported_bytes, bool shares_host_memory, const char *root);

/* Sets plan->page_count from the rest of the plan, giving the cache what weights and scratch leave. There is
 * room for one page more than that, which takes what padding rows write. */
bool gpu_plan_cache(Plan *plan, int cache_groups, const GpuMemory *memory, Error *error);
