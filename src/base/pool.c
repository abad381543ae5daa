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

/* A thread's share of the current run. Shares lie on separate cache lines, since moving a line between cores
 * can take as long as a small task. */
typedef struct {
    _Alignas(64) atomic_int unclaimed;
    /* These are read only after claiming an index, which keeps the run alive. */
    int last, step;
    PoolTask *task;
    void *context;

    Pool *pool;
    pthread_t thread;
    int index;
} Worker;

struct Pool {
    _Alignas(64) atomic_int unfinished;

    _Alignas(64) atomic_int sleepers;
    atomic_bool caller_sleeps, closing;
    pthread_mutex_t mutex;
    pthread_cond_t started, finished;
    Worker *workers; /* [threads]; the first stands for the caller */
    int threads;
};

static bool has_news(const Worker *worker) { return worker->unclaimed > 0 || worker->pool->closing; }
static bool has_finished(const Worker *worker) { return worker->pool->unfinished == 0; }

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Workers give way while they spin. The caller does not: it would lose a whole time slice. */
static bool spin_until(const Worker *worker, bool (*ready)(const Worker *), bool give_way) {
    double deadline = clock_seconds() + SPIN_SECONDS;
    do {
        for (int i = 0; i < 64; i++) {
            if (ready(worker)) return true;
            relax();
        }
        if (give_way) sched_yield();
    } while (clock_seconds() < deadline);
    return false;
}

static void sleep_until(const Worker *worker, bool (*ready)(const Worker *), pthread_cond_t *condition) {
    Pool *pool = worker->pool;
    pthread_mutex_lock(&pool->mutex);
    while (!ready(worker)) pthread_cond_wait(condition, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake(Pool *pool, pthread_cond_t *condition) {
    /* Passing through the mutex orders this after the last check of anyone about to sleep. */
    pthread_mutex_lock(&pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(condition);
}

static void take_share(Pool *pool, Worker *owner, int worker) {
    int done = 0;
    for (int left; owner->unclaimed > 0 && (left = atomic_fetch_sub(&owner->unclaimed, 1)) > 0; done++)
        owner->task(owner->context, owner->last - (left - 1) * owner->step, worker);
    if (done > 0 && atomic_fetch_sub(&pool->unfinished, done) == done && pool->caller_sleeps)
        wake(pool, &pool->finished);
}

static void take_indices(Pool *pool, int worker) {
    for (int i = 0; i < pool->threads; i++)
        take_share(pool, &pool->workers[(worker + i) % pool->threads], worker);
}

static void *work(void *argument) {
    const Worker *worker = argument;
    Pool *pool = worker->pool;
    while (!pool->closing) {
        if (!spin_until(worker, has_news, true)) {
            pool->sleepers++;
            sleep_until(worker, has_news, &pool->started);
            pool->sleepers--;
        }
        take_indices(pool, worker->index);
    }
    return NULL;
}

Pool *pool_open(int threads) {
    if (threads <= 0) threads = machine_processors("");
    Pool *pool = memset(xaligned(sizeof *pool), 0, sizeof *pool);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->started, NULL);
    pthread_cond_init(&pool->finished, NULL);
    pool->workers = xaligned(threads * sizeof *pool->workers);
    pool->workers[0] = (Worker){.pool = pool};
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

static void run(Pool *pool, int count, bool in_ranges, PoolTask *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    /* Weak stores, so that they do not wait for each other's cache lines. */
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int i = 0, dealt = 0; i < MIN(pool->threads, count); i++) {
        Worker *worker = &pool->workers[i];
        int share = CEIL_DIV(count - i, pool->threads);
        dealt += share;
        worker->last = in_ranges ? dealt - 1 : i + (share - 1) * pool->threads;
        worker->step = in_ranges ? 1 : pool->threads;
        worker->task = task;
        worker->context = context;
        atomic_store_explicit(&worker->unclaimed, share, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst);
    if (pool->sleepers > 0) wake(pool, &pool->started);
    take_indices(pool, 0);
    if (spin_until(pool->workers, has_finished, false)) return;
    pool->caller_sleeps = true;
    sleep_until(pool->workers, has_finished, &pool->finished);
    pool->caller_sleeps = false;
}

void pool_run(Pool *pool, int count, PoolTask *task, void *context) {
    run(pool, count, false, task, context);
}

void pool_run_ranges(Pool *pool, int count, PoolTask *task, void *context) {
    run(pool, count, true, task, context);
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
