#include "backend/tiers/host_memory.h"

#include <pthread.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/region.h"

/* A launch waits for any pinning that has passed the gate. So chunks are small and are pinned one at a time,
 * and the slow part, in which the kernel finds and clears the memory, comes before and on several threads. */
enum { CHUNK_BYTES = 8 << 20, MOST_CHUNKS_AHEAD = 4 };

/* The smallest and the largest size of the system's own pages. */
enum { TOUCH_STRIDE = 4 << 10, CHUNK_ALIGNMENT = 64 << 10 };

typedef enum { CHUNK_ABSENT, CHUNK_GROWING, CHUNK_READY } ChunkState;

struct HostMemory {
    Backend *device;
    Gate *gate;
    Region region;
    size_t page_bytes, chunk_bytes, spared_bytes;
    int chunk_pages, chunk_count;
    pthread_mutex_t pinning;

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t grown;
    ChunkState *chunks;
    bool warned;
};

HostMemory *host_memory_open(Backend *device, Gate *gate, int pages, size_t page_bytes, size_t spared_bytes,
                             Error *error) {
    HostMemory *memory = xcalloc(1, sizeof *memory);
    memory->device = device;
    memory->gate = gate;
    memory->page_bytes = page_bytes;
    memory->spared_bytes = spared_bytes;
    memory->chunk_pages = (int)MIN(MAX(CHUNK_BYTES / page_bytes, 1), (size_t)pages);
    memory->chunk_bytes = ROUND_UP(memory->chunk_pages * page_bytes, CHUNK_ALIGNMENT);
    memory->chunk_count = CEIL_DIV(pages, memory->chunk_pages);
    memory->chunks = xcalloc(memory->chunk_count, sizeof *memory->chunks);
    pthread_mutex_init(&memory->pinning, NULL);
    pthread_mutex_init(&memory->lock, NULL);
    pthread_cond_init(&memory->grown, NULL);
    if (region_open(&memory->region, memory->chunk_count * memory->chunk_bytes, true,
                    "the cache in host memory (--kv-offloading-size)", error))
        return memory;
    host_memory_close(memory);
    return NULL;
}

static uint8_t *chunk_data(const HostMemory *memory, int chunk) {
    return memory->region.data + chunk * memory->chunk_bytes;
}

void host_memory_close(HostMemory *memory) {
    if (!memory) return;
    for (int chunk = 0; memory->device->unpin && chunk < memory->chunk_count; chunk++)
        if (memory->chunks[chunk] == CHUNK_READY)
            memory->device->unpin(memory->device, chunk_data(memory, chunk));
    region_close(&memory->region);
    pthread_cond_destroy(&memory->grown);
    pthread_mutex_destroy(&memory->lock);
    pthread_mutex_destroy(&memory->pinning);
    free(memory->chunks);
    free(memory);
}

static bool pin(HostMemory *memory, uint8_t *data, Error *error) {
    pthread_mutex_lock(&memory->pinning);
    gate_pass(memory->gate);
    bool ok = memory->device->pin(memory->device, data, memory->chunk_bytes, error);
    pthread_mutex_unlock(&memory->pinning);
    return ok;
}

/* The first chunk is always taken, since nothing can reach the disk without it. */
static bool take_chunk(HostMemory *memory, int chunk, Error *error) {
    size_t free_bytes = machine_free_bytes("");
    if (chunk && free_bytes < memory->spared_bytes + memory->chunk_bytes)
        return error_set(error, "only %.2f GiB of memory is free", gibibytes(free_bytes));
    uint8_t *data = chunk_data(memory, chunk);
    for (size_t at = 0; at < memory->chunk_bytes; at += TOUCH_STRIDE) {
        if (at % CHUNK_ALIGNMENT == 0) gate_pass(memory->gate);
        data[at] = 0;
    }
    return !memory->device->pin || pin(memory, data, error);
}

/* Releases the lock while it works. */
static bool grow(HostMemory *memory, int chunk) {
    memory->chunks[chunk] = CHUNK_GROWING;
    pthread_mutex_unlock(&memory->lock);
    Error error;
    bool ok = take_chunk(memory, chunk, &error);
    pthread_mutex_lock(&memory->lock);
    memory->chunks[chunk] = ok ? CHUNK_READY : CHUNK_ABSENT;
    pthread_cond_broadcast(&memory->grown);
    if (!ok && !memory->warned)
        log_warning("The cache in host memory cannot grow past %.2f GiB for now: %s",
                    gibibytes(chunk * memory->chunk_bytes), error.message);
    memory->warned |= !ok;
    return ok;
}

/* The chunk itself or, while another thread grows that, one that will be needed soon. -1 for none. */
static int chunk_to_grow(const HostMemory *memory, int chunk) {
    for (int next = chunk; next < MIN(chunk + MOST_CHUNKS_AHEAD, memory->chunk_count); next++)
        if (memory->chunks[next] == CHUNK_ABSENT) return next;
    return -1;
}

uint8_t *host_memory_page(HostMemory *memory, int page) {
    int chunk = page / memory->chunk_pages;
    pthread_mutex_lock(&memory->lock);
    for (bool ok = true; ok && memory->chunks[chunk] != CHUNK_READY;) {
        int next = chunk_to_grow(memory, chunk);
        if (next >= 0)
            ok = grow(memory, next);
        else
            pthread_cond_wait(&memory->grown, &memory->lock);
    }
    /* It may have been a later chunk that found no room. */
    while (memory->chunks[chunk] == CHUNK_GROWING) pthread_cond_wait(&memory->grown, &memory->lock);
    bool ready = memory->chunks[chunk] == CHUNK_READY;
    pthread_mutex_unlock(&memory->lock);
    return ready ? chunk_data(memory, chunk) + page % memory->chunk_pages * memory->page_bytes : NULL;
}
