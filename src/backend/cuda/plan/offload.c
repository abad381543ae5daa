#include "backend/cuda/plan/offload.h"

static size_t layer_bytes(const Op *op) {
    if (op->kind != OP_MOE) return 0;
    int count = moe_local_experts(&op->moe);
    return count * expert_layout(op->moe.experts, count).bytes;
}

size_t offload_expert_bytes(const Program *program) {
    size_t bytes = 0;
    for (int i = 0; i < program->op_count; i++) bytes += layer_bytes(&program->ops[i]);
    return bytes;
}

void offload_open(GpuOffload *offload, const Program *program, size_t bytes, void *host_block) {
    *offload = (GpuOffload){.host.block = host_block, .forced_miss_share = -1};
    if (!bytes) return;
    offload->layers = xcalloc(program->op_count, sizeof(OffloadedLayer));
    offload->pools = xcalloc(program->op_count, sizeof(ExpertPool));
    size_t *sizes = xcalloc(program->op_count, sizeof *sizes);
    size_t total = 0;
    for (int i = 0; i < program->op_count; i++) {
        sizes[i] = layer_bytes(&program->ops[i]);
        total += sizes[i];
        bytes = MAX(bytes, sizes[i]);
    }

    /* A layer is taken whenever that keeps the taken ones within their share of those seen so far. */
    size_t seen = 0;
    size_t taken = 0;
    for (int i = 0; i < program->op_count; i++) {
        seen += sizes[i];
        if (!sizes[i] || (double)(taken + sizes[i]) * (double)total > (double)bytes * (double)seen) continue;
        taken += sizes[i];
        offload->layer_bytes = MAX(offload->layer_bytes, sizes[i]);
        offload->layers[offload->layer_count++].op = &program->ops[i];
    }
    free(sizes);
}

void offload_close(GpuOffload *offload) {
    free(offload->layers);
    free(offload->pools);
    *offload = (GpuOffload){0};
}

OffloadedLayer *offload_find_layer(const GpuOffload *offload, const Op *op) {
    for (int i = 0; i < offload->layer_count; i++)
        if (offload->layers[i].op == op) return &offload->layers[i];
    return NULL;
}

static int join_pool(GpuOffload *offload, size_t expert_bytes) {
    int index = 0;
    while (index < offload->pool_count && offload->pools[index].expert_bytes != expert_bytes) index++;
    offload->pool_count = MAX(offload->pool_count, index + 1);
    offload->pools[index].expert_bytes = expert_bytes;
    offload->pools[index].layers++;
    return index;
}

GpuMlp offload_place_experts(GpuOffload *offload, OffloadedLayer *layer, Uploads *uploads) {
    const Moe *moe = &layer->op->moe;
    int count = moe_local_experts(moe);
    ExpertLayout layout = expert_layout(moe->experts, count);
    uint8_t *host = allocator_take(&offload->host, count * layout.bytes);
    GpuMlp mlp = place_experts_at(uploads, moe->experts, count, host);
    layer->pool = join_pool(offload, layout.bytes);
    layer->experts = (HostExperts){.host = host,
                                   .count = count,
                                   .first = offload->expert_count,
                                   .tables = {(TiledMatrix *)mlp.gate.experts, (TiledMatrix *)mlp.up.experts,
                                              (TiledMatrix *)mlp.down.experts},
                                   .offsets = {0, layout.up_at, layout.down_at}};
    offload->expert_count += count;
    return mlp;
}

static int pool_experts(const GpuOffload *offload, int pool) {
    int count = 0;
    for (int i = 0; i < offload->layer_count; i++)
        if (offload->layers[i].pool == pool) count += offload->layers[i].experts.count;
    return count;
}

OffloadPlan offload_place_state(GpuOffload *offload, Allocator *allocator) {
    if (!offload->layer_count) return (OffloadPlan){0};
    uintptr_t block = (uintptr_t)allocator_take(allocator, offload_residency_bytes(offload));
    offload->residency =
        (Residency){.counts = (ExpertCounts *)block, .slots = (int32_t *)(block + sizeof(ExpertCounts))};
    offload->board.notices = allocator_take(allocator, NOTICE_COUNT * sizeof(ExpertNotice));
    for (int i = 0; i < offload->pool_count; i++) {
        offload->pools[i].state = allocator_take(allocator, sizeof(PoolState));
        offload->pools[i].slots = allocator_take(allocator, pool_experts(offload, i) * sizeof(ExpertSlot));
    }
    return (OffloadPlan){.layers = offload->layer_count,
                         .host_bytes = offload->host.used,
                         .staging_bytes = MIN(STAGING_BUFFERS, offload->layer_count) * offload->layer_bytes};
}

/* Deals the pool's slots out to its layers. */
static void deal_slots(GpuOffload *offload, int pool) {
    size_t slots = offload->pools[pool].slot_count;
    size_t experts = pool_experts(offload, pool);
    size_t seen = 0;
    CHECK(experts > 0);
    for (OffloadedLayer *layer = offload->layers; layer < offload->layers + offload->layer_count; layer++) {
        if (layer->pool != pool) continue;
        layer->first_slot = (int)(seen * slots / experts);
        seen += layer->experts.count;
        layer->first_held = (int)(seen * slots / experts) - layer->first_slot;
    }
}

void offload_place_slots(GpuOffload *offload, const OffloadPlan *sizes, void *block) {
    _Static_assert(DEVICE_ALIGNMENT % PLACE_BYTES == 0, "a notice can point to any expert");
    offload->board.origin = block;
    for (int i = 0; i < offload->layer_count; i++)
        offload->layers[i].staging =
            (uint8_t *)((uintptr_t)block + i % STAGING_BUFFERS * offload->layer_bytes);
    uintptr_t next = (uintptr_t)block + sizes->staging_bytes;
    for (int i = 0; i < offload->pool_count; i++) {
        ExpertPool *pool = &offload->pools[i];
        pool->slot_count = (int)(pool_experts(offload, i) * sizes->pool_bytes / sizes->host_bytes);
        pool->data = (uint8_t *)next;
        next += pool->slot_count * pool->expert_bytes;
        deal_slots(offload, i);
    }
}
