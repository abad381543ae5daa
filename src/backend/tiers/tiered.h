/* Gives one rank's back end the lower tiers of the KV cache: it takes the copies out of each step, and passes
 * the rest on. */
#pragma once

#include "backend/backend.h"
#include "backend/tiers/disk_folder.h"

/* Saves wait for a submit this long at most. One that lasts longer has filled the device's queue, so its
 * launches can afford to wait. */
static const double LAUNCH_SECONDS = 0.025;

typedef struct {
    size_t host_bytes;
    size_t spared_bytes; /* of free memory, which the host tier never grows into */
    const char *path;    /* NULL for no disk; it must outlive the back end */
    size_t disk_bytes;   /* this rank's share of the next */
    size_t folder_bytes; /* for all that use the folder */
    Identity identity;
} TierOptions;

/* Sets the counts of plan->tiers from the rest of the plan. False if a size is too small to be of use. */
bool tiered_plan(const TierOptions *options, Plan *plan, Error *error);

/* Takes over `device`, which is connected but not loaded. The result keeps no profile. */
Backend *tiered_backend_open(Backend *device, const TierOptions *options);
