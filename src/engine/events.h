/* A list of events that owns their alternatives. Zeroed, it is empty. One thread at a time. */
#pragma once

#include "engine/engine.h"

typedef struct {
    Event *items;
    size_t count, capacity;
    TopLogprob *top; /* those of all the events, back to back */
    size_t top_count, top_capacity;
} EventList;

/* Copies the event and its alternatives. */
void events_add(EventList *list, const Event *event);

/* Appends all of `from`, which is left empty. */
void events_move(EventList *list, EventList *from);

/* The events with valid `top` pointers, until the list changes. */
const Event *events_view(EventList *list);

void events_clear(EventList *list);
void events_free(EventList *list);
