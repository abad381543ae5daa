#include "backend/gpu_memory.h"

#include "base/machine.h"
#include "base/memory.h"

/* Left free for the graphs and for the kernels' code, which the driver loads at first use. */
static const size_t DRIVER_BYTES = (size_t)256 << 20;

/* Left to the server's own threads and to the system. Without it, shared memory ends in the OOM killer. */
static const size_t HOST_BYTES = (size_t)2 << 30;

/* Pages beyond what the slots can hold keep prefixes, but a tiny model has no use for millions. */
static const size_t PREFIX_PAGES = 1 << 16;

static double gib(size_t bytes) { return (double)bytes / (1 << 30); }

static size_t less(size_t bytes, size_t taken) { return bytes - MIN(bytes, taken); }

size_t gpu_free_bytes(size_t reported_bytes, bool shares_host_memory, const char *root) {
    if (!shares_host_memory) return reported_bytes;
    size_t available = machine_available_bytes(root);
    return less(available ? available : reported_bytes, HOST_BYTES);
}

bool gpu_plan_cache(Plan *plan, int cache_groups, const GpuMemory *memory, Error *error) {
    const Limits *limits = &plan->limits;
    if (limits->cache_bytes && limits->cache_bytes < plan->page_bytes)
        return error_set(error, "--kv-cache-memory-bytes is %zu, but one page of the cache takes %zu bytes",
                         limits->cache_bytes, plan->page_bytes);

    size_t share = (size_t)(limits->memory_share * (double)memory->total_bytes);
    size_t budget = limits->cache_bytes ? memory->free_bytes : MIN(share, memory->free_bytes);
    size_t scratch = plan->scratch_bytes + DRIVER_BYTES, left = less(budget, plan->weight_bytes + scratch);
    size_t wanted = limits->cache_bytes ? limits->cache_bytes : less(left, plan->page_bytes);
    size_t useful = (size_t)limits->max_slots * cache_groups * plan_table_pages(plan);
    size_t pages = MAX(1, MIN(wanted / plan->page_bytes, MAX(useful, PREFIX_PAGES)));
    size_t cache = (pages + 1) * plan->page_bytes;
    if (cache <= left) {
        plan->page_count = (int)pages;
        return true;
    }
    bool capped = budget < memory->free_bytes;
    return error_set(
        error,
        "the weights take %.1f GiB, scratch %.1f GiB and the cache %s%.1f GiB, but only %.1f GiB "
        "of the %s's %.1f GiB %s; %s, or lower --max-num-batched-tokens or --max-num-seqs",
        gib(plan->weight_bytes), gib(scratch), limits->cache_bytes ? "" : "at least ", gib(cache),
        gib(budget), memory->name, gib(memory->total_bytes), capped ? "may be used" : "are free",
        capped ? "raise --gpu-memory-utilization"
               : "stop other programs on it, use a smaller checkpoint or cache");
}
