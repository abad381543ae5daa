#include "backend/tiers/copier.h"

#include <pthread.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

/* Each queue has threads of its own, so that no copy waits behind one of a slower kind. A thread has one page
 * under way at a time: the small copies of a step share the copy engines, and so never find a long queue. */
typedef enum { QUEUE_SAVES, QUEUE_LOADS, QUEUE_READS, QUEUE_WRITES, QUEUE_COUNT } QueueKind;

/* A reader waits for the disk, checks the page and uploads it. With eight, all three overlap. */
static const int THREADS[QUEUE_COUNT] = {
    [QUEUE_SAVES] = 4, [QUEUE_LOADS] = 4, [QUEUE_READS] = 8, [QUEUE_WRITES] = 1};
enum { MOST_THREADS = 17 };

static const QueueKind QUEUE_OF[COPY_KINDS] = {
    [COPY_SAVE] = QUEUE_SAVES,   [COPY_LOAD] = QUEUE_LOADS,   [COPY_READ] = QUEUE_READS,
    [COPY_WRITE] = QUEUE_WRITES, [COPY_STAMP] = QUEUE_WRITES, [COPY_CLEAR] = QUEUE_WRITES};

typedef struct {
    pthread_cond_t wake;
    Copy *copies; /* a ring of MAX_COPIES */
    int first, waiting;
    int unfinished;
    double counted_until; /* earlier results have accounted for the time before this */
} Queue;

typedef struct {
    Copier *copier;
    QueueKind queue;
    uint8_t *buffer; /* a reader's page */
    pthread_t thread;
} Worker;

struct Copier {
    CopierOptions options;
    HostMemory *buffers;
    Worker workers[MOST_THREADS];
    int worker_count;

    pthread_mutex_t lock; /* of the rest */
    Queue queues[QUEUE_COUNT];
    CopyResult results[MAX_COPIES];
    int result_count;
    bool closing;
};

static bool carry_out(const Worker *worker, const Copy *copy) {
    const CopierOptions *options = &worker->copier->options;
    Backend *device = options->device;
    size_t bytes = options->group_bytes[copy->key.group];
    if (copy->kind == COPY_READ)
        return disk_store_read(options->disk, copy->disk_page, copy->key, worker->buffer, bytes) &&
               device->write_page(device, copy->page, worker->buffer, bytes);
    if (copy->kind == COPY_CLEAR) return disk_store_clear(options->disk);
    if (copy->kind == COPY_STAMP) {
        disk_store_stamp(options->disk, copy->disk_page, copy->stamp);
        return true;
    }
    uint8_t *host = host_memory_page(options->host, copy->host_page);
    if (!host) return false;
    if (copy->kind == COPY_SAVE) {
        gate_pass(options->gate);
        return device->read_page(device, copy->page, host, bytes);
    }
    if (copy->kind == COPY_LOAD) return device->write_page(device, copy->page, host, bytes);
    return disk_store_write(options->disk, copy->disk_page, (StoredPage){copy->key, copy->stamp}, host,
                            bytes);
}

static void add_result(Copier *copier, Queue *queue, int id, bool succeeded) {
    double now = clock_seconds();
    CHECK(copier->result_count < MAX_COPIES);
    copier->results[copier->result_count++] =
        (CopyResult){.id = id, .succeeded = succeeded, .seconds = (float)(now - queue->counted_until)};
    queue->counted_until = now;
    queue->unfinished--;
}

static void *work(void *argument) {
    const Worker *worker = argument;
    Copier *copier = worker->copier;
    Queue *queue = &copier->queues[worker->queue];
    pthread_mutex_lock(&copier->lock);
    while (!copier->closing) {
        if (!queue->waiting) {
            pthread_cond_wait(&queue->wake, &copier->lock);
            continue;
        }
        Copy copy = queue->copies[queue->first];
        queue->first = (queue->first + 1) % MAX_COPIES;
        queue->waiting--;

        /* Stamps come by the thousand, and share one write of the index. */
        bool flushes = worker->queue == QUEUE_WRITES && (copy.kind != COPY_STAMP || !queue->waiting);
        pthread_mutex_unlock(&copier->lock);
        bool succeeded = carry_out(worker, &copy);
        if (flushes) disk_store_flush(copier->options.disk);
        pthread_mutex_lock(&copier->lock);
        add_result(copier, queue, copy.id, succeeded);
    }
    pthread_mutex_unlock(&copier->lock);
    return NULL;
}

