/* Gives each scratch buffer one address for all steps. Buffers that are never live together share memory.
 *
 * First, steps that cover all cases are planned, which notes each buffer's largest size and its conflicts.
 * After scratch_place, a step that needs more is a broken invariant. */
#pragma once

#include "backend/cuda/plan/task.h"

/* Start from zeros. */
typedef struct {
    bool placed;
    size_t bytes[BUFFER_COUNT];
    BufferSet conflicts[BUFFER_COUNT]; /* live at the same time; once placed, all that it does not overlap */
    size_t offsets[BUFFER_COUNT], total_bytes;
    uint8_t *addresses[BUFFER_COUNT];
} ScratchLayout;

View scratch_view(ScratchLayout *scratch, BufferId id, size_t elements);

/* Notes or checks the lifetimes of a scheduled list. */
void scratch_admit(ScratchLayout *scratch, const TaskList *list);

/* A layout that was placed before keeps its offsets, and only moves. */
void scratch_place(ScratchLayout *scratch, Allocator *allocator);
