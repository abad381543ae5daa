/* All that is wrong with a command line, so that it can be put right in one go. A zeroed Faults has none. */
#pragma once

#include "base/memory.h"

typedef struct {
    Error *all; /* the holder frees it */
    size_t count, capacity;
} Faults;

/* One more fault, to be filled in at once. */
static inline Error *faults_add(Faults *faults) {
    RESERVE(faults->all, faults->capacity, faults->count + 1);
    return &faults->all[faults->count++];
}
