#include "engine/sequence_queue.h"

#include <string.h>

#include "base/memory.h"

/* How many come before this priority and id. */
static int place_of(const SequenceQueue *queue, int priority, SequenceId id) {
    int low = 0;
    int high = queue->count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        const Sequence *other = queue->items[middle];
        bool differs = queue->by_priority && other->options.priority != priority;
        if (differs ? other->options.priority < priority : other->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void sequence_queue_add(SequenceQueue *queue, Sequence *sequence) {
    queue->items = reserve(queue->items, &queue->capacity, (size_t)queue->count + 1, sizeof(Sequence *));
    int place = place_of(queue, sequence->options.priority, sequence->id);
    memmove(queue->items + place + 1, queue->items + place, (queue->count - place) * sizeof(Sequence *));
    queue->items[place] = sequence;
    queue->count++;
}

void sequence_queue_remove(SequenceQueue *queue, const Sequence *sequence) {
    int place = place_of(queue, sequence->options.priority, sequence->id);
    CHECK(place < queue->count && queue->items[place] == sequence);
    queue->count--;
    memmove(queue->items + place, queue->items + place + 1, (queue->count - place) * sizeof(Sequence *));
}

Sequence *sequence_queue_find(const SequenceQueue *queue, SequenceId id) {
    CHECK(!queue->by_priority);
    int place = place_of(queue, 0, id);
    return place < queue->count && queue->items[place]->id == id ? queue->items[place] : NULL;
}

void sequence_queue_free(SequenceQueue *queue) { free(queue->items); }
