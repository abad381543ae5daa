/* The pages of the device, of host memory and of the disk, and the copies under way between them
 * (docs/dev/engine.md). It knows no sequences, and no policy but which page gives way. On the engine's
 * thread.
 *
 * A copy holds its pages in the lower tiers, and the one that it writes there is busy. It does not hold its
 * page on the device, which is busy whichever way the copy goes. */
#pragma once

#include "engine/costs.h"
#include "engine/recency.h"

/* In host memory, the stamp of a page that the device has too, and will not evict soon. */
enum { SPARE = LOWEST_STAMP };

/* The most bytes that one sequence reads from the disk at a time, or that wait to be written. */
enum { DISK_WINDOW_BYTES = 512 << 20 };

typedef struct {
    Copy copy;
    bool then_write; /* of a save: its host page then goes to the disk, under copy.stamp */
} Ticket;

/* A lower tier's memory or file grows as its pages are first written. */
typedef struct {
    int pages;
    double paused_until; /* after a failure */
} Growth;

typedef struct {
    const Layout *layout;
    PagePool *pools[TIER_COUNT];
    Growth growth[TIER_COUNT];
    Costs costs;
    TierStats *stats; /* [TIER_COUNT] */

    Ticket *tickets; /* [MAX_COPIES], by id */
    int *free_ids;   /* a stack of MAX_COPIES - total */
    Copy *outbox;    /* those that no step has carried yet */
    int outbox_count;
    int under_way[COPY_KINDS], total;
    int staged; /* saves that a write will follow */
    bool clear_failed;

    double read_at; /* when a read last finished, or the first began */
    int steps_since_read;
} Tiers;

/* Returns the highest stamp that the disk has from an earlier process. */
Stamp tiers_init(Tiers *tiers, const Layout *layout, TierStats *stats);
void tiers_free(Tiers *tiers);

/* The fastest tier from which a sequence can have the page now, or TIER_COUNT. */
Tier tiers_locate(const Tiers *tiers, PageKey key);

/* Whether reads have been under way for long, and none has finished. */
bool tiers_disk_is_stalled(const Tiers *tiers);

/* Whether another copy may start. Those that no sequence waits for leave room for those that one does. */
bool tiers_can_load(const Tiers *tiers);
bool tiers_can_save(const Tiers *tiers);

/* The page of a lower tier that a new one would take, if that is empty or has a stamp below `bar`. */
int tiers_victim(const Tiers *tiers, Tier tier, Stamp bar);

/* Fills a page that was just taken on the device. It has its key once it is no longer busy, unless that
 * failed.
 */
void tiers_load(Tiers *tiers, Tier from, PageKey key, int page);

/* Saves a page of the device in a victim, which gets `stamp`. With a `disk_stamp` above 0 it goes on to disk.
 */
void tiers_save(Tiers *tiers, int page, int victim, Stamp stamp, Stamp disk_stamp);

/* Writes a host page to the disk, unless that has it, or is full of higher stamps. */
void tiers_write(Tiers *tiers, int host_page, Stamp stamp);

/* Has the disk forget a page that lay beyond a gap, and has been computed again. What caused the gap may have
 * damaged it too, which only a later hit would find out. */
void tiers_distrust(Tiers *tiers, PageKey key);

/* Records a disk page's present stamp there. */
void tiers_store_stamp(Tiers *tiers, int disk_page);

/* A sequence holds this page of the device, which is worth saving before it is evicted. */
void tiers_mark_in_use(Tiers *tiers, int page);

/* Forgets every page, and has the disk emptied. No sequence may hold any. Not while a clearing is under way.
 */
void tiers_clear(Tiers *tiers);

/* Moves the outbox to `copies`, and returns their count. */
int tiers_send(Tiers *tiers, Copy *copies);
void tiers_take_results(Tiers *tiers, const StepResult *result);
