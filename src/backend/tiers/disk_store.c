/* Nothing is synced, and a page and its record are written apart. The checksums make up for both. */
#include "backend/tiers/disk_store.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

enum { FORMAT_VERSION = 1 };
enum { RUN_RECORDS = 64 }; /* the index is read and written in runs of so many */
enum { WARNING_SECONDS = 600 };

typedef struct {
    char magic[8];
    uint32_t version, page_blocks;
    Identity identity;
    uint64_t secret;
    uint64_t check;
} Header;

typedef struct {
    StoredPage stored;
    uint64_t page_checksum;
    uint64_t check;
} Record;

_Static_assert(sizeof(Header) == 48 && sizeof(Record) == 48 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "these are the stored format");

struct DiskStore {
    DiskOptions options;
    DiskFolder folder;
    Header header;
    StoredPage *pages;
    bool header_changed, *run_changed;
    double write_warned_at;

    pthread_mutex_t lock; /* of what readers share with the writer */
    uint64_t *checksums;
    double read_warned_at;
};

/* A full disk or a damaged file fails for every page. */
static bool is_time_to_warn(double *warned_at) {
    double now = clock_seconds();
    if (*warned_at > 0 && now - *warned_at < WARNING_SECONDS) return false;
    *warned_at = now;
    return true;
}

static bool fail_to_write(DiskStore *store, const char *cause) {
    if (is_time_to_warn(&store->write_warned_at))
        log_warning("Cannot write to --kv-cache-dir %s: %s. Requests go on, with fewer pages on disk",
                    store->options.path, cause);
    return false;
}

static bool write_at(DiskStore *store, int fd, const void *data, size_t bytes, off_t offset) {
    ssize_t written = pwrite(fd, data, bytes, offset);
    return written == (ssize_t)bytes || fail_to_write(store, strerror(written < 0 ? errno : ENOSPC));
}

static Header header_with(const DiskOptions *options, uint64_t secret) {
    Header header = {.magic = {'n', 'i', 'b', 'b', 'l', 'e', 'k', 'v'},
                     .version = FORMAT_VERSION,
                     .page_blocks = (uint32_t)(options->page_bytes / DISK_BLOCK_BYTES),
                     .identity = options->identity,
                     .secret = secret};
    header.check = XXH3_64bits(&header, offsetof(Header, check));
    return header;
}

static uint64_t record_check(const Record *record, int page) {
    return XXH3_64bits_withSeed(record, offsetof(Record, check), (uint64_t)page);
}

static uint64_t page_checksum(const DiskStore *store, PageKey key, const void *data, size_t bytes) {
    struct {
        Identity identity;
        PageKey key;
        uint64_t data;
    } parts = {store->options.identity, key, XXH3_64bits(data, bytes)};
    return XXH3_64bits(&parts, sizeof parts);
}

static off_t record_offset(int page) { return (off_t)(sizeof(Header) + page * sizeof(Record)); }

static off_t page_offset(const DiskStore *store, int page) {
    return (off_t)(page * store->options.page_bytes);
}

static off_t file_size(int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 ? status.st_size : 0;
}

static bool cut_file(DiskStore *store, int fd, off_t size) {
    return file_size(fd) <= size || ftruncate(fd, size) == 0 || fail_to_write(store, strerror(errno));
}

static bool keep_pages(DiskStore *store, int pages) {
    bool ok = cut_file(store, store->folder.index_fd, record_offset(pages));
    return cut_file(store, store->folder.pages_fd, page_offset(store, pages)) && ok;
}

static void read_records(DiskStore *store) {
    int count = store->options.pages;
    off_t size = file_size(store->folder.pages_fd);
    for (int first = 0; first < count; first += RUN_RECORDS) {
        Record records[RUN_RECORDS];
        ssize_t bytes = pread(store->folder.index_fd, records, sizeof records, record_offset(first));
        if (bytes <= 0) return;
        for (int i = 0; i < (int)((size_t)bytes / sizeof(Record)) && first + i < count; i++) {
            int page = first + i;
            if (records[i].check != record_check(&records[i], page) || page_offset(store, page) >= size)
                continue;
            store->pages[page] = records[i].stored;
            store->checksums[page] = records[i].page_checksum;
        }
    }
}

static bool read_header(DiskStore *store) {
    Header found = {0};
    ssize_t bytes = pread(store->folder.index_fd, &found, sizeof found, 0);
    store->header = header_with(&store->options, found.secret);
    if (bytes == sizeof found && memcmp(&found, &store->header, sizeof found) == 0) return true;
    if (bytes)
        log_warning("The index in --kv-cache-dir %s is damaged, or not of version %d; starting it anew",
                    store->options.path, FORMAT_VERSION);
    return false;
}

static void start_anew(DiskStore *store) {
    uint64_t secret;
    CHECK(getrandom(&secret, sizeof secret, 0) == sizeof secret);
    store->header = header_with(&store->options, secret);
    store->header_changed = true;
    (void)keep_pages(store, 0);
    disk_store_flush(store);
}

