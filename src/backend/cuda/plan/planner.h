/* Appends tasks to a list. */
#pragma once

#include "backend/cuda/plan/schedule.h"
#include "backend/cuda/plan/scratch.h"
#include "backend/cuda/plan/tiling.h"

typedef struct {
    const Gpu *gpu;
    ScratchLayout *scratch;
    TaskList *list;
    Part part;            /* of the next tasks */
    BufferSet beginning;  /* for the next task */
    const Tiling *tiling; /* for tests and tuning; NULL, or one that does not fit, chooses by shape */
    unsigned fp8_codes;   /* those with which the next GEMMs get FP8 inputs, as in Fp8Scope */
    TilingCache tilings;
} Planner;

/* Empties the list. */
Planner planner_start(const Gpu *gpu, ScratchLayout *scratch, TaskList *list);

/* Begins a lifetime of a scratch buffer, at the next task. */
View planner_buffer(Planner *planner, BufferId id, size_t rows, size_t width);

/* The task holds until the next is added. A grid's dimension of 0 means 1. */
Task *planner_add(Planner *planner, TaskKind kind, Launch launch);

/* Schedules the list, and holds it against the scratch. */
void planner_finish(Planner *planner, const Workspaces *workspaces);

/* A launch with a thread for each item. */
static inline Launch launch_for_each(int items, int threads) {
    return (Launch){.grid.x = CEIL_DIV(items, threads), .threads = threads};
}

/* Up to four rows share a block, since starting a block takes longer than copying a short row. None is left
 * over. */
static inline Launch launch_for_short_rows(int rows, int row_threads) {
    int sharing = 1 << __builtin_ctz(rows | 4);
    return (Launch){.grid.x = rows / sharing, .threads = sharing * row_threads};
}
