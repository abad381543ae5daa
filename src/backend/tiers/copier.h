/* Threads that carry out copies, so that the engine's thread never waits for memory, a bus or a disk.
 * One thread at a time calls it, and only copier_close blocks. */
#pragma once

#include "backend/tiers/disk_store.h"
#include "backend/tiers/host_memory.h"

/* All of it must outlive the copier. */
typedef struct {
    Backend *device;
    Gate *gate; /* for saves; a request waits for the other copies */
    HostMemory *host;
    DiskStore *disk;                        /* or NULL */
    size_t page_bytes;                      /* rounded up to DISK_BLOCK_BYTES */
    size_t group_bytes[SNAPSHOT_GROUP + 1]; /* of those, what each group uses */
} CopierOptions;

typedef struct Copier Copier;

Copier *copier_open(const CopierOptions *options, Error *error);

/* Waits for the copies that have started, and drops the others. NULL is allowed. */
void copier_close(Copier *copier);

void copier_start(Copier *copier, const Copy *copies, int count);

/* Fills results [MAX_COPIES] with those that have come since the last call, and returns their count. */
int copier_take_results(Copier *copier, CopyResult *results);
