#include "checkpoint/hub.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hub_files.h"
#include "checkpoint/inner_path.h"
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

/* NULL leaves the saved one, if there is any. */
static const char *given_token(const HubOptions *options) {
    if (options->token && *options->token) return options->token;
    return setting("HF_TOKEN") ? setting("HF_TOKEN") : setting("HUGGING_FACE_HUB_TOKEN");
}

/* Leaves `token` empty if there is none. Messages never show it. */
static bool read_token(const HubOptions *options, Buffer *token, Error *error) {
    const char *given = given_token(options);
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
                             given ? "the token of --hf-token or HF_TOKEN" : "the saved Hugging Face token");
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

static json_t *await_listing(const HubRepository *repository, const char *revision, HttpReply *reply,
                             Error *error) {
    for (int waits = 0;; waits++) {
        json_t *listing = fetch_listing(repository, revision, reply, error);
        int seconds = reply->status == HTTP_TOO_MANY_REQUESTS ? hub_plan_wait(repository, reply, waits) : 0;
        if (!seconds) return listing;
        sleep((unsigned)seconds);
    }
}

/* The revision's snapshot if it has what `options` asks for, else NULL. */
static char *find_usable(const HubCache *cache, const char *revision, const HubOptions *options) {
    char *snapshot = hub_cache_find(cache, revision);
    if (!snapshot || options->skip_weights ||
        (options->only_mtp ? has_any_shard : weight_files_present)(snapshot))
        return snapshot;
    free(snapshot);
    return NULL;
}

static bool is_whole_and_sharded(const char *snapshot) {
    char *index = xasprintf("%s/" WEIGHT_INDEX, snapshot);
    bool sharded = access(index, F_OK) == 0;
    free(index);
    return sharded && weight_files_present(snapshot);
}

/* Offline, a revision means the commit that was last remembered, so one with weights does not give way to one
 * of which only the small files were fetched. */
static bool would_lose_weights(const char *cached, const char *snapshot) {
    return cached && has_any_shard(cached) && !weight_files_present(snapshot);
}

/* Sets `snapshot`, unless it fails. The revision moves last, so that an interrupted update leaves the older
 * snapshot in use offline. */
static HubOutcome update(const HubRepository *repository, const json_t *listing, const char *revision,
                         const HubOptions *options, const char *cached, char **snapshot, Error *error) {
    const char *commit = json_string_value(json_object_get(listing, "sha"));
    HubOutcome outcome = hub_fetch_files(repository, listing, commit, options, error);
    if (outcome != HUB_DONE) return outcome;
    *snapshot = hub_cache_snapshot(repository->cache, commit);
    if ((options->skip_weights && would_lose_weights(cached, *snapshot)) ||
        hub_cache_remember(repository->cache, revision, commit, error))
        return HUB_DONE;
    free(*snapshot);
    *snapshot = NULL;
    return HUB_FAILED;
}

/* `hf auth login` may save a token that expires, and that only the Python client renews. The hub then refuses
 * even a public model, so the listing is tried again without it. */
static json_t *list_revision(const HubRepository *repository, bool no_token_given, const char *revision,
                             HttpReply *reply, Error *error) {
    json_t *listing = await_listing(repository, revision, reply, error);
    if (listing || reply->status != HTTP_UNAUTHORIZED || !no_token_given ||
        !http_forget_token(repository->http))
        return listing;
    listing = await_listing(repository, revision, reply, error);
    if (listing)
        log_warning(
            "The hub refuses the saved token, so nibble goes on without it; `hf auth login` renews it");
    return listing;
}

static char *synchronize(HubRepository *repository, const char *revision, const HubOptions *options,
                         Error *error) {
    char *cached = find_usable(repository->cache, revision, options), *snapshot = NULL;
    /* To move the revision for one layer's sake would leave the whole model unusable offline. */
    if (cached && options->only_mtp && !options->skip_weights && is_whole_and_sharded(cached)) return cached;
    repository->patient = !cached;
    HttpReply reply;
    json_t *listing = list_revision(repository, !given_token(options), revision, &reply, error);
    HubOutcome outcome =
        listing ? update(repository, listing, revision, options, cached, &snapshot, error) : HUB_REFUSED;
    if (outcome == HUB_REFUSED && cached) {
        log_warning("%s: %s; using the cached copy", repository->model, error->message);
        snapshot = xstrdup(cached);
    } else if (!listing && http_is_transient(&reply) && reply.status != HTTP_TOO_MANY_REQUESTS) {
        error_prepend(error, "not a folder, not in the cache, and the hub cannot be reached");
    }
    json_decref(listing);
    free(cached);
    return snapshot;
}

static char *resolve_online(const HubOptions *options, const char *revision, const HubCache *cache,
                            Error *error) {
    char *endpoint = xstrdup(setting("HF_ENDPOINT") ? setting("HF_ENDPOINT") : "https://huggingface.co");
    for (size_t size = strlen(endpoint); size > 0 && endpoint[size - 1] == '/';) endpoint[--size] = '\0';
    Buffer token = {0};
    Http *http = read_token(options, &token, error) ? http_open(token.size ? token.data : NULL, error) : NULL;
    const char *advice = given_token(options)
                             ? "check that the token (--hf-token or HF_TOKEN) is valid and may read it"
                         : token.size ? "check that the saved token is valid and may read it; `hf auth "
                                        "login` renews one that has expired"
                                      : "set HF_TOKEN to a token that may read it";
    HubRepository repository = {endpoint, options->model, http, cache, .token_advice = advice};
    char *folder = http ? synchronize(&repository, revision, options, error) : NULL;
    http_close(http);
    buffer_free(&token);
    free(endpoint);
    return folder;
}

static char *resolve_id(const HubOptions *options, Error *error) {
    const char *revision = options->revision ? options->revision : "main";
    if (!is_inner_path(revision)) {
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
    return folder && options->only_mtp && !options->skip_weights ? hub_narrow_to_mtp(folder, error) : folder;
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

/* A folder with nothing else to load, a file, or llama.cpp's way to name one in a repository. */
static bool is_gguf(const char *model) {
    DIR *folder = opendir(model);
    if (!folder) return fnmatch("@(*.gguf|*-gguf:*)", model, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
    bool has_gguf = false;
    for (const struct dirent *entry; (entry = readdir(folder));)
        has_gguf |= fnmatch("*.gguf", entry->d_name, FNM_CASEFOLD) == 0;
    bool has_other = faccessat(dirfd(folder), "config.json", F_OK, 0) == 0 ||
                     faccessat(dirfd(folder), "tokenizer.json", F_OK, 0) == 0;
    closedir(folder);
    return has_gguf && !has_other;
}

char *hub_resolve(const HubOptions *options, Error *error) {
    struct stat status;
    bool exists = stat(options->model, &status) == 0;
    char *folder = NULL;
    if (is_gguf(options->model))
        error_format(error, "GGUF is not supported; name a checkpoint of .safetensors files, such as the "
                            "model's GPTQ, AWQ or FP8 version");
    else if (exists && S_ISDIR(status.st_mode))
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
