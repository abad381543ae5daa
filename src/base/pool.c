/* A run waits for its indices, never for threads: one that is asleep or has lost its processor simply takes
 * none. That is what keeps an oversubscribed machine usable. */
#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"

/* Long enough to bridge the serial work between two runs of a step. */
#define SPIN_SECONDS 200e-6

typedef struct {
    Pool *pool;
    pthread_t thread;
    int index;
} Worker;

struct Pool {
    /* The current run. A worker reads these only after claiming an index, which keeps the run alive. */
    PoolTask *task;
    void *context;
    int count;
    atomic_int unclaimed, unfinished;

    atomic_int sleepers;
    atomic_bool caller_sleeps, closing;
    pthread_mutex_t mutex;
    pthread_cond_t started, finished;
    Worker *workers; /* [threads]; the first stands for the caller */
    int threads;
};

static bool has_news(Pool *pool) { return pool->unclaimed > 0 || pool->closing; }
static bool has_finished(Pool *pool) { return pool->unfinished == 0; }

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Workers give way while they spin. The caller does not: it would lose a whole time slice. */
static bool spin_until(Pool *pool, bool (*ready)(Pool *), bool give_way) {
    double deadline = clock_seconds() + SPIN_SECONDS;
    do {
        for (int i = 0; i < 64; i++) {
            if (ready(pool)) return true;
            relax();
        }
        if (give_way) sched_yield();
    } while (clock_seconds() < deadline);
    return false;
}

static void sleep_until(Pool *pool, bool (*ready)(Pool *), pthread_cond_t *condition) {
    pthread_mutex_lock(&pool->mutex);
    while (!ready(pool)) pthread_cond_wait(condition, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake(Pool *pool, pthread_cond_t *condition) {
    /* Passing through the mutex orders this after the last check of anyone about to sleep. */
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(condition);
}

static void take_indices(Pool *pool, int worker) {
    while (pool->unclaimed > 0) {
        int left = atomic_fetch_sub(&pool->unclaimed, 1);
        if (left <= 0) return;
        pool->task(pool->context, pool->count - left, worker);
        if (atomic_fetch_sub(&pool->unfinished, 1) == 1 && pool->caller_sleeps) wake(pool, &pool->finished);
    }
}

static void *work(void *argument) {
    const Worker *worker = argument;
    Pool *pool = worker->pool;
    while (!pool->closing) {
        take_indices(pool, worker->index);
        if (spin_until(pool, has_news, true)) continue;
        pool->sleepers++;
        sleep_until(pool, has_news, &pool->started);
        pool->sleepers--;
    }
    return NULL;
}

Pool *pool_open(int threads) {
    if (threads <= 0) threads = machine_processors("");
    Pool *pool = xcalloc(1, sizeof *pool);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->started, NULL);
    pthread_cond_init(&pool->finished, NULL);
    pool->workers = xcalloc((size_t)threads, sizeof *pool->workers);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        *worker = (Worker){.pool = pool, .index = pool->threads};
        int failure = pthread_create(&worker->thread, NULL, work, worker);
        if (failure) {
            log_warning("started only %d of %d threads: %s", pool->threads, threads, strerror(failure));
            break;
        }
    }
    return pool;
}

int pool_threads(const Pool *pool) { return pool->threads; }

void pool_run(Pool *pool, int count, PoolTask *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    pool->unfinished = count;
    pool->unclaimed = count;
    if (pool->sleepers > 0) wake(pool, &pool->started);
    take_indices(pool, 0);
    if (spin_until(pool, has_finished, false)) return;
    pool->caller_sleeps = true;
    sleep_until(pool, has_finished, &pool->finished);
    pool->caller_sleeps = false;
}

void pool_close(Pool *pool) {
    if (!pool) return;
    pool->closing = true;
    wake(pool, &pool->started);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->started);
    pthread_cond_destroy(&pool->finished);
    pthread_mutex_destroy(&pool->mutex);
    free(pool->workers);
    free(pool);
}
