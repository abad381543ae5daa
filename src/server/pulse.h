/* The periodic log line: speed, load and what drafts achieve. The event thread's. */
#pragma once

#include "server/server.h"

/* Start it with the time, and the rest zeroed. */
typedef struct {
    double at;
    EngineStats stats; /* as of then */
    bool warned;       /* and drafts have not paid since */
} Pulse;

/* Describes the time since the last call, unless no step ran in it. */
void pulse_log(Pulse *pulse, const ServerOptions *server, double now);
