#include "checkpoint/hub_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/weight_map.h"

/* A path from the environment, or NULL. Unit files and Dockerfiles leave "~" unexpanded. */
static char *path_setting(const char *name) {
    const char *value = getenv(name), *home = getenv("HOME");
    if (!value || !*value) return NULL;
    return home && strncmp(value, "~/", 2) == 0 ? xasprintf("%s%s", home, value + 1) : xstrdup(value);
}

char *hub_home_path(const char *name) {
    static const char *const homes[][2] = {
        {"HF_HOME", ""}, {"XDG_CACHE_HOME", "/huggingface"}, {"HOME", "/.cache/huggingface"}};
    for (size_t i = 0; i < COUNT_OF(homes); i++) {
        char *base = path_setting(homes[i][0]);
        if (!base) continue;
        char *path = xasprintf("%s%s/%s", base, homes[i][1], name);
        free(base);
        return path;
    }
    return xasprintf(".cache/huggingface/%s", name);
}

void hub_cache_init(HubCache *cache, const char *root, const char *model) {
    char *base = root ? xstrdup(root) : path_setting("HF_HUB_CACHE");
    if (!base) base = path_setting("HUGGINGFACE_HUB_CACHE");
    if (!base) base = hub_home_path("hub");
    const char *slash = strchr(model, '/');
    char *name = slash ? xasprintf("models--%.*s--%s", (int)(slash - model), model, slash + 1)
                       : xasprintf("models--%s", model);
    *cache = (HubCache){xasprintf("%s/%s", base, name), xasprintf("%s/.locks/%s", base, name)};
    free(name);
    free(base);
}

void hub_cache_free(HubCache *cache) {
    free(cache->folder);
    free(cache->locks);
}

bool hub_is_commit(const char *text) { return strlen(text) == 40 && strspn(text, "0123456789abcdef") == 40; }

static bool cannot_write(const char *path, Error *error) {
    return error_set(error, "cannot write %s: %s; choose another cache with --download-dir or HF_HOME", path,
                     strerror(errno));
}

static bool make_parents(char *path, Error *error) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        bool made = mkdir(path, 0777) == 0 || errno == EEXIST || cannot_write(path, error);
        *slash = '/';
        if (!made) return false;
    }
    return true;
}

char *hub_cache_snapshot(const HubCache *cache, const char *commit) {
    return xasprintf("%s/snapshots/%s", cache->folder, commit);
}

/* Empty if the revision is unknown. */
static Buffer read_ref(const HubCache *cache, const char *revision) {
    Buffer commit = {0};
    if (hub_is_commit(revision)) {
        buffer_puts(&commit, revision);
        return commit;
    }
    Error ignored;
    char *path = xasprintf("%s/refs/%s", cache->folder, revision);
    if (buffer_read_file(&commit, path, &ignored))
        buffer_truncate(&commit, strcspn(buffer_text(&commit), " \r\n"));
    free(path);
    return commit;
}

char *hub_cache_find(const HubCache *cache, const char *revision) {
    Buffer commit = read_ref(cache, revision);
    char *snapshot = hub_cache_snapshot(cache, buffer_text(&commit));
    bool found = hub_is_commit(buffer_text(&commit)) && access(snapshot, F_OK) == 0;
    buffer_free(&commit);
    if (found) return snapshot;
    free(snapshot);
    return NULL;
}

/* Readers see the old text or the new. `draft_folder` is on the same file system. */
static bool replace_file(char *path, const char *draft_folder, const char *text, Error *error) {
    char *draft = xasprintf("%s/draft-%d.incomplete", draft_folder, (int)getpid());
    bool ok = make_parents(path, error);
    if (ok) {
        int file = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
        ok = (file >= 0 && dprintf(file, "%s", text) > 0 && fdatasync(file) == 0 &&
              rename(draft, path) == 0) ||
             cannot_write(path, error);
        if (file >= 0) close(file);
        if (!ok) unlink(draft);
    }
    free(draft);
    return ok;
}

bool hub_cache_remember(const HubCache *cache, const char *revision, const char *commit, Error *error) {
    Buffer known = read_ref(cache, revision);
    bool same = strcmp(buffer_text(&known), commit) == 0;
    buffer_free(&known);
    if (same) return true; /* so a complete cache may be read-only */

    char *path = xasprintf("%s/refs/%s", cache->folder, revision);
    bool ok = replace_file(path, cache->folder, commit, error);
    free(path);
    return ok;
}

char *hub_cache_blob(const HubCache *cache, const char *etag) {
    return xasprintf("%s/blobs/%s", cache->folder, etag);
}

int hub_cache_lock(const HubCache *cache, const char *etag, Error *error) {
    char *path = xasprintf("%s/%s.lock", cache->locks, etag), *blob = hub_cache_blob(cache, etag);
    int lock = -1;
    if (make_parents(blob, error) && make_parents(path, error)) {
        lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        bool held = lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) == 0;
        if (!held && errno == EWOULDBLOCK) {
            log_info("waiting for another download, which holds %s", path);
            held = flock(lock, LOCK_EX) == 0;
        }
        if (!held) {
            cannot_write(path, error);
            if (lock >= 0) close(lock);
            lock = -1;
        }
    }
    free(blob);
    free(path);
    return lock;
}

bool hub_cache_link(const HubCache *cache, const char *commit, const char *name, const char *etag,
                    Error *error) {
    Buffer target = {0};
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        buffer_puts(&target, "../");
    buffer_printf(&target, "../../blobs/%s", etag);
    char *path = xasprintf("%s/snapshots/%s/%s", cache->folder, commit, name);
    bool ok = make_parents(path, error) &&
              (symlink(target.data, path) == 0 || errno == EEXIST || cannot_write(path, error));
    free(path);
    buffer_free(&target);
    return ok;
}

static bool link_entries(const char *snapshot, const char *commit, const char *folder, Error *error) {
    DIR *listing = opendir(snapshot);
    bool ok = listing || error_set(error, "cannot list %s: %s", snapshot, strerror(errno));
    for (const struct dirent *entry; ok && (entry = readdir(listing));) {
        char *path = xasprintf("%s/%s", folder, entry->d_name);
        char *target = xasprintf("../../snapshots/%s/%s", commit, entry->d_name);
        ok = symlink(target, path) == 0 || errno == EEXIST || cannot_write(path, error);
        free(target);
        free(path);
    }
    if (listing) closedir(listing);
    return ok;
}

char *hub_cache_part(const char *snapshot, const char *part, json_t *weight_map, Error *error) {
    const char *commit = strrchr(snapshot, '/') + 1;
    int root_size = (int)(commit - snapshot - strlen("snapshots/"));
    char *folder = xasprintf("%.*sparts/%s-%s", root_size, snapshot, commit, part);
    char *path = xasprintf("%s/" WEIGHT_INDEX, folder), *map = json_dumps(weight_map, 0);
    char *index = xasprintf("{\"weight_map\": %s}", map);
    /* The index comes first, so that no link takes its place. */
    bool ok = (access(path, F_OK) == 0 || replace_file(path, folder, index, error)) &&
              link_entries(snapshot, commit, folder, error);
    free(index);
    free(map);
    free(path);
    if (ok) return folder;
    free(folder);
    return NULL;
}
