/* Where routed experts lie when some are kept in host memory (docs/dev/plan.md). */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/kernels/moe/fetch.h"
#include "backend/cuda/plan/weights.h"

/* Layers take them in turn, so that one can be filled while the other is read. */
enum { STAGING_BUFFERS = 2 };

typedef struct {
    const Op *op;
    HostExperts experts;
    int pool;         /* among GpuOffload.pools */
    uint8_t *staging; /* these three are set by offload_place_slots */
    int first_slot;   /* its first experts start out in the slots from this one on */
    int first_held;
} OffloadedLayer;

/* Zeroed, nothing is offloaded. */
typedef struct {
    OffloadedLayer *layers; /* in the program's order */
    ExpertPool *pools;
    int layer_count, pool_count, expert_count;
    Allocator host;
    size_t layer_bytes; /* of the largest layer's experts */
    Residency residency;
    NoticeBoard board; /* without a layer */

    /* NULL, or the host's copy of residency.slots from some earlier step. It decides only what is streamed
     * ahead, so it need not be current. */
    const int32_t *known_slots;

    float forced_miss_share; /* negative until Backend.force_misses */
} GpuOffload;

/* Of all that could be offloaded. */
size_t offload_expert_bytes(const Program *program);

/* Chooses whole layers, spread evenly, with up to `bytes` of experts, but at least one layer unless `bytes`
 * is 0. The MTP layer is never among them. `host_block` is pinned, or NULL to count. */
void offload_open(GpuOffload *offload, const Program *program, size_t bytes, void *host_block);
void offload_close(GpuOffload *offload);

/* NULL for an operation that is not offloaded. */
OffloadedLayer *offload_find_layer(const GpuOffload *offload, const Op *op);

/* In place of place_mlp, for each offloaded layer in turn. */
GpuMlp offload_place_experts(GpuOffload *offload, OffloadedLayer *layer, Uploads *uploads);

/* After all layers: places the tables of residency, and gives the sizes that do not depend on the pool's. */
OffloadPlan offload_place_state(GpuOffload *offload, Allocator *allocator);

/* `block` has the plan's staging_bytes and pool_bytes. Every pool gets the same share of its experts. */
void offload_place_slots(GpuOffload *offload, const OffloadPlan *sizes, void *block);

/* Of the one block that Residency points into, from its counts on. */
static inline size_t offload_residency_bytes(const GpuOffload *offload) {
    return sizeof(ExpertCounts) + offload->expert_count * sizeof(int32_t);
}
