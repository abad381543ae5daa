/* Moving pages between the tiers of the KV cache (docs/dev/engine.md). The engine decides what each page of
 * each tier holds, and a back end only moves bytes. Every record is pointer-free. */
#pragma once

#include <stdint.h>

enum { MAX_COPIES = 8192 }; /* that have been submitted and have no result yet */

/* What a page holds: one group's state for the last tokens of a prefix. */
typedef struct {
    uint64_t hash[2]; /* of the prefix */
    int64_t group;
} PageKey;

/* A page's place in the order of eviction: the lowest goes first. Only the engine knows how it is made. */
typedef uint64_t Stamp;

/* The last three are carried out in the order given. Nothing else is ordered, so the engine leaves a page
 * that a copy writes alone, and one that a copy reads unchanged, until the result has come. */
typedef enum {
    COPY_SAVE,  /* page to host_page; fails if the machine has no memory left */
    COPY_LOAD,  /* host_page to page */
    COPY_READ,  /* disk_page to page; fails unless that is whole, and was written under `key` */
    COPY_WRITE, /* host_page to disk_page, under `key` and `stamp`; fails if the disk is full */
    COPY_STAMP, /* gives disk_page a new `stamp` */
    COPY_CLEAR, /* empties the disk */
    COPY_KINDS
} CopyKind;

/* It moves the bytes that a page of key.group uses. Indices that its kind does not name are 0. */
typedef struct {
    PageKey key;
    Stamp stamp;
    int32_t id; /* below MAX_COPIES, and free for another once the result has come */
    int32_t kind;
    int32_t page, host_page, disk_page;
    int32_t unused;
} Copy;

typedef struct {
    int32_t id, succeeded;
    float seconds; /* its share of the time for which copies of its kind were under way */
} CopyResult;

/* A disk page as start-up found it. */
typedef struct {
    PageKey key;
    Stamp stamp; /* 0 if it is empty */
} StoredPage;
