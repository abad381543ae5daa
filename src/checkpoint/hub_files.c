#include "checkpoint/hub_files.h"

#include <dirent.h>
#include <fnmatch.h>

#include "base/memory.h"
#include "checkpoint/inner_path.h"
#include "checkpoint/weight_map.h"

/* Only a file's name can tell, before it is fetched, that it holds a layer which the index leaves out. */
#define MTP_FILES "*[Mm][Tt][Pp]*.safetensors"
#define NO_MTP WEIGHT_INDEX " names no MTP layer; use a checkpoint that has it, such as the original"

/* Adds the listed files that match as keys of `names`, and says whether there were any. */
static bool add_matching(json_t *names, const json_t *listing, const char *pattern) {
    const json_t *siblings = json_object_get(listing, "siblings");
    bool any = false;
    for (size_t i = 0; i < json_array_size(siblings); i++) {
        const char *name = json_string_value(json_object_get(json_array_get(siblings, i), "rfilename"));
        if (!name || fnmatch(pattern, name, FNM_PATHNAME | FNM_PERIOD) != 0) continue;
        json_object_set_new(names, name, json_null());
        any = true;
    }
    return any;
}

/* Only the shards that the index names: some repositories hold a second copy of the weights. */
static bool add_shards(json_t *names, const json_t *listing, const char *snapshot, bool only_mtp,
                       Error *error) {
    json_t *map = weight_map_read(snapshot, error);
    if (!map) return false;
    bool has_mtp = weight_map_has_mtp(map) || add_matching(names, listing, MTP_FILES);
    bool ok = has_mtp || !only_mtp || error_set(error, NO_MTP);
    if (only_mtp) weight_map_keep_mtp(map);
    for (void *at = json_object_iter(map); ok && at; at = json_object_iter_next(map, at)) {
        const char *name = json_string_value(json_object_iter_value(at));
        ok = (name && is_inner_path(name)) ||
             error_set(error, "%s/" WEIGHT_INDEX ": the entry of %s is not a file of the repository",
                       snapshot, json_object_iter_key(at));
        if (ok) json_object_set_new(names, name, json_null());
    }
    json_decref(map);
    return ok;
}

static bool add_small_files(json_t *names, const json_t *listing, Error *error) {
    static const char *const patterns[] = {
        "*config.json",      "tokenizer.json",  "special_tokens_map.json",
        "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja"};
    for (size_t i = 0; i < COUNT_OF(patterns); i++) add_matching(names, listing, patterns[i]);
    return json_object_size(names) ||
           error_set(error, "the repository has neither config.json nor tokenizer.json; name one that "
                            "holds a checkpoint for transformers (GGUF files are not read)");
}

static bool add_unindexed_weights(json_t *names, const json_t *listing, Error *error) {
    bool single = add_matching(names, listing, "model.safetensors");
    return add_matching(names, listing, single ? MTP_FILES : "*.safetensors") || single ||
           error_set(error, "the repository has no .safetensors files, the only kind of weights that is "
                            "read; look for another upload, or another branch with --revision");
}

HubOutcome hub_fetch_files(const HubRepository *repository, const json_t *listing, const char *commit,
                           const HubOptions *options, Error *error) {
    json_t *names = json_object();
    bool ok = add_small_files(names, listing, error);
    bool sharded = !options->skip_weights && add_matching(names, listing, WEIGHT_INDEX);
    ok = ok && (options->skip_weights || sharded || add_unindexed_weights(names, listing, error));
    HubOutcome outcome = ok ? hub_download(repository, commit, names, error) : HUB_FAILED;
    if (outcome == HUB_DONE && sharded) {
        char *snapshot = hub_cache_snapshot(repository->cache, commit);
        ok = add_shards(names, listing, snapshot, options->only_mtp, error);
        outcome = ok ? hub_download(repository, commit, names, error) : HUB_FAILED;
        free(snapshot);
    }
    json_decref(names);
    return outcome;
}

/* Their tensors' names are unknown, so each file is entered under its own, which makes it a shard. */
static void add_mtp_files(json_t *map, const char *snapshot) {
    DIR *listing = opendir(snapshot);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (fnmatch(MTP_FILES, entry->d_name, FNM_PERIOD) == 0)
            json_object_set_new(map, entry->d_name, json_string(entry->d_name));
    if (listing) closedir(listing);
}

char *hub_narrow_to_mtp(char *snapshot, Error *error) {
    json_t *map = weight_map_read(snapshot, error);
    if (!map) return snapshot; /* not sharded */
    weight_map_keep_mtp(map);
    if (!json_object_size(map)) add_mtp_files(map, snapshot);
    bool ok = json_object_size(map) || error_set(error, NO_MTP);
    char *folder = ok ? hub_cache_part(snapshot, "mtp", map, error) : NULL;
    json_decref(map);
    free(snapshot);
    return folder;
}
