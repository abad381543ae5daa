/* Which of a repository's files a model needs. */
#pragma once

#include "checkpoint/hub.h"
#include "checkpoint/hub_download.h"

/* Brings them into the commit's snapshot. `listing` is the hub's record of it. */
HubOutcome hub_fetch_files(const HubRepository *repository, const json_t *listing, const char *commit,
                           const HubOptions *options, Error *error);

/* A snapshot whose index names files that were not fetched is no checkpoint, so its MTP layer gets a folder
 * of its own. Takes `snapshot`. */
char *hub_narrow_to_mtp(char *snapshot, Error *error);