static bool start_workers(Copier *copier, QueueKind queue, Error *error) {
    for (int i = 0; i < THREADS[queue]; i++) {
        CHECK(copier->worker_count < MOST_THREADS);
        Worker *worker = &copier->workers[copier->worker_count];
        *worker = (Worker){.copier = copier, .queue = queue};
        if (queue == QUEUE_READS && !(worker->buffer = host_memory_page(copier->buffers, i)))
            return error_set(error, "there is no memory for reading --kv-cache-dir; free some");
        int failure = pthread_create(&worker->thread, NULL, work, worker);
        if (failure) return error_set(error, "cannot start the cache's threads: %s", strerror(failure));
        copier->worker_count++;
    }
    return true;
}

static bool start_disk_workers(Copier *copier, Error *error) {
    const CopierOptions *options = &copier->options;
    copier->buffers =
        host_memory_open(options->device, options->gate, THREADS[QUEUE_READS], options->page_bytes, 0, error);
    return copier->buffers && start_workers(copier, QUEUE_READS, error) &&
           start_workers(copier, QUEUE_WRITES, error);
}

Copier *copier_open(const CopierOptions *options, Error *error) {
    Copier *copier = xcalloc(1, sizeof *copier);
    copier->options = *options;
    pthread_mutex_init(&copier->lock, NULL);
    for (Queue *queue = copier->queues; queue < copier->queues + QUEUE_COUNT; queue++) {
        pthread_cond_init(&queue->wake, NULL);
        queue->copies = xcalloc(MAX_COPIES, sizeof(Copy));
    }
    if (start_workers(copier, QUEUE_SAVES, error) && start_workers(copier, QUEUE_LOADS, error) &&
        (!options->disk || start_disk_workers(copier, error)))
        return copier;
    copier_close(copier);
    return NULL;
}

void copier_close(Copier *copier) {
    if (!copier) return;
    pthread_mutex_lock(&copier->lock);
    copier->closing = true;
    pthread_mutex_unlock(&copier->lock);
    for (int i = 0; i < QUEUE_COUNT; i++) pthread_cond_broadcast(&copier->queues[i].wake);
    for (int i = 0; i < copier->worker_count; i++) pthread_join(copier->workers[i].thread, NULL);
    for (Queue *queue = copier->queues; queue < copier->queues + QUEUE_COUNT; queue++) {
        pthread_cond_destroy(&queue->wake);
        free(queue->copies);
    }
    host_memory_close(copier->buffers);
    pthread_mutex_destroy(&copier->lock);
    free(copier);
}

void copier_start(Copier *copier, const Copy *copies, int count) {
    if (!count) return;
    bool added[QUEUE_COUNT] = {0};
    double now = clock_seconds();
    pthread_mutex_lock(&copier->lock);
    for (const Copy *copy = copies; copy < copies + count; copy++) {
        Queue *queue = &copier->queues[QUEUE_OF[copy->kind]];
        CHECK(queue->unfinished < MAX_COPIES);
        if (!queue->unfinished++) queue->counted_until = now;
        queue->copies[(queue->first + queue->waiting++) % MAX_COPIES] = *copy;
        added[QUEUE_OF[copy->kind]] = true;
    }
    pthread_mutex_unlock(&copier->lock);
    for (int i = 0; i < QUEUE_COUNT; i++)
        if (added[i]) pthread_cond_broadcast(&copier->queues[i].wake);
}

int copier_take_results(Copier *copier, CopyResult *results) {
    pthread_mutex_lock(&copier->lock);
    int count = copier->result_count;
    memcpy(results, copier->results, count * sizeof *results);
    copier->result_count = 0;
    pthread_mutex_unlock(&copier->lock);
    return count;
}
