#include "backend/cuda/expert_store.h"

#include "base/clock.h"
#include "base/machine.h"
#include "base/pool.h"

/* Pinning would find and clear the memory on one thread. */
enum { TOUCHED_BYTES = 32 << 20, TOUCH_STRIDE = 4 << 10 };

static void touch(void *context, int index, int worker) {
    const Region *region = context;
    size_t first = (size_t)index * TOUCHED_BYTES;
    for (size_t at = first; at < MIN(region->bytes, first + TOUCHED_BYTES); at += TOUCH_STRIDE)
        region->data[at] = 0;
    (void)worker;
}

bool expert_store_open(ExpertStore *store, size_t bytes, Error *error) {
    size_t free_bytes = machine_free_bytes("");
    if (bytes > free_bytes)
        return error_set(error,
                         "the experts need %.1f GiB of host memory, but only %.1f GiB is free; stop other "
                         "programs, or lower --cpu-offload-gb",
                         gibibytes(bytes), gibibytes(free_bytes));
    if (!region_open(&store->region, bytes, true, "the experts (--cpu-offload-gb)", error)) return false;
    Pool *pool = pool_open(0);
    pool_run_ranges(pool, (int)CEIL_DIV(bytes, TOUCHED_BYTES), touch, &store->region);
    pool_close(pool);
    if (!cuda_check(cudaHostRegister(store->region.data, bytes, cudaHostRegisterMapped), error))
        return error_wrap(error, "cannot pin %.1f GiB of host memory for the experts; lower --cpu-offload-gb",
                          gibibytes(bytes));
    return cuda_check(cudaHostGetDevicePointer((void **)&store->data, store->region.data, 0), error) &&
           cuda_check(cudaStreamCreateWithFlags(&store->stream, cudaStreamNonBlocking), error) &&
           cuda_check(cudaEventCreateWithFlags(&store->released, cudaEventDisableTiming), error) &&
           cuda_check(cudaEventCreateWithFlags(&store->copied, cudaEventDisableTiming), error);
}

void expert_store_close(ExpertStore *store) {
    if (store->copied) cudaEventDestroy(store->copied);
    if (store->released) cudaEventDestroy(store->released);
    if (store->stream) cudaStreamDestroy(store->stream);
    if (store->data) cudaHostUnregister(store->region.data);
    region_close(&store->region);
    *store = (ExpertStore){0};
}

/* A copy from memory that is not pinned has read it when the call returns. */
static void fill_layer(const GpuOffload *offload, const OffloadedLayer *layer, cudaStream_t stream) {
    const ExpertPool *pool = &offload->pools[layer->pool];
    const HostExperts *experts = &layer->experts;
    int32_t slots[MAX_EXPERTS];
    ExpertSlot held[MAX_EXPERTS];
    for (int expert = 0; expert < experts->count; expert++) {
        slots[expert] = expert < layer->first_held ? layer->first_slot + expert : NO_SLOT;
        /* Old enough for the first miss to evict. */
        held[expert] = (ExpertSlot){.expert = experts->first + expert, .used_at = -(uint32_t)pool->layers};
    }
    cudaMemcpyAsync(offload->residency.slots + experts->first, slots, experts->count * sizeof *slots,
                    cudaMemcpyDefault, stream);
    if (!layer->first_held) return;
    cudaMemcpyAsync(pool->slots + layer->first_slot, held, layer->first_held * sizeof *held,
                    cudaMemcpyDefault, stream);
    cudaMemcpyAsync(pool->data + layer->first_slot * pool->expert_bytes, experts->host,
                    layer->first_held * pool->expert_bytes, cudaMemcpyDefault, stream);
}

void expert_store_fill_pools(const GpuOffload *offload, cudaStream_t stream) {
    for (int i = 0; i < offload->layer_count; i++) fill_layer(offload, &offload->layers[i], stream);
}

double expert_store_copy_rate(const GpuOffload *offload, const CudaDevice *device) {
    enum { TRIES = 3 };
    const OffloadedLayer *layer = offload->layers;
    size_t bytes = layer->experts.count * offload->pools[layer->pool].expert_bytes;
    cudaStream_t stream = device->streams[MAIN_STREAM];
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double start = clock_seconds();
        cudaMemcpyAsync(layer->staging, layer->experts.host, bytes, cudaMemcpyDefault, stream);
        cudaStreamSynchronize(stream);
        double seconds = clock_seconds() - start;
        best = MAX(best, (double)bytes / seconds);
    }
    return best;
}

void expert_store_stream(const ExpertStore *store, const StreamExperts *task, cudaStream_t main_stream) {
    /* Recorded before the wait, so that these copies follow the last ones without a gap. */
    cudaEventRecord(store->released, main_stream);
    cudaStreamWaitEvent(main_stream, store->copied, 0);
    cudaStreamWaitEvent(store->stream, store->released, 0);
    for (int first = 0, end = 0; first < task->count; first = ++end) {
        while (end < task->count && expert_bits_has(&task->wanted, end)) end++;
        size_t at = first * task->expert_bytes;
        if (end > first)
            cudaMemcpyAsync(task->staging + at, task->host + at, (end - first) * task->expert_bytes,
                            cudaMemcpyDefault, store->stream);
    }
    cudaEventRecord(store->copied, store->stream);
}
