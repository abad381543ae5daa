/* GET /metrics: Prometheus text under vLLM's names, so that its dashboards work. The event thread's. */
#pragma once

#include "server/choice.h"

typedef struct Metrics Metrics;

/* What the metrics remember of one sequence. Start it zeroed. */
typedef struct {
    bool ended;
    double last_token_at;
} Meter;

Metrics *metrics_new(void); /* release it with free() */

/* Sees every event of a sequence, after its choice has. Events that were taken together share `now`. */
void metrics_observe(Metrics *metrics, Meter *meter, const Choice *choice, const Event *event, double now);

void metrics_write(const Metrics *metrics, const ServerOptions *server, Buffer *out);
