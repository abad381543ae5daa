/* Sums over the ranks: the one collective that the CPU back end needs. One thread at a time. */
#pragma once

#include "backend/peers.h"
#include "base/error.h"

typedef struct Reducer Reducer;
struct Reducer {
    Peers *peers;
    /* In place, with the same bits on every rank. A fault goes to peers->fail. */
    void (*sum)(Reducer *reducer, float *values, size_t count);
    void (*close)(Reducer *reducer);
};

/* All ranks call the same one. Shared memory serves one machine, and Gloo several. */
typedef Reducer *ReducerOpen(Peers *peers, Link *link, Error *error);
ReducerOpen shared_reducer_open, gloo_reducer_open;

static inline void reducer_sum(Reducer *reducer, float *values, size_t count) {
    if (!count) return;
    reducer->peers->advance(reducer->peers);
    reducer->sum(reducer, values, count);
}
