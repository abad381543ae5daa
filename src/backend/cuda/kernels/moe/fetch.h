/* Brings the experts that a layer needs from host memory to the GPU, and points the layer's tables at them.
 * The expert kernels then run as they do on a resident layer. docs/dev/plan.md has the design. */
#pragma once

#include "backend/cuda/kernels/moe/notice.h"
#include "backend/cuda/kernels/moe/route.h"

C_BEGIN
#include "backend/step.h"

enum { NO_SLOT = -1 };

typedef struct {
    int32_t expert;   /* its index in Residency.slots */
    uint32_t used_at; /* on the pool's clock */
} ExpertSlot;

typedef struct {
    uint32_t clock;      /* counts the launches that admit */
    uint32_t arrivals;   /* blocks of the running launch that have read all they need; 0 between launches */
    uint32_t deliveries; /* likewise, warps that have copied their share of the gate and up matrices */
} PoolState;

/* Slots of one size, shared by all layers whose experts have that size. */
typedef struct {
    PoolState *state;
    ExpertSlot *slots;
    uint8_t *data; /* [slot_count][expert_bytes] */
    size_t expert_bytes;
    int slot_count;
    int layers; /* so the clock advances by this much in a step */
} ExpertPool;

/* One block of memory, which the host reads after each step. */
typedef struct {
    ExpertCounts *counts;
    int32_t *slots; /* for each offloaded expert of the model: its slot in its layer's pool, or NO_SLOT */
} Residency;

typedef struct {
    uint32_t words[MAX_EXPERTS / 32];
} ExpertBits;

PORTABLE bool expert_bits_has(const ExpertBits *bits, int expert) {
    return bits->words[expert / 32] >> (expert % 32) & 1;
}

enum { EXPERT_MATRICES = 3 }; /* gate, up and down */

/* An expert's matrices lie side by side, alike in host memory, in a slot and in a staging buffer. */
typedef struct {
    uint8_t *host; /* [count][expert_bytes], pinned */
    int count;
    int first;                            /* its first expert's index in Residency.slots */
    TiledMatrix *tables[EXPERT_MATRICES]; /* NULL for an up matrix that is fused with the gate */
    size_t offsets[EXPERT_MATRICES];
} HostExperts;

/* Before its PDL wait it reads the pool's clock and the layer's residency. */
typedef struct {
    Route route; /* with runs it takes their experts; otherwise it writes the top-k, as direct_up would */
    NoticeBoard board;
    HostExperts layer;
    ExpertPool pool;
    Residency residency;
    uint8_t *staging;        /* [layer.count][expert_bytes], for the misses that get no slot */
    ExpertBits streamed;     /* these are in the staging buffer already */
    bool admits;             /* misses may take slots, and hits count as uses */
    float forced_miss_share; /* negative but in benchmarks: see Backend.force_misses */
} FetchExperts;

enum { FETCH_THREADS = 256 };

void launch_fetch_experts(const Launch *launch, const FetchExperts *fetch);
C_END
