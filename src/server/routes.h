/* The table of routes, and those that answer at once. The event thread's. */
#pragma once

#include "server/call.h"

/* If `stopping` has a status, it is the answer. */
void routes_dispatch(Calls *calls, Exchange *exchange, const Refusal *stopping);
