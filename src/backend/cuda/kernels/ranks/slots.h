/* Slots through which kernels on the GPUs of one machine exchange a few values: every rank writes its own,
 * and polls the others'.
 *
 * A thread has one pack of eight values, and its own count of the exchanges that this pack has been in. The
 * count picks one of two sets of slots, and a tag that each 32-bit word carries. So a word proves by itself
 * that it is fresh, and nothing rests on fences or on the order of writes. Two sets suffice: a rank cannot
 * write to a set again before it has had everyone's next term, which they send after reading that set. */
#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN

enum { MAX_FUSED_RANKS = 8, PACK_VALUES = 8 };

/* A slot has 512 KiB, the size at which others measured NCCL to be as fast. */
enum { SLOT_VALUES = 1 << 18, SLOT_PACKS = SLOT_VALUES / (int)PACK_VALUES, MAX_FUSED_ROWS = 64 };

/* An inbox is [ranks][2 sets][SLOT_VALUES] values of 16 bits. It starts as zeros, and so do the counts. */
enum { RANK_SLOTS_BYTES = 2 * SLOT_VALUES * sizeof(Bf16), PACK_COUNTS_BYTES = SLOT_PACKS * sizeof(uint32_t) };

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
C_END
