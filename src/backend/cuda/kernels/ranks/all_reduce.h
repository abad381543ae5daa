/* The fused all-reduce, for few tokens on one machine: one kernel writes this rank's partial sums into slots
 * that the other ranks poll, and adds all ranks' terms to the residual stream in the order of the ranks. */
#pragma once

#include "backend/cuda/kernels/ranks/slots.h"
#include "backend/cuda/kernels/rows/norm.h"

C_BEGIN

enum { FUSED_THREADS = 128 };

/* With a norm, a cluster of blocks takes each row. */
enum { FUSED_BLOCK_VALUES = FUSED_THREADS * (int)PACK_VALUES, MAX_FUSED_NORM_WIDTH = 8 * FUSED_BLOCK_VALUES };

/* A thread for each pack: residual += the sum over the ranks of BF16(sums + the pending add). The sums are
 * left as UNTOUCHED_SUM. */
typedef struct {
    PeerSlots slots;
    float *sums, *residual;
    int rows, hidden;
    PendingAdd pending; /* with `rows`, if any */

    /* NORM_NONE; or from sm_90 on, the next RMS norm and its result. The grid is then (cluster, rows). */
    Norm norm;
    Bf16 *normed;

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
