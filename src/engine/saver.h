/* Decides which pages go down the tiers, and when. On the engine's thread.
 *
 * While host memory has room, it gets every page at once. Once it is full, it gets those that the device will
 * evict next, in place of its copies of pages that are in use, so that the two capacities add up. The disk
 * gets every page as soon as it can, since the process may be killed at any time. */
#pragma once

#include "engine/tiers.h"

typedef struct {
    Tiers *tiers;
    int reserve;         /* pages of the device that are kept ready for reuse */
    StoredPage *backlog; /* a ring of what the disk lacks, or has under an older stamp */
    int first, count, capacity;
    bool has_news; /* saver_advance might find something to do */
} Saver;

void saver_init(Saver *saver, Tiers *tiers);
void saver_free(Saver *saver);

/* A sequence uses a page that is worth keeping. Any copy of it starts after the steps submitted so far. */
void saver_keep_in_memory(Saver *saver, int page);
void saver_keep_on_disk(Saver *saver, PageKey key, Stamp stamp);

/* Starts the copies that are due. */
void saver_advance(Saver *saver);

/* Refills the reserve too. How many of the `wanted` pages pages_take can give now. If too few are, but enough
 * are available, the copies that will change that are under way. */
int saver_make_ready(Saver *saver, int wanted);

bool saver_owes_disk(const Saver *saver);
void saver_drop_backlog(Saver *saver);
