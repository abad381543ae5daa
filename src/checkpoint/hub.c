#include "checkpoint/hub.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hub_download.h"
#include "checkpoint/weight_map.h"

enum { MAX_LISTING_BYTES = 64 << 20 };

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_on(const char *name) {
    const char *value = setting(name);
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "on") == 0);
}

/* NAME or OWNER/NAME, by the hub's rules. "--" is the cache's separator. */
static bool is_model_id(const char *text) {
    if (strchr(text, '/') != strrchr(text, '/') || strstr(text, "--") || strstr(text, "..")) return false;
    for (const char *at = text; *at; at++) {
        bool inner = at != text && at[-1] != '/' && at[1] && at[1] != '/';
        if (!isalnum((unsigned char)*at) && *at != '_' && !(strchr("-.", *at) && inner) &&
            !(*at == '/' && at != text && at[1]))
            return false;
    }
    return *text && strlen(text) <= 200;
}

/* Leaves `token` empty if there is none. Messages never show it. */
static bool read_token(const HubOptions *options, Buffer *token, Error *error) {
    bool by_flag = options->token && *options->token;
    const char *given = by_flag               ? options->token
                        : setting("HF_TOKEN") ? setting("HF_TOKEN")
                                              : setting("HUGGING_FACE_HUB_TOKEN");
    if (given) {
        buffer_puts(token, given);
    } else {
        char *path = setting("HF_TOKEN_PATH") ? xstrdup(setting("HF_TOKEN_PATH")) : hub_home_path("token");
        if (!json_read_source(token, path, error)) buffer_free(token);
        free(path);
    }
    if (token->size == 0) return true;
    buffer_consume(token, strspn(token->data, " \t\r\n"));
    while (token->size > 0 && isspace((unsigned char)token->data[token->size - 1]))
        buffer_truncate(token, token->size - 1);
    for (size_t i = 0; i < token->size; i++)
        if (!isgraph((unsigned char)token->data[i]))
            return error_set(error, "%s holds a space or a character outside ASCII; copy the token again",
                             by_flag ? "--hf-token"
                             : given ? "HF_TOKEN"
                                     : "the saved Hugging Face token");
    return true;
}

static bool collect(void *context, const HttpReply *reply, const char *bytes, size_t size, Error *error) {
    (void)reply;
    Buffer *body = context;
    buffer_append(body, bytes, size);
    return body->size <= MAX_LISTING_BYTES || error_set(error, "the list of files is over 64 MiB");
}

/* The hub's record of a revision: its commit in "sha", and its files in "siblings". */
static json_t *fetch_listing(const HubRepository *repository, const char *revision, HttpReply *reply,
                             Error *error) {
    char *escaped = http_escape(revision, "");
    char *url = xasprintf("%s/api/models/%s/revision/%s", repository->endpoint, repository->model, escaped);
    Buffer body = {0};
    json_t *listing = NULL;
    if (http_get(repository->http, url, 0, collect, &body, reply, error) ||
        hub_explain(repository, reply, error)) {
        listing = json_read_text(buffer_text(&body), body.size, error);
        const char *commit = json_string_value(json_object_get(listing, "sha"));
        if (!commit || !hub_is_commit(commit) || !json_is_array(json_object_get(listing, "siblings"))) {
            error_format(error, "%s is not a model's record; check HF_ENDPOINT and any proxy", url);
            json_decref(listing);
            listing = NULL;
        }
    }
    buffer_free(&body);
    free(url);
    free(escaped);
    return listing;
}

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
static bool add_shards(json_t *names, const char *snapshot, bool only_mtp, Error *error) {
    json_t *map = weight_map_read(snapshot, error);
    bool ok = map && (!only_mtp || weight_map_keep_mtp(map, error));
    for (void *at = json_object_iter(map); ok && at; at = json_object_iter_next(map, at)) {
        const char *name = json_string_value(json_object_iter_value(at));
        ok = (name && hub_is_inner_path(name)) ||
             error_set(error, "%s/" WEIGHT_INDEX ": the entry of %s is not a file of the repository",
                       snapshot, json_object_iter_key(at));
        if (ok) json_object_set_new(names, name, json_null());
    }
    json_decref(map);
    return ok;
}

static bool fetch_files(const HubRepository *repository, const json_t *listing, const char *commit,
                        const HubOptions *options, Error *error) {
    static const char *const patterns[] = {
        "*config.json",      "tokenizer.json",  "special_tokens_map.json",
        "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja"};
    json_t *names = json_object();
    bool ok = true, sharded = false;
    for (size_t i = 0; i < COUNT_OF(patterns); i++) add_matching(names, listing, patterns[i]);
    if (json_object_size(names) == 0)
        ok = error_set(error, "the repository has neither config.json nor tokenizer.json; name one that "
                              "holds a checkpoint for transformers (GGUF files are not read)");
    if (ok && !options->skip_weights) {
        sharded = add_matching(names, listing, WEIGHT_INDEX);
        ok = sharded || add_matching(names, listing, "model.safetensors") ||
             add_matching(names, listing, "*.safetensors") ||
             error_set(error, "the repository has no .safetensors files, the only kind of weights that is "
                              "read; look for another upload, or another branch with --revision");
    }
    ok = ok && hub_download(repository, commit, names, error);
    if (ok && sharded) {
        char *snapshot = hub_cache_snapshot(repository->cache, commit);
        ok = add_shards(names, snapshot, options->only_mtp, error) &&
             hub_download(repository, commit, names, error);
        free(snapshot);
    }
    json_decref(names);
    return ok;
}

