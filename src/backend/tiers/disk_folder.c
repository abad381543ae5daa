#include "backend/tiers/disk_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/memory.h"

enum { IDENTITY_DIGITS = 32, MOST_STORES = 100 }; /* the second, of one identity */
enum { OPEN_FLAGS = O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK };

/* Left to the log, and to whatever else writes to the disk. */
static const size_t LEAST_FREE_BYTES = (size_t)1 << 30;

typedef struct {
    char text[64];
} Name;

static Name stem_of(Identity identity, int number) {
    Name stem;
    snprintf(stem.text, sizeof stem.text, "%016" PRIx64 "%016" PRIx64 "-%02d", identity.hash[0],
             identity.hash[1], number);
    return stem;
}

static Name file_name(Name stem, const char *suffix) {
    size_t length = strlen(stem.text);
    snprintf(stem.text + length, sizeof stem.text - length, "%s", suffix);
    return stem;
}

/* False unless `name` is that of a store's pages. */
static bool read_stem(const char *name, Name *stem) {
    const char *dash = name + strspn(name, "0123456789abcdef");
    if (dash != name + IDENTITY_DIGITS || *dash != '-' || strspn(dash + 1, "0123456789") != 2) return false;
    snprintf(stem->text, sizeof stem->text, "%.*s", IDENTITY_DIGITS + 3, name);
    return strcmp(dash + 3, ".pages") == 0;
}

/* Another user's file would show them the prompts, and a second link would change a file elsewhere. */
static int open_private(const DiskFolder *folder, Name name, Error *error) {
    int fd = openat(folder->fd, name.text, OPEN_FLAGS | O_CREAT, S_IRUSR | S_IWUSR);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0) {
        error_format(error, "cannot open %s: %s", name.text, strerror(errno));
        return -1;
    }
    if (S_ISREG(status.st_mode) && status.st_uid == geteuid() && status.st_nlink <= 1 &&
        (!(status.st_mode & (S_IRWXG | S_IRWXO)) || fchmod(fd, S_IRUSR | S_IWUSR) == 0))
        return fd;
    close(fd);
    error_format(error, "%s is not a plain file that this user alone can read; remove it", name.text);
    errno = EPERM;
    return -1;
}

/* A process that removes a store holds its lock meanwhile, so the file may be gone once the lock is had. */
static bool lock_store(int pages_fd) {
    struct stat status;
    return flock(pages_fd, LOCK_EX | LOCK_NB) == 0 && fstat(pages_fd, &status) == 0 && status.st_nlink > 0;
}

static bool make_folders(const char *path) {
    char *part = xstrdup(path);
    for (char *slash = strchr(part + (*part == '/'), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        (void)mkdir(part, S_IRWXU);
        *slash = '/';
    }
    free(part);
    return mkdir(path, S_IRWXU) == 0 || errno == EEXIST;
}

bool disk_folder_check(const char *path, Error *error) {
    char *inside = xasprintf("%s/.", path);
    bool ok = (make_folders(path) && access(inside, W_OK | X_OK) == 0) || errno == ENOSPC ||
              errno == EDQUOT ||
              error_set(error, "%s; name a folder that this user may write to", strerror(errno));
    free(inside);
    return ok;
}

bool disk_folder_open(DiskFolder *folder, const char *path, Identity identity, Error *error) {
    *folder = (DiskFolder){.fd = -1, .pages_fd = -1, .index_fd = -1, .identity = identity};
    if (make_folders(path)) folder->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->fd < 0) return error_set(error, "cannot make or open it as a folder: %s", strerror(errno));
    for (int number = 0; number < MOST_STORES; number++) {
        Name stem = stem_of(identity, number);
        int fd = open_private(folder, file_name(stem, ".pages"), error);
        if (fd < 0) return false;
        if (!lock_store(fd)) {
            close(fd);
            continue;
        }
        folder->pages_fd = fd;
        (void)futimens(fd, NULL);
        folder->index_fd = open_private(folder, file_name(stem, ".index"), error);
        return folder->index_fd >= 0;
    }
    return error_set(error, "cannot lock a file in it: %s; use a local disk", strerror(errno));
}

void disk_folder_close(DiskFolder *folder) {
    const int fds[] = {folder->index_fd, folder->pages_fd, folder->fd};
    int cause = errno;
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        if (fds[i] >= 0) close(fds[i]);
    errno = cause;
}

typedef struct {
    Name stem;
    size_t bytes;
    time_t used_at;
} Store;

typedef struct {
    Store *stores;
    size_t count, capacity;
    size_t bytes;
} Listing;

static Listing list_stores(const DiskFolder *folder) {
    Listing listing = {0};
    struct dirent **entries;
    int count = scandirat(folder->fd, ".", &entries, NULL, NULL);
    for (int i = 0; i < count; i++) {
        Name stem;
        struct stat status;
        if (read_stem(entries[i]->d_name, &stem) &&
            fstatat(folder->fd, entries[i]->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
            RESERVE(listing.stores, listing.capacity, listing.count + 1);
            listing.stores[listing.count++] = (Store){stem, (size_t)status.st_size, status.st_mtime};
            listing.bytes += (size_t)status.st_size;
        }
        free(entries[i]);
    }
    if (count >= 0) free((void *)entries);
    return listing;
}

static bool remove_if_unused(const DiskFolder *folder, Name stem) {
    Name pages = file_name(stem, ".pages");
    int fd = openat(folder->fd, pages.text, OPEN_FLAGS);
    if (fd < 0) return false;
    bool unused = lock_store(fd);
    if (unused) (void)unlinkat(folder->fd, file_name(stem, ".index").text, 0);
    bool removed = unused && unlinkat(folder->fd, pages.text, 0) == 0;
    close(fd);
    return removed;
}

static int compare_oldest_first(const void *left, const void *right) {
    const Store *a = left, *b = right;
    return (a->used_at > b->used_at) - (a->used_at < b->used_at);
}

static bool has_room(const DiskFolder *folder, size_t used, size_t bytes, size_t limit, Error *error) {
    struct statvfs disk;
    if (used + bytes > limit) return error_set(error, "running servers have filled the folder to its limit");
    if (fstatvfs(folder->fd, &disk) == 0 && disk.f_blocks &&
        disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES + bytes)
        return error_set(error, "the disk has less than 1 GiB free");
    return true;
}

bool disk_folder_make_room(const DiskFolder *folder, size_t bytes, size_t limit, Error *error) {
    Listing listing = list_stores(folder);
    if (listing.count) qsort(listing.stores, listing.count, sizeof(Store), compare_oldest_first);
    bool ok = has_room(folder, listing.bytes, bytes, limit, error);
    for (size_t i = 0; !ok && i < listing.count; i++) {
        if (remove_if_unused(folder, listing.stores[i].stem)) listing.bytes -= listing.stores[i].bytes;
        ok = has_room(folder, listing.bytes, bytes, limit, error);
    }
    free(listing.stores);
    return ok;
}

void disk_folder_remove_twins(const DiskFolder *folder) {
    Name own = stem_of(folder->identity, 0);
    Listing listing = list_stores(folder);
    for (size_t i = 0; i < listing.count; i++)
        if (strncmp(listing.stores[i].stem.text, own.text, IDENTITY_DIGITS) == 0)
            (void)remove_if_unused(folder, listing.stores[i].stem);
    free(listing.stores);
}
