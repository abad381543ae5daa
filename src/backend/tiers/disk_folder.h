/* The folder of --kv-cache-dir, which several processes may share. It holds stores: pairs of files whose
 * names start with an identity. A process locks the one that it uses. Other files are never touched.
 * One thread at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* A hash of all that decides what a page holds, apart from the prefix. */
typedef struct {
    uint64_t hash[2];
} Identity;

typedef struct {
    int fd;
    int pages_fd, index_fd; /* of this process's store */
    Identity identity;
} DiskFolder;

/* Makes the folder if need be. False if files cannot be made in it, unless only because the disk is full. */
bool disk_folder_check(const char *path, Error *error);

/* Makes the folder if need be, and takes the first store of this identity that no process has, or a new one.
 * Close it on failure too, after which errno tells the cause. */
bool disk_folder_open(DiskFolder *folder, const char *path, Identity identity, Error *error);
void disk_folder_close(DiskFolder *folder);

/* Whether the store may grow by `bytes` within the limit on all stores together, and without filling the
 * disk. Removes stores that no process has to that end, the least recently used first. */
bool disk_folder_make_room(const DiskFolder *folder, size_t bytes, size_t limit, Error *error);

/* Removes the other stores of this identity that no process has. */
void disk_folder_remove_twins(const DiskFolder *folder);
