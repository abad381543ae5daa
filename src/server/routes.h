/* The table of routes, and those that answer at once. The event thread's. */
#pragma once

#include "server/call.h"

void routes_dispatch(Calls *calls, Exchange *exchange);
