/* Sequences in order of precedence: by priority if `by_priority`, then by arrival. Zeroed, it is empty. */
#pragma once

#include "engine/sequence.h"

typedef struct {
    Sequence **items;
    size_t capacity;
    int count;
    bool by_priority;
} SequenceQueue;

void sequence_queue_add(SequenceQueue *queue, Sequence *sequence);
void sequence_queue_remove(SequenceQueue *queue, const Sequence *sequence);
Sequence *sequence_queue_find(const SequenceQueue *queue,
                              SequenceId id);   /* or NULL; not for queues by priority */
void sequence_queue_free(SequenceQueue *queue); /* not the sequences */
