#include "engine/events.h"

#include <string.h>

#include "base/memory.h"

static void append(EventList *list, const Event *events, size_t count, const TopLogprob *top,
                   size_t top_count) {
    RESERVE(list->items, list->capacity, list->count + count);
    memcpy(list->items + list->count, events, count * sizeof *events);
    list->count += count;
    if (!top_count) return;
    RESERVE(list->top, list->top_capacity, list->top_count + top_count);
    memcpy(list->top + list->top_count, top, top_count * sizeof *top);
    list->top_count += top_count;
}

void events_add(EventList *list, const Event *event) { append(list, event, 1, event->top, event->top_count); }

void events_move(EventList *list, EventList *from) {
    if (from->count) append(list, from->items, from->count, from->top, from->top_count);
    events_clear(from);
}

const Event *events_view(EventList *list) {
    size_t at = 0;
    for (size_t i = 0; i < list->count; i++) {
        Event *event = &list->items[i];
        event->top = event->top_count ? list->top + at : NULL;
        at += event->top_count;
    }
    return list->items;
}

void events_clear(EventList *list) { list->count = list->top_count = 0; }

void events_free(EventList *list) {
    free(list->items);
    free(list->top);
}
