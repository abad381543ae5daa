/* A sharded checkpoint's index: an object that gives the file of each tensor. Any thread. */
#pragma once

#include "base/json.h"

#define WEIGHT_INDEX "model.safetensors.index.json"

/* NULL if the folder has no usable index. Release it with json_decref. */
json_t *weight_map_read(const char *folder, Error *error);

/* Whether a file of this name counts as a shard where there is no index. */
bool is_weight_file(const char *name);

bool has_any_shard(const char *folder);

/* Whether the folder has every file that its index names or, without an index, any safetensors file. */
bool weight_files_present(const char *folder);

bool weight_map_has_mtp(json_t *map);

/* Leaves only the tensors that drafts read: the MTP layer's, but for its copies of the embedding and the
 * head. Without such a layer, nothing is left. */
void weight_map_keep_mtp(json_t *map);
