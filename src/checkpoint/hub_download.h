/* Brings files of one commit from the hub into the cache, several at a time. */
#pragma once

#include <jansson.h>

#include "base/http_client.h"
#include "checkpoint/hub_cache.h"

typedef struct {
    const char *endpoint, *model;
    const Http *http;
    const HubCache *cache;
    bool has_token;
} HubRepository;

/* The keys of `names` are the files. Those already in the snapshot cost no request. What a failure leaves
 * behind is resumed by the next call. */
bool hub_download(const HubRepository *repository, const char *commit, json_t *names, Error *error);

/* Replaces the message of a refused request with what the user can do about it. Always false. */
bool hub_explain(const HubRepository *repository, const HttpReply *reply, Error *error);
