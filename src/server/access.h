/* Who may ask: API keys, and what browsers are told about other origins (CORS). The event thread's. */
#pragma once

#include "server/http/http.h"
#include "server/server.h"

/* Adds the CORS headers that the exchange's reply needs. A preflight is answered here, since browsers send it
 * without a key: the result is then false, and the exchange is gone. */
bool access_apply_cors(const AccessOptions *access, Exchange *exchange);

/* A 401 unless there are no keys, or one of them is in `Authorization: Bearer` or `X-Api-Key`. */
bool access_check_key(const AccessOptions *access, Exchange *exchange, Refusal *refusal);
