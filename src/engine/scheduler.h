/* Decides who holds slots and pages, and what each step runs. On the engine's thread. Owns no sequence. */
#pragma once

#include "engine/batch.h"
#include "engine/cache.h"
#include "engine/depth.h"
#include "engine/sequence_queue.h"

typedef struct {
    const Layout *layout;
    Cache cache;
    DepthChooser depths;
    SequenceQueue waiting, running;
    int *free_slots; /* a stack of max_slots - running.count */
    Sequence **scratch;
    EngineStats *stats;

    /* The last call of scheduler_next left out: */
    bool sat_out;        /* a sequence that waits for a mask, a copy or its turn */
    bool streams_waited; /* those that decode, for a step with FP8 inputs */
} Scheduler;

void scheduler_init(Scheduler *scheduler, const Layout *layout, EngineStats *stats);
void scheduler_free(Scheduler *scheduler);
void scheduler_add(Scheduler *scheduler, Sequence *sequence);

/* Frees its slot and pages at once: a step in flight is done with them before any later step starts. */
void scheduler_remove(Scheduler *scheduler, Sequence *sequence);

/* Sends a running sequence back to the queue. */
void scheduler_preempt(Scheduler *scheduler, Sequence *sequence);

/* Fills the batch with the next step, which must then be submitted. False if it has neither entries nor
 * copies; with nothing in flight, that means there are no sequences, or `sat_out` is set. */
bool scheduler_next(Scheduler *scheduler, Batch *batch);
