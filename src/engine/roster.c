#include "engine/roster.h"

#include <string.h>

#include "base/memory.h"

/* How many come before this priority and id. */
static int place_of(const Roster *roster, int priority, SequenceId id) {
    int low = 0;
    int high = roster->count;
    while (low < high) {
        int middle = low + (high - low) / 2;
        const Sequence *other = roster->items[middle];
        bool differs = roster->by_priority && other->options.priority != priority;
        if (differs ? other->options.priority < priority : other->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void roster_add(Roster *roster, Sequence *sequence) {
    roster->items = reserve(roster->items, &roster->capacity, (size_t)roster->count + 1, sizeof(Sequence *));
    int place = place_of(roster, sequence->options.priority, sequence->id);
    memmove(roster->items + place + 1, roster->items + place, (roster->count - place) * sizeof(Sequence *));
    roster->items[place] = sequence;
    roster->count++;
}

void roster_remove(Roster *roster, const Sequence *sequence) {
    int place = place_of(roster, sequence->options.priority, sequence->id);
    CHECK(place < roster->count && roster->items[place] == sequence);
    roster->count--;
    memmove(roster->items + place, roster->items + place + 1, (roster->count - place) * sizeof(Sequence *));
}

Sequence *roster_find(const Roster *roster, SequenceId id) {
    CHECK(!roster->by_priority);
    int place = place_of(roster, 0, id);
    return place < roster->count && roster->items[place]->id == id ? roster->items[place] : NULL;
}

void roster_free(Roster *roster) { free(roster->items); }
