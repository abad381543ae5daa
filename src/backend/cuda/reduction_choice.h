/* Settles how the ranks of one machine reduce few tokens. The fused all-reduce is tried in each kind of
 * memory against changing known sums under load, and timed beside NCCL. It is used only if it is right and
 * faster.
 */
#pragma once

#include "backend/cuda/nccl.h"
#include "backend/cuda/slot_memory.h"

typedef struct {
    const CudaDevice *device;
    const Nccl *nccl;
    Peers *peers;
    SlotHome wanted;
    bool without_peer_access; /* the user, or an earlier start, has ruled it out */
    LinkSurvey *survey;
} ReductionChoice;

/* All ranks call it, and come to the same choice. Without one, `memory` stays closed and the slots have no
 * ranks. False only if a home that was asked for by name cannot be used. A failure of the GPU ends all ranks.
 */
bool choose_reductions(const ReductionChoice *choice, SlotMemory *memory, PeerSlots *slots, Error *error);

/* Whether long steps should run in halves (plan/halves.h), which pays unless the link is fast. All ranks call
 * it, and come to the same choice. */
bool choose_halving(const ReductionChoice *choice, bool forced);
