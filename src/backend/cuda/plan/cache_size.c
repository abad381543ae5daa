#include "backend/cuda/plan/cache_size.h"

#include <stdio.h>

#include "base/machine.h"

/* Left free for the graphs, the upload's buffers, and the kernels' code, which the driver loads at first use.
 */
static const size_t DRIVER_BYTES = (size_t)256 << 20;

/* Of a unified memory, left to the system. With less than the first, the OOM killer ends the server. With
 * less than the second, a full page cache and an allocation by the driver can freeze the machine. */
static const size_t LEAST_HOST_BYTES = (size_t)2 << 30;
static const size_t DEFAULT_HOST_BYTES = (size_t)10 << 30;

/* Pages beyond what the slots can hold keep prefixes, but a tiny model has no use for millions. */
static const size_t PREFIX_PAGES = 1 << 16;

/* Of the room that offloaded experts share with the cache. The cache gets at least the first share, and more
 * if it wants. But the pool keeps the second, or else room for KEPT_EXPERT_SHARE of the experts if that is
 * less. */
static const double LEAST_CACHE_SHARE = 0.125, KEPT_POOL_SHARE = 0.5;
static const double KEPT_EXPERT_SHARE = 0.25;

static double gib(size_t bytes) { return (double)bytes / (1 << 30); }

static size_t less(size_t bytes, size_t taken) { return bytes - MIN(bytes, taken); }

size_t gpu_free_bytes(size_t reported_bytes, bool unified_memory, const char *root) {
    size_t available = unified_memory ? machine_available_bytes(root) : 0;
    return available ? available : reported_bytes;
}

double gpu_default_memory_share(const Gpu *gpu, double usual) {
    if (!gpu->unified_memory) return usual;
    return MIN(usual, (double)less(gpu->free_bytes, DEFAULT_HOST_BYTES) / (double)gpu->total_bytes);
}

static size_t usable_bytes(const Gpu *gpu) {
    return less(gpu->free_bytes, gpu->unified_memory ? LEAST_HOST_BYTES : 0);
}

static size_t allowed_bytes(const Gpu *gpu, const Limits *limits) {
    size_t share = (size_t)(limits->memory_share * (double)gpu->total_bytes);
    return limits->cache_bytes ? usable_bytes(gpu) : MIN(share, usable_bytes(gpu));
}

size_t gpu_budget_bytes(const Gpu *gpu, const Limits *limits) {
    return less(allowed_bytes(gpu, limits), DRIVER_BYTES);
}

static size_t fixed_bytes(const Plan *plan) {
    return plan->weight_bytes + plan->state_bytes + plan->scratch_bytes + plan->offload.staging_bytes;
}

/* PCIe 5 came with Hopper. Both rates are those of 16 lanes. */
static double host_link_rate(const Gpu *gpu) { return gpu->compute_capability >= 90 ? 50e9 : 25e9; }

static void size_pool(Plan *plan, const Gpu *gpu) {
    const Limits *limits = &plan->limits;
    OffloadPlan *offload = &plan->offload;
    /* The pool keeps to memory_share even where the cache's size is given. */
    size_t budget = gpu_budget_bytes(gpu, &(Limits){.memory_share = limits->memory_share});
    size_t room = less(budget, fixed_bytes(plan) + plan->page_bytes);
    size_t cache =
        MAX(limits->offload.cache_pages * plan->page_bytes, (size_t)(LEAST_CACHE_SHARE * (double)room));
    size_t kept =
        (size_t)MIN(KEPT_POOL_SHARE * (double)room, KEPT_EXPERT_SHARE * (double)offload->host_bytes);
    size_t pool = limits->cache_bytes ? less(room, limits->cache_bytes) : MAX(kept, less(room, cache));
    offload->pool_bytes =
        MIN(offload->host_bytes, limits->offload.pool_bytes ? limits->offload.pool_bytes : pool);
    plan->time.model.fetch =
        (FetchTime){.seconds = (double)offload->host_bytes / host_link_rate(gpu),
                    .held_share = (double)offload->pool_bytes / (double)offload->host_bytes};
}

bool gpu_size_cache(Plan *plan, int cache_groups, const Gpu *gpu, Error *error) {
    const Limits *limits = &plan->limits;
    if (limits->cache_bytes && limits->cache_bytes < plan->page_bytes)
        return error_set(error, "--kv-cache-memory-bytes is %zu, but one page of the cache takes %zu bytes",
                         limits->cache_bytes, plan->page_bytes);

    if (plan->offload.layers) size_pool(plan, gpu);
    size_t left = less(gpu_budget_bytes(gpu, limits), fixed_bytes(plan) + plan->offload.pool_bytes);
    size_t wanted = limits->cache_bytes ? limits->cache_bytes : less(left, plan->page_bytes);
    size_t useful =
        (size_t)limits->max_slots * (cache_groups * plan_table_pages(plan) + 2 * plan->snapshot_pages);
    size_t pages = MAX(1, MIN(wanted / plan->page_bytes, MAX(useful, PREFIX_PAGES)));
    size_t cache = (pages + 1) * plan->page_bytes;
    if (cache <= left) {
        plan->page_count = (int)pages;
        return true;
    }
    size_t allowed = allowed_bytes(gpu, limits);
    char state[80] = "", experts[80] = "";
    if (plan->state_bytes)
        snprintf(state, sizeof state, "the recurrent state of %d sequences %.1f GiB, ", limits->max_slots,
                 gib(plan->state_bytes));
    if (plan->offload.layers)
        snprintf(experts, sizeof experts, "room for offloaded experts %.1f GiB, ",
                 gib(plan->offload.staging_bytes + plan->offload.pool_bytes));
    return error_set(
        error,
        "the weights take %.1f GiB, %s%sscratch %.1f GiB and the cache %s%.1f GiB, but only %.1f GiB "
        "of the %s's %.1f GiB %s",
        gib(plan->weight_bytes), experts, state, gib(plan->scratch_bytes + DRIVER_BYTES),
        limits->cache_bytes ? "" : "at least ", gib(cache), gib(allowed), gpu->name, gib(gpu->total_bytes),
        allowed < usable_bytes(gpu) ? "may be used" : "are free");
}
