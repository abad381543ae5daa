/* Times one workload against a server, by the methods of docs/benchmarks.md. One thread. */
#pragma once

#include "cli/bench/work.h"
#include "cli/client/client.h"

typedef struct {
    Client client;
    int vocab, rounds;
    uint64_t next_key; /* each prompt takes one, so no two begin alike */
} WorkTimer;

typedef enum { DRAFTS_NONE, DRAFTS_FIXED, DRAFTS_VARYING } ServerDrafts;

/* Sends a short request, and tells from /metrics how the server drafts. */
bool work_warm_up(WorkTimer *timer, ServerDrafts *drafts, Error *error);

/* `value` is in the unit of the work's name. It is NaN if the work was too short to tell from noise. */
bool work_time(WorkTimer *timer, const Work *work, double *value, Error *error);
