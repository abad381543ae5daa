#include "checkpoint/hub_download.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/pool.h"
#include "checkpoint/inner_path.h"

enum { CONNECTIONS = 8, ATTEMPTS = 3, MOST_WAITS = 5 };
enum { LONGEST_WAIT_SECONDS = 600 }; /* the hub's windows last 300 */

typedef struct Download Download;

typedef struct {
    Download *download;
    const char *name;
    char *url;
    char etag[256];
    int64_t size, have;
    int partial;   /* the descriptor of the incomplete blob */
    bool replying; /* the current request has delivered bytes */
    bool fatal;    /* trying again would not help */
    bool refused;  /* it was given up after an error status */
    int waits;     /* for rate limits, since the last new byte */
} File;

struct Download {
    const HubRepository *repository;
    const char *commit;
    File *files;
    pthread_mutex_t mutex; /* for the rest */
    Progress progress;
    int64_t done_bytes;
    bool failed, refused;
    Error *error; /* the first failure */
};

bool hub_explain(const HubRepository *repository, const HttpReply *reply, Error *error) {
    const char *access = repository->token_advice;
    if (reply->status == HTTP_TOO_MANY_REQUESTS)
        return error_set(error,
                         "%s limits the rate of requests (HTTP status 429); try again later, with HF_TOKEN "
                         "set for a higher limit",
                         repository->endpoint);
    if (strcmp(reply->error_code, "GatedRepo") == 0)
        return error_set(error, "the model is gated: accept its terms at %s/%s and %s", repository->endpoint,
                         repository->model, access);
    if (strcmp(reply->error_code, "RevisionNotFound") == 0)
        return error_set(error, "%s has no such branch, tag or commit; check --revision",
                         repository->endpoint);
    if (strcmp(reply->error_code, "EntryNotFound") == 0)
        return error_set(error, "the repository lacks this file, so the checkpoint is incomplete");
    if (reply->status == 401 || reply->status == 403 || reply->status == 404)
        return error_set(error,
                         "not a folder, and %s shows no such model (HTTP status %ld); check the spelling, or "
                         "if it is private, %s",
                         repository->endpoint, reply->status, access);
    return error_wrap(error, "%s", repository->endpoint);
}

int hub_plan_wait(const HubRepository *repository, const HttpReply *reply, int waits) {
    if (!repository->patient || waits == MOST_WAITS || reply->wait_seconds > LONGEST_WAIT_SECONDS) return 0;
    int seconds = reply->wait_seconds ? reply->wait_seconds + 1 : 1 << waits; /* the hub rounds down */
    log_warning("%s limits the rate of requests; waiting %d s", repository->endpoint, seconds);
    return seconds;
}

static bool has_failed(Download *download) {
    pthread_mutex_lock(&download->mutex);
    bool failed = download->failed;
    pthread_mutex_unlock(&download->mutex);
    return failed;
}

static void fail(const File *file, const Error *error) {
    Download *download = file->download;
    pthread_mutex_lock(&download->mutex);
    if (!download->failed) {
        error_format(download->error, "%s: %s", file->name, error->message);
        download->refused = file->refused;
    }
    download->failed = true;
    pthread_mutex_unlock(&download->mutex);
}

static void set_progress(File *file, int64_t have) {
    Download *download = file->download;
    pthread_mutex_lock(&download->mutex);
    download->done_bytes += have - file->have;
    progress_show(&download->progress, (uint64_t)download->done_bytes);
    pthread_mutex_unlock(&download->mutex);
    file->have = have;
}

/* Counts a failed request, and pauses if another is worth making. */
static bool try_again(File *file, const HttpReply *reply, int *failures) {
    int seconds = 0;
    if (reply->status == HTTP_TOO_MANY_REQUESTS)
        seconds = hub_plan_wait(file->download->repository, reply, file->waits++);
    else if (!file->fatal && http_is_transient(reply) && ++*failures < ATTEMPTS)
        seconds = *failures;
    file->refused = !seconds && reply->status >= 400;
    for (int left = seconds; left > 0 && !has_failed(file->download); left--) sleep(1);
    return seconds && !has_failed(file->download);
}

/* Learns the size and the blob's name. */
static bool describe(File *file, Error *error) {
    const HubRepository *repository = file->download->repository;
    HttpReply reply;
    for (int failures = 0; !http_head(repository->http, file->url, &reply, error);)
        if (!try_again(file, &reply, &failures)) return hub_explain(repository, &reply, error);
    if (reply.size < 0 || !is_inner_path(reply.etag) || strchr(reply.etag, '/'))
        return error_set(error, "%s gave no usable ETag and size; check HF_ENDPOINT and any proxy",
                         repository->endpoint);
    file->size = reply.size;
    memcpy(file->etag, reply.etag, sizeof file->etag);
    return true;
}

static bool cannot_save(File *file, Error *error) {
    file->fatal = true;
    return error_set(error, "cannot save it in %s: %s; make room there, or use --download-dir",
                     file->download->repository->cache->folder, strerror(errno));
}

static bool start_over(File *file, Error *error) {
    set_progress(file, 0);
    return ftruncate(file->partial, 0) == 0 || cannot_save(file, error);
}

static bool save(void *context, const HttpReply *reply, const char *bytes, size_t size, Error *error) {
    File *file = context;
    if (has_failed(file->download)) return error_set(error, "another file failed");
    if (!file->replying && reply->status != 206 && !start_over(file, error)) return false; /* no ranges */
    file->replying = true;
    if ((int64_t)size > file->size - file->have) {
        file->fatal = true;
        return start_over(file, error) &&
               error_set(error, "more than the announced %lld bytes came", (long long)file->size);
    }
    while (size > 0) {
        ssize_t written = write(file->partial, bytes, size);
        if (written < 0) return cannot_save(file, error);
        bytes += written;
        size -= (size_t)written;
        set_progress(file, file->have + written);
    }
    return true;
}

