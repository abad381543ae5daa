/* The engine without its thread: keeps steps in flight on the back end and turns their results into events.
 * It owns the sequences. One thread at a time. */
#pragma once

#include "engine/events.h"
#include "engine/sequence.h"

typedef struct Pipeline Pipeline;

/* All three must outlive it. Every other call may add to `events`. */
Pipeline *pipeline_open(const Layout *layout, Backend *backend, EventList *events);

/* Cancels every sequence and waits for the steps in flight, and for a while for the disk. */
void pipeline_close(Pipeline *pipeline);

/* Takes over the sequence. Cancelling one that has finished does nothing. */
void pipeline_add(Pipeline *pipeline, Sequence *sequence);
void pipeline_cancel(Pipeline *pipeline, SequenceId id);
bool pipeline_is_idle(const Pipeline *pipeline);

/* Starts what engine_reset_cache describes, unless it is refused. Once the second returns false, the third
 * tells how that ended. */
bool pipeline_reset_cache(Pipeline *pipeline, bool preempt);
bool pipeline_is_resetting(const Pipeline *pipeline);
bool pipeline_reset_succeeded(const Pipeline *pipeline);

/* Submits a step if there is one, then waits for the oldest unless another could be submitted first. */
void pipeline_turn(Pipeline *pipeline);

EngineStats pipeline_stats(const Pipeline *pipeline);
