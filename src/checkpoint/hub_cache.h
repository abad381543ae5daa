/* One model's part of the Hugging Face cache, laid out as huggingface_hub does:
 *
 *     models--OWNER--NAME/blobs/ETAG                 a file's bytes, or ETAG.incomplete on their way
 *     models--OWNER--NAME/snapshots/COMMIT/FILE      a relative link to a blob
 *     models--OWNER--NAME/refs/REVISION              the commit that a branch or tag last meant
 *     .locks/models--OWNER--NAME/ETAG.lock           held by whoever writes that blob
 *
 * To that nibble adds models--OWNER--NAME/parts/COMMIT-PART, for checkpoints that it fetches only in part.
 *
 * Any thread. The caller frees the strings that are returned. */
#pragma once

#include "base/json.h"

typedef struct {
    char *folder, *locks;
} HubCache;

/* `root` NULL means the standard cache. Touches no file. */
void hub_cache_init(HubCache *cache, const char *root, const char *model);
void hub_cache_free(HubCache *cache);

/* The path of `name` in the folder that holds the standard cache and the saved token. */
char *hub_home_path(const char *name);

bool hub_is_commit(const char *text);

char *hub_cache_snapshot(const HubCache *cache, const char *commit);

/* The snapshot that a revision names, or NULL if there is none. */
char *hub_cache_find(const HubCache *cache, const char *revision);

/* Makes the revision name that commit from now on. */
bool hub_cache_remember(const HubCache *cache, const char *revision, const char *commit, Error *error);

/* Waits for a blob's lock and makes its folder. Returns a descriptor whose closing unlocks, or -1. */
int hub_cache_lock(const HubCache *cache, const char *etag, Error *error);
char *hub_cache_blob(const HubCache *cache, const char *etag);

/* Enters a whole blob in the commit's snapshot, as the file `name`. */
bool hub_cache_link(const HubCache *cache, const char *commit, const char *name, const char *etag,
                    Error *error);

/* A checkpoint folder with only the tensors of `weight_map`: links to the snapshot's files, beside an index
 * of its own. */
char *hub_cache_part(const char *snapshot, const char *part, json_t *weight_map, Error *error);
