/* The fused all-reduce, for few tokens on one machine: one kernel writes this rank's partial sums into slots
 * that the other ranks poll, and adds all ranks' terms to the residual stream in the order of the ranks.
 *
 * A thread has one pack of eight values, and its own count of the reductions that this pack has been in. The
 * count picks one of two sets of slots, and a tag that each 32-bit word carries. So a word proves by itself
 * that it is fresh, and nothing rests on fences or on the order of writes. Two sets suffice: a rank cannot
 * write to a set again before it has had everyone's next term, which they send after reading that set. */
#pragma once

#include "backend/cuda/kernels/rows/norm.h"

C_BEGIN

enum { MAX_FUSED_RANKS = 8, PACK_VALUES = 8, FUSED_THREADS = 128 };

/* A slot has 512 KiB, the size at which others measured NCCL to be as fast. */
enum { SLOT_VALUES = 1 << 18, SLOT_PACKS = SLOT_VALUES / (int)PACK_VALUES, MAX_FUSED_ROWS = 64 };

/* An inbox is [ranks][2 sets][SLOT_VALUES] values of 16 bits. It starts as zeros, and so do the counts. */
enum { RANK_SLOTS_BYTES = 2 * SLOT_VALUES * sizeof(Bf16), PACK_COUNTS_BYTES = SLOT_PACKS * sizeof(uint32_t) };

/* An empty partial sum, to which nothing has been added yet: -0, which a GEMM all but never gives. */
#define UNTOUCHED_SUM (-0.0F)

/* What SpinGuard.fault holds if rank r's terms never came, less r. */
enum { SPIN_FAULT_OF_RANK = 256 };

/* One rank's view of the slots. */
typedef struct {
    int rank, ranks; /* 0 ranks for no slots */
    int max_rows;    /* larger steps are left to NCCL */
    const uint8_t *inbox;
    uint8_t *to[MAX_FUSED_RANKS - 1]; /* this rank's slots in the others' inboxes; NULL after the last */
    uint32_t *counts;
    float share; /* of its sums that it sends: 1, unless it stands in for all ranks */

    uint32_t patience_ms;
    bool survives; /* when that runs out, the sums become NaN; otherwise the kernel traps */
} PeerSlots;

/* The most rows that fit a slot. It is a power of two, as the sizes are that plan.c probes. */
static inline int fused_max_rows(int hidden) {
    int rows = MAX_FUSED_ROWS;
    while (rows * hidden > SLOT_VALUES) rows /= 2;
    return rows;
}

/* A thread for each pack: residual += the sum over the ranks of BF16(sums + the pending add). The sums are
 * left as UNTOUCHED_SUM. */
typedef struct {
    PeerSlots slots;
    float *sums, *residual;
    int rows, hidden;
    PendingAdd pending; /* with `rows`, if any */

    /* Scheduled: the residual stream is complete, and with it every earlier reduction, and only its
     * predecessor adds to the sums, once to each. The kernel then sends each sum as soon as it appears,
     * before its PDL wait. */
    bool polls_sums;
    SpinGuard guard;
} FusedAllReduce;

void launch_fused_all_reduce(const Launch *launch, const FusedAllReduce *reduce);

/* Stands in for a GEMM in tests of the link. A thread for each pack adds small whole numbers to the sums,
 * which change with every launch, and those of all ranks to `expected`. It triggers after its PDL wait. */
typedef struct {
    int rank, ranks;
    int values;
    float *sums, *expected;
    uint32_t *counts;      /* of each pack's launches */
    uint32_t max_delay_ns; /* each warp first sleeps for a random time below this; 0 for none */
} TrialTerms;

void launch_trial_terms(const Launch *launch, const TrialTerms *terms);
C_END
