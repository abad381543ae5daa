/* The positions that one rank keeps of a split cache. They are dealt out in turn, so every rank has an equal
 * share of each page, which then spans as many times more positions as there are ranks. A rank numbers its
 * own records from 0, and attends to them as if they were a whole sequence. */
#pragma once

#include <stdbool.h>

#include "base/mix.h"

/* Zeroed, the rank keeps every position. */
typedef struct {
    int shift; /* 1 << shift ranks take turns */
    int rank;
} CacheShare;

PORTABLE int share_ranks(CacheShare share) { return 1 << share.shift; }

PORTABLE bool share_holds(CacheShare share, int position) {
    return (position & (share_ranks(share) - 1)) == share.rank;
}

/* The number of the rank's last record up to the position, or -1 if it has none. */
PORTABLE int share_last(CacheShare share, int position) { return (position - share.rank) >> share.shift; }
