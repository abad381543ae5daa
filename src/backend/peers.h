/* What a back end knows of the other ranks, and what it tells of its link to them. A rank is a process with
 * one back end. All ranks get the same calls of backend.h, with the same arguments but for their share of the
 * program and the sizes of their memory, and must return the same results.
 *
 * Nothing here needs a time limit or a way to be interrupted. Another thread watches the ranks, and ends this
 * process if one of them dies or stalls. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

typedef struct {
    int rank, ranks;
    int local_rank, local_ranks; /* on this machine; every machine has equally many, numbered in a run */
} Place;

typedef struct Peers Peers;
struct Peers {
    Place place;
    /* With several machines, how the others reach this one. Else NULL. */
    const char *address, *interface;
    double step_seconds; /* after which a step counts as hung */

    /* Every rank gives equally many bytes, and gets those of all, by rank. It is slow: for start-up only. */
    void (*exchange)(Peers *peers, const void *own, size_t bytes, void *all);

    /* Optional, before each wait for the others. After a stall, the rank with the fewest calls is named. */
    void (*advance)(Peers *peers);

    /* For a fault that cannot be returned. It ends all ranks, and so does not return either. Any thread may
     * call it. */
    void (*fail)(Peers *peers, const char *message);
};

/* These three are for start-up, and all ranks call them together. */

/* Whether `ok` holds on every rank. If not, `error` becomes that of the first rank on which it does not. */
bool peers_agree(Peers *peers, bool ok, Error *error);

/* Whether the ranks can see each other's processes. That may also hold when each was started by itself. */
bool peers_share_machine(Peers *peers);

/* Zeros that the ranks of one machine share; release them with munmap. NULL on all ranks if any fails. */
void *peers_map_shared(Peers *peers, size_t bytes, Error *error);

/* The tests of a link before any weights load. */
typedef struct {
    int hidden;    /* values in one token's reduction */
    bool thorough; /* check for longer, and also time each pair of ranks */
    Buffer report; /* out: whole lines for the user */
} LinkSurvey;

typedef struct {
    char transport[128]; /* for the log, such as "Gloo over TCP on eth0" */
    bool forgoes_rdma;   /* it goes through sockets, though it could use RDMA devices if it found them */
} Link;
