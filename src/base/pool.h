/* A fixed set of threads that run one function together. One thread at a time may call a pool. */
#pragma once

typedef struct Pool Pool;

/* `worker` is below pool_threads() and no two running calls share it, so it can index scratch memory. */
typedef void PoolTask(void *context, int index, int worker);

/* `threads` counts the caller; 0 means one for each processor that this process may use. */
Pool *pool_open(int threads);
int pool_threads(const Pool *pool);

/* Calls task for each index below count, and returns when all are done. Indices are dealt to the threads in
 * turn, so they start in roughly rising order. A thread that runs out takes those that others have left. */
void pool_run(Pool *pool, int count, PoolTask *task, void *context);
/* The same, but each thread is dealt one range of indices: for tasks that go through memory in order. */
void pool_run_ranges(Pool *pool, int count, PoolTask *task, void *context);
void pool_close(Pool *pool);
