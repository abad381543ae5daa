/* The lower tiers for a fake back end. Copies finish late and out of order, and some fail. A copy spoils its
 * destination as it starts, and checks as it ends that nobody has touched either of its pages. */
#pragma once

#include "engine/fake_backend.h"

/* It can outlive several rigs. */
typedef struct {
    int pages;
    StoredPage *stored;
    FakeCell *cells;
} FakeDisk;

typedef struct {
    Copy copy;
    FakeCell *cells; /* of its source, as it started */
    int waits_left;
} FakeCopy;

typedef struct {
    Backend backend;
    Fake *device;
    FakeDisk *disk;

    /* These may be changed at any time. */
    int most_waits;            /* that a copy takes beyond the least */
    int failure_odds;          /* one load in so many fails, and a tenth as many saves; 0 for none */
    bool stuck[COPY_KINDS];    /* no copy of this kind finishes */
    float seconds[COPY_KINDS]; /* that a copy claims to have taken */
    int most_results;          /* in one wait; 0 for any number */

    uint64_t finished[COPY_KINDS];
    uint64_t random;
    FakeCell *host;
    FakeCopy *copies;
    int copy_count;
    bool has_entries[STEPS_IN_FLIGHT];
    unsigned submitted, waited;
    CopyResult results[MAX_COPIES];
} FakeTiers;

FakeDisk *fake_disk_new(int pages, int page_tokens);
void fake_disk_free(FakeDisk *disk); /* NULL is allowed */

/* Adds the tiers to the device's plan, and takes the device. `disk` may be NULL. */
FakeTiers *fake_tiers_open(Fake *device, int host_pages, bool keeps_host, FakeDisk *disk);
