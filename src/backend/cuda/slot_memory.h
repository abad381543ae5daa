/* The memory in which the ranks of one machine keep the slots of the fused all-reduce. All ranks call these
 * together, and get the same result. */
#pragma once

#include "backend/cuda/device.h"

/* Zeroed, it is closed. */
typedef struct {
    SlotHome home;
    Peers *peers;
    uint8_t *inboxes[MAX_FUSED_RANKS]; /* as this GPU addresses them; in host memory, one serves all */
    void *host;
    uint32_t *counts;
} SlotMemory;

/* False if any rank cannot reach such memory. */
bool slot_memory_open(SlotMemory *memory, SlotHome home, Peers *peers, Error *error);

/* Empties the slots, and gives this rank's view of them for the ranks whose bits are set in `members`. No
 * rank may have a reduction queued. A rank that is no member gets no slots. */
PeerSlots slot_memory_start(const SlotMemory *memory, const CudaDevice *device, unsigned members);

/* Without `together`, it does not wait for the others, who must be about to end too. */
void slot_memory_close(SlotMemory *memory, bool together);
