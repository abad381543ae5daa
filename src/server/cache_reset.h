/* POST /reset_prefix_cache. A worker waits for the engine, and the event thread replies. */
#pragma once

#include "server/call.h"

/* Takes the exchange, and answers it now or later. It counts as an open call meanwhile. */
void cache_reset_start(Calls *calls, Exchange *exchange);
