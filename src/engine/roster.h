/* Sequences in order of precedence: by priority if `by_priority`, then by arrival. Zeroed, it is empty. */
#pragma once

#include "engine/sequence.h"

typedef struct {
    Sequence **items;
    size_t capacity;
    int count;
    bool by_priority;
} Roster;

void roster_add(Roster *roster, Sequence *sequence);
void roster_remove(Roster *roster, const Sequence *sequence);
Sequence *roster_find(const Roster *roster, SequenceId id); /* or NULL; not for rosters by priority */
void roster_free(Roster *roster);                           /* not the sequences */
