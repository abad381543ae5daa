/* Makes the ranks' back ends one. Rank 0 sends each call as an order before it makes the call itself, and the
 * others repeat it. Every rank computes the same tokens, and the others check that. Only the results of
 * copies come back: one has finished when it has on every rank, and has succeeded only if it has on all. */
#pragma once

#include "backend/backend.h"
#include "ranks/team.h"

/* How long rank 0 waits. */
typedef struct {
    double load_seconds; /* for the others' weights, once its own are in */
    double step_seconds;
} Patience;

/* For rank 0: a back end that stands for all. Closing it closes `own` and ends the team. Its plan has the
 * pages of the rank with the fewest, in each tier. A device's failure does not return, but becomes the team's
 * verdict. */
Backend *mirror_lead(Team *team, int ranks, Backend *own, Patience patience);

/* What a rank has a share of, and how much memory it may give the cache. */
typedef struct {
    const Program *program;
    double memory_share;
    size_t cache_bytes;
} Holding;

/* For the others: carries out orders until rank 0 ends the team. */
bool mirror_follow(Team *team, Backend *own, Holding holding, Error *error);
