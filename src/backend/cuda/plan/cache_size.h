/* How much of a GPU's memory the KV cache gets. Any thread. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/plan/gpu.h"

/* Gpu.free_bytes, where the driver reports `reported_bytes`. With unified memory the driver counts the page
 * cache as used, though the kernel gives it up on demand, so the answer is MemAvailable. `root` is "" outside
 * tests. */
size_t gpu_free_bytes(size_t reported_bytes, bool unified_memory, const char *root);

/* The default of Limits.memory_share: `usual`, or less if that would leave the system too little of a unified
 * memory. */
double gpu_default_memory_share(const Gpu *gpu, double usual);

/* What the limits let weights, scratch and cache take together. */
size_t gpu_budget_bytes(const Gpu *gpu, const Limits *limits);

/* Sets plan->page_count from the rest of the plan, giving the cache what weights and scratch leave. There is
 * room for one page more than that, which takes what padding rows write. With offloaded experts, it
 * also sets the size of their pool and the time of their misses. The message gives no advice. */
bool gpu_size_cache(Plan *plan, int cache_groups, const Gpu *gpu, Error *error);
