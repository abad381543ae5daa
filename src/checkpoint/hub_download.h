/* Brings files of one commit from the hub into the cache, several at a time. */
#pragma once

#include <jansson.h>

#include "base/http_client.h"
#include "checkpoint/hub_cache.h"

typedef struct {
    const char *endpoint, *model;
    Http *http;
    const HubCache *cache;
    const char *token_advice; /* for a refusal: what to do so that a token may read the model */
    bool patient;             /* there is no cached copy to serve instead, so rate limits are waited out */
} HubRepository;

typedef enum { HUB_DONE, HUB_REFUSED, HUB_FAILED } HubOutcome; /* refused: the hub answered with an error */

/* The keys of `names` are the files. Those already in the snapshot cost no request. What a failure leaves
 * behind is resumed by the next call. */
HubOutcome hub_download(const HubRepository *repository, const char *commit, json_t *names, Error *error);

/* For a reply of 429 that follows `waits` others: the seconds to wait, which it logs, or 0 to give up. */
int hub_plan_wait(const HubRepository *repository, const HttpReply *reply, int waits);

/* Replaces the message of a refused request with what the user can do about it. Always false. */
bool hub_explain(const HubRepository *repository, const HttpReply *reply, Error *error);