static bool fill(File *file, Error *error) {
    const HubRepository *repository = file->download->repository;
    int64_t furthest = file->have;
    for (int failures = 0; file->have < file->size;) {
        HttpReply reply;
        file->replying = false;
        if (http_get(repository->http, file->url, file->have, save, file, &reply, error))
            error_format(error, "the reply ended early");
        if (file->have > furthest && !file->fatal) {
            furthest = file->have;
            failures = file->waits = 0;
        } else if (!try_again(file, &reply, &failures)) {
            if (file->fatal) return false;
            if (!http_is_transient(&reply) || reply.status == HTTP_TOO_MANY_REQUESTS)
                return hub_explain(repository, &reply, error);
            return error_wrap(error, "stopped at byte %lld of %lld; start again to resume",
                              (long long)file->have, (long long)file->size);
        }
    }
    return true;
}

/* A large file's ETag is its SHA-256. */
static bool has_its_checksum(const File *file) {
    enum { BLOCK_BYTES = 1 << 20, HASH_BYTES = 32 };
    uint8_t *block = xmalloc(BLOCK_BYTES), hash[HASH_BYTES];
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    CHECK(digest && EVP_DigestInit(digest, EVP_sha256()));
    ssize_t count;
    for (off_t at = 0; (count = pread(file->partial, block, BLOCK_BYTES, at)) > 0; at += count)
        CHECK(EVP_DigestUpdate(digest, block, (size_t)count));
    CHECK(EVP_DigestFinal(digest, hash, NULL));
    EVP_MD_CTX_free(digest);
    free(block);
    char text[2 * HASH_BYTES + 1];
    for (size_t i = 0; i < HASH_BYTES; i++) snprintf(text + 2 * i, 3, "%02x", hash[i]);
    return strcmp(text, file->etag) == 0;
}

/* What an earlier process left may have holes, after a power cut or from a client that writes out of order.
 * So it counts only if the whole file then has its checksum. */
static bool resume(File *file, Error *error) {
    set_progress(file, lseek(file->partial, 0, SEEK_END));
    if (file->have > 0 && file->have <= file->size) {
        if (!fill(file, error)) return false;
        if (has_its_checksum(file)) return true;
        log_warning("%s: cannot verify the part from an earlier download; starting again", file->name);
    }
    return start_over(file, error) && fill(file, error);
}

/* With the blob's lock held. */
static bool make_blob(File *file, Error *error) {
    char *blob = hub_cache_blob(file->download->repository->cache, file->etag);
    char *partial = xasprintf("%s.incomplete", blob);
    bool ok = true;
    if (access(blob, F_OK) == 0) {
        set_progress(file, file->size);
    } else if ((file->partial = open(partial, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) < 0) {
        ok = cannot_save(file, error);
    } else {
        ok = resume(file, error) &&
             ((fdatasync(file->partial) == 0 && rename(partial, blob) == 0) || cannot_save(file, error));
        close(file->partial);
    }
    free(partial);
    free(blob);
    return ok;
}

static void describe_task(void *context, int index, int worker) {
    (void)worker;
    Download *download = context;
    Error error;
    if (!has_failed(download) && !describe(&download->files[index], &error))
        fail(&download->files[index], &error);
}

static void fetch_task(void *context, int index, int worker) {
    (void)worker;
    Download *download = context;
    if (has_failed(download)) return;
    File *file = &download->files[index];
    const HubCache *cache = download->repository->cache;
    Error error;
    int lock = hub_cache_lock(cache, file->etag, &error);
    if (lock < 0 || !make_blob(file, &error) ||
        !hub_cache_link(cache, download->commit, file->name, file->etag, &error))
        fail(file, &error);
    if (lock >= 0) close(lock);
}

/* Fills download->files and returns their count. */
static int list_missing(Download *download, json_t *names) {
    const HubRepository *repository = download->repository;
    char *snapshot = hub_cache_snapshot(repository->cache, download->commit);
    int count = 0;
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        const char *name = json_object_iter_key(at);
        char *path = xasprintf("%s/%s", snapshot, name), *escaped = http_escape(name, "/");
        if (access(path, F_OK) != 0)
            download->files[count++] = (File){.download = download,
                                              .name = name,
                                              .url = xasprintf("%s/%s/resolve/%s/%s", repository->endpoint,
                                                               repository->model, download->commit, escaped)};
        free(escaped);
        free(path);
    }
    free(snapshot);
    return count;
}

HubOutcome hub_download(const HubRepository *repository, const char *commit, json_t *names, Error *error) {
    Download download = {.repository = repository,
                         .commit = commit,
                         .files = xcalloc(json_object_size(names) + 1, sizeof(File)),
                         .mutex = PTHREAD_MUTEX_INITIALIZER,
                         .progress = {.label = "downloading"},
                         .error = error};
    int count = list_missing(&download, names);
    if (count > 0) {
        Pool *pool = pool_open(MIN(count, CONNECTIONS));
        pool_run(pool, count, describe_task, &download);
        for (int i = 0; i < count; i++) download.progress.total_bytes += (uint64_t)download.files[i].size;
        if (!download.failed)
            log_info("downloading %d file%s of %s (%.1f MB) to %s", count, count == 1 ? "" : "s",
                     repository->model, (double)download.progress.total_bytes / 1e6,
                     repository->cache->folder);
        pool_run(pool, count, fetch_task, &download);
        progress_end(&download.progress);
        pool_close(pool);
    }
    for (int i = 0; i < count; i++) free(download.files[i].url);
    free(download.files);
    return !download.failed ? HUB_DONE : download.refused ? HUB_REFUSED : HUB_FAILED;
}