DiskStore *disk_store_open(const DiskOptions *options, Error *error) {
    DiskFolder folder;
    if (!disk_folder_open(&folder, options->path, options->identity, error)) {
        disk_folder_close(&folder);
        return NULL;
    }
    (void)signal(SIGXFSZ, SIG_IGN); /* so that `ulimit -f` is one more full disk */

    /* Cached copies would only push other files out. A file system that refuses this works as well. */
    (void)fcntl(folder.pages_fd, F_SETFL, O_DIRECT);

    DiskStore *store = xmalloc(sizeof *store);
    *store = (DiskStore){.options = *options,
                         .folder = folder,
                         .pages = xcalloc(options->pages, sizeof(StoredPage)),
                         .run_changed = xcalloc(CEIL_DIV(options->pages, RUN_RECORDS), sizeof(bool)),
                         .checksums = xcalloc(options->pages, sizeof(uint64_t))};
    pthread_mutex_init(&store->lock, NULL);
    if (read_header(store)) {
        (void)keep_pages(store, options->pages);
        read_records(store);
    } else {
        start_anew(store);
    }
    return store;
}

void disk_store_close(DiskStore *store) {
    if (!store) return;
    disk_store_flush(store);
    disk_folder_close(&store->folder);
    pthread_mutex_destroy(&store->lock);
    free(store->pages);
    free(store->run_changed);
    free(store->checksums);
    free(store);
}

const StoredPage *disk_store_pages(const DiskStore *store) { return store->pages; }

uint64_t disk_store_secret(const DiskStore *store) { return store->header.secret; }

bool disk_store_read(DiskStore *store, int page, PageKey key, void *data, size_t bytes) {
    size_t padded = ROUND_UP(bytes, DISK_BLOCK_BYTES);
    ssize_t found = pread(store->folder.pages_fd, data, padded, page_offset(store, page));
    const char *fault = found < 0 ? strerror(errno) : "it is damaged";
    bool whole = found == (ssize_t)padded;
    uint64_t checksum = whole ? page_checksum(store, key, data, bytes) : 0;

    pthread_mutex_lock(&store->lock);
    bool ok = whole && checksum == store->checksums[page];
    bool warns = !ok && is_time_to_warn(&store->read_warned_at);
    pthread_mutex_unlock(&store->lock);
    if (warns)
        log_warning("Cannot read a page from --kv-cache-dir %s: %s. Its tokens are computed again",
                    store->options.path, fault);
    return ok;
}

static bool write_page(DiskStore *store, int page, const void *data, size_t bytes) {
    off_t growth = page_offset(store, page + 1) - file_size(store->folder.pages_fd);
    Error error;
    if (growth >= (off_t)store->options.page_bytes &&
        !disk_folder_make_room(&store->folder, (size_t)growth, store->options.folder_bytes, &error))
        return fail_to_write(store, error.message);
    return write_at(store, store->folder.pages_fd, data, ROUND_UP(bytes, DISK_BLOCK_BYTES),
                    page_offset(store, page));
}

bool disk_store_write(DiskStore *store, int page, StoredPage stored, const void *data, size_t bytes) {
    bool ok = write_page(store, page, data, bytes);
    uint64_t checksum = ok ? page_checksum(store, stored.key, data, bytes) : 0;
    store->pages[page] = ok ? stored : (StoredPage){0};
    store->run_changed[page / RUN_RECORDS] = true;
    pthread_mutex_lock(&store->lock);
    store->checksums[page] = checksum;
    pthread_mutex_unlock(&store->lock);
    return ok;
}

void disk_store_stamp(DiskStore *store, int page, Stamp stamp) {
    if (!store->pages[page].stamp) return;
    store->pages[page].stamp = stamp;
    store->run_changed[page / RUN_RECORDS] = true;
}

static bool write_run(DiskStore *store, int first) {
    Record records[RUN_RECORDS] = {0};
    int count = MIN(RUN_RECORDS, store->options.pages - first);
    for (int i = 0; i < count; i++) {
        if (!store->pages[first + i].stamp) continue;
        records[i] =
            (Record){.stored = store->pages[first + i], .page_checksum = store->checksums[first + i]};
        records[i].check = record_check(&records[i], first + i);
    }
    return write_at(store, store->folder.index_fd, records, count * sizeof(Record), record_offset(first));
}

void disk_store_flush(DiskStore *store) {
    if (store->header_changed)
        store->header_changed = !write_at(store, store->folder.index_fd, &store->header, sizeof(Header), 0);
    for (int run = 0; run * RUN_RECORDS < store->options.pages; run++)
        if (store->run_changed[run]) store->run_changed[run] = !write_run(store, run * RUN_RECORDS);
}

bool disk_store_clear(DiskStore *store) {
    memset(store->pages, 0, store->options.pages * sizeof(StoredPage));
    memset(store->run_changed, 0, CEIL_DIV(store->options.pages, RUN_RECORDS) * sizeof(bool));
    disk_folder_remove_twins(&store->folder);
    return keep_pages(store, 0);
}
