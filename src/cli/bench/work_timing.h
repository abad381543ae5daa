/* Times one workload against a server, by the methods of docs/benchmarks.md. One thread. */
#pragma once

#include "cli/bench/work.h"
#include "cli/client/client.h"

typedef struct {
    Client client;
    int vocab, rounds;
    uint64_t next_key; /* each prompt takes one, so no two begin alike */
} WorkTimer;

/* Sends a short request, and tells whether the server verified drafts for it. */
bool work_warm_up(WorkTimer *timer, bool *drafts, Error *error);

/* `value` is in the unit of the work's name. It is NaN if the work was too short to tell from noise. */
bool work_time(WorkTimer *timer, const Work *work, double *value, Error *error);
