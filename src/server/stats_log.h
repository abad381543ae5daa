/* The periodic log line: speed, load and what drafts achieve. The event thread's. */
#pragma once

#include "server/server.h"

/* Start it with the time, and the rest zeroed. */
typedef struct {
    double at;
    EngineStats stats; /* as of then */
    bool warned;       /* and drafts have not paid since */
} StatsLog;

/* Describes the time since the last call, unless no step ran in it. */
void stats_log_write(StatsLog *stats_log, const ServerOptions *server, double now);
