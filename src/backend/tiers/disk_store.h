/* One rank's pages on disk, in the format of docs/dev/engine.md. Nothing that is read is trusted: a page
 * counts only if its bytes, its key and the identity give the checksum in its record.
 *
 * Any thread may read a page that is not being written. One thread at a time calls the rest. */
#pragma once

#include "backend/copy.h"
#include "backend/tiers/disk_folder.h"

/* Pages bypass the system's page cache, so their memory must start on a multiple of this, and reach to one.
 */
enum { DISK_BLOCK_BYTES = 4096 };

typedef struct {
    const char *path;
    Identity identity;
    int pages;
    size_t page_bytes;   /* a multiple of DISK_BLOCK_BYTES */
    size_t folder_bytes; /* the limit on the pages of all stores in the folder */
} DiskOptions;

typedef struct DiskStore DiskStore;

/* What is damaged or missing is empty. After a failure, errno tells the cause. */
DiskStore *disk_store_open(const DiskOptions *options, Error *error);
void disk_store_close(DiskStore *store); /* NULL is allowed */

/* [pages], until the first write. */
const StoredPage *disk_store_pages(const DiskStore *store);

/* A random number that lasts as long as the store. */
uint64_t disk_store_secret(const DiskStore *store);

/* Failures are logged. After one in writing, the page is empty. */
bool disk_store_read(DiskStore *store, int page, PageKey key, void *data, size_t bytes);
bool disk_store_write(DiskStore *store, int page, StoredPage stored, const void *data, size_t bytes);
void disk_store_stamp(DiskStore *store, int page, Stamp stamp);

/* Until this, the next process may find the pages' records as they were before. */
void disk_store_flush(DiskStore *store);

/* Empties every page, and gives their room back to the disk. */
bool disk_store_clear(DiskStore *store);
