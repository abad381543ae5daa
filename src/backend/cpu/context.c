#include "backend/cpu/context.h"

#include "base/memory.h"

/* A few microseconds of work: less is done sooner than another thread would hear of it. */
enum { FLOATS_PER_TASK = 8192 };

typedef struct {
    RowTask *task;
    void *argument;
    int rows, rows_per_task;
} RowJob;

static void run_rows(void *argument, int index, int worker) {
    (void)worker;
    const RowJob *job = argument;
    int first = index * job->rows_per_task;
    for (int row = first; row < MIN(first + job->rows_per_task, job->rows); row++)
        job->task(job->argument, row);
}

void for_each_row(const Context *context, int rows, size_t row_cost, RowTask *task, void *argument) {
    RowJob job = {task, argument, rows, (int)CEIL_DIV(FLOATS_PER_TASK, row_cost)};
    pool_run_ranges(context->pool, CEIL_DIV(rows, job.rows_per_task), run_rows, &job);
}
