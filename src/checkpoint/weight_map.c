#include "checkpoint/weight_map.h"

#include <dirent.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

json_t *weight_map_read(const char *folder, Error *error) {
    char *path = xasprintf("%s/" WEIGHT_INDEX, folder);
    json_t *index = json_read_file(path, error), *map = json_object_get(index, "weight_map");
    map = json_object_size(map) ? json_incref(map) : NULL;
    if (index && !map) error_format(error, "%s has no weight_map", path);
    json_decref(index);
    free(path);
    return map;
}

/* The leading period leaves out the "._" companions that macOS puts on foreign disks. */
bool is_weight_file(const char *name) { return fnmatch("*.safetensors", name, FNM_PERIOD) == 0; }

bool has_any_shard(const char *folder) {
    DIR *listing = opendir(folder);
    bool found = false;
    for (const struct dirent *entry; listing && !found && (entry = readdir(listing));)
        found = is_weight_file(entry->d_name);
    if (listing) closedir(listing);
    return found;
}

bool weight_files_present(const char *folder) {
    Error unused;
    json_t *map = weight_map_read(folder, &unused), *last = NULL;
    bool present = map || has_any_shard(folder);
    for (void *at = json_object_iter(map); present && at; at = json_object_iter_next(map, at)) {
        json_t *file = json_object_iter_value(at);
        if (!json_is_string(file) || json_equal(file, last)) continue;
        char *path = xasprintf("%s/%s", folder, json_string_value(file));
        present = access(path, F_OK) == 0;
        last = file;
        free(path);
    }
    json_decref(map);
    return present;
}

/* Such as GLM's "model.layers.92." and Qwen's "mtp.", or NULL. */
static char *find_mtp_prefix(json_t *map) {
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *name = json_object_iter_key(at), *mark = strstr(name, ".enorm.weight");
        if (!mark) mark = strstr(name, ".pre_fc_norm_hidden.weight");
        if (mark) return xasprintf("%.*s.", (int)(mark - name), name);
    }
    return NULL;
}

bool weight_map_has_mtp(json_t *map) {
    char *prefix = find_mtp_prefix(map);
    bool found = prefix != NULL;
    free(prefix);
    return found;
}

void weight_map_keep_mtp(json_t *map) {
    char *prefix = find_mtp_prefix(map);
    const char *name;
    json_t *file;
    void *next;
    json_object_foreach_safe(map, next, name, file) {
        if (!prefix || strncmp(name, prefix, strlen(prefix)) != 0 || strstr(name, ".embed_tokens.") ||
            strstr(name, ".shared_head.head."))
            json_object_del(map, name);
    }
    free(prefix);
}
