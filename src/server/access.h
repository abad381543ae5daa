/* Who may ask: API keys, and pages of other origins (CORS). The event thread's. */
#pragma once

#include "server/http/http.h"
#include "server/server.h"

/* Adds the CORS headers that the exchange's reply needs. Without keys, a page of another site gets a 403
 * unless its origin is listed. A preflight is answered here too, since browsers send it without a key. After
 * either the result is false, and the exchange is gone. */
bool access_apply_cors(const AccessOptions *access, Exchange *exchange);

/* A 401 unless there are no keys, or one of them is in `Authorization: Bearer` or `X-Api-Key`. */
bool access_check_key(const AccessOptions *access, Exchange *exchange, Refusal *refusal);

/* The salt of the request's cached prefixes: its own, which may be NULL, within its key's. So no key can
 * learn what another has sent. `key_place` is from exchange_key. The caller frees the result. Any thread. */
char *access_cache_salt(const AccessOptions *access, int key_place, const char *own_salt);