static char *synchronize(const HubRepository *repository, const char *revision, const HubOptions *options,
                         Error *error) {
    HttpReply reply;
    json_t *listing = fetch_listing(repository, revision, &reply, error);
    if (!listing) {
        char *cached = hub_cache_find(repository->cache, revision);
        if (cached)
            log_warning("%s: %s; using the cached copy", repository->model, error->message);
        else if (http_is_transient(&reply))
            error_prepend(error, "not a folder, not in the cache, and the hub cannot be reached");
        return cached;
    }
    /* The revision moves last, so that an interrupted update leaves the older snapshot in use offline. */
    const char *commit = json_string_value(json_object_get(listing, "sha"));
    bool ok = fetch_files(repository, listing, commit, options, error) &&
              hub_cache_remember(repository->cache, revision, commit, error);
    char *snapshot = ok ? hub_cache_snapshot(repository->cache, commit) : NULL;
    json_decref(listing);
    return snapshot;
}

static char *resolve_online(const HubOptions *options, const char *revision, const HubCache *cache,
                            Error *error) {
    char *endpoint = xstrdup(setting("HF_ENDPOINT") ? setting("HF_ENDPOINT") : "https://huggingface.co");
    for (size_t size = strlen(endpoint); size > 0 && endpoint[size - 1] == '/';) endpoint[--size] = '\0';
    Buffer token = {0};
    Http *http = read_token(options, &token, error) ? http_open(token.size ? token.data : NULL, error) : NULL;
    HubRepository repository = {endpoint, options->model, http, cache, token.size > 0};
    char *folder = http ? synchronize(&repository, revision, options, error) : NULL;
    http_close(http);
    buffer_free(&token);
    free(endpoint);
    return folder;
}

/* A snapshot whose index names files that were not fetched is no checkpoint, so the layer gets a folder of
 * its own. Takes `snapshot`. */
static char *narrow_to_mtp(char *snapshot, Error *error) {
    json_t *map = weight_map_read(snapshot, error);
    if (!map) return snapshot; /* not sharded */
    char *folder = weight_map_keep_mtp(map, error) ? hub_cache_part(snapshot, "mtp", map, error) : NULL;
    json_decref(map);
    free(snapshot);
    return folder;
}

static char *resolve_id(const HubOptions *options, Error *error) {
    const char *revision = options->revision ? options->revision : "main";
    if (!hub_is_inner_path(revision)) {
        error_format(error, "the revision \"%s\" is not a branch, tag or commit", revision);
        return NULL;
    }
    HubCache cache;
    hub_cache_init(&cache, options->download_dir, options->model);
    const char *offline = is_on("HF_HUB_OFFLINE")         ? "HF_HUB_OFFLINE"
                          : is_on("TRANSFORMERS_OFFLINE") ? "TRANSFORMERS_OFFLINE"
                                                          : NULL;
    char *folder =
        offline ? hub_cache_find(&cache, revision) : resolve_online(options, revision, &cache, error);
    if (!folder && offline)
        error_format(error, "not a folder, and revision %s is not in %s; unset %s to download it", revision,
                     cache.folder, offline);
    hub_cache_free(&cache);
    return folder && options->only_mtp && !options->skip_weights ? narrow_to_mtp(folder, error) : folder;
}

/* People name a model's folder in the cache, where they mean its snapshot. */
static char *resolve_folder(const HubOptions *options, Error *error) {
    char *config = xasprintf("%s/config.json", options->model),
         *snapshots = xasprintf("%s/snapshots", options->model);
    bool is_cache = access(config, F_OK) != 0 && access(snapshots, F_OK) == 0;
    const char *revision = options->revision ? options->revision : "main";
    char *folder = is_cache ? hub_cache_find(&(HubCache){.folder = (char *)options->model}, revision)
                            : xstrdup(options->model);
    if (!folder)
        error_format(error, "this folder of the cache has no revision %s; name one of the folders in %s",
                     revision, snapshots);
    free(config);
    free(snapshots);
    return folder;
}

char *hub_resolve(const HubOptions *options, Error *error) {
    struct stat status;
    bool exists = stat(options->model, &status) == 0;
    char *folder = NULL;
    if (exists && S_ISDIR(status.st_mode))
        folder = resolve_folder(options, error);
    else if (exists)
        error_format(error, "this is a file; name the folder that holds config.json and the .safetensors");
    else if (!is_model_id(options->model))
        error_format(error, "neither a folder (%s) nor a Hugging Face id such as Qwen/Qwen3-8B",
                     strerror(errno));
    else
        folder = resolve_id(options, error);
    if (!folder) error_prepend(error, "%s", options->model);
    return folder;
}
