/* Where a device's time goes, by operation. */
#pragma once

typedef enum {
    PART_IDLE, /* from the end of one step to the start of the next, with their copies */
    PART_EMBED,
    PART_STREAMS, /* mixing several residual streams */
    PART_QKV,
    PART_STORE,
    PART_INDEX, /* choosing the blocks of sparse attention */
    PART_ATTEND,
    PART_RECUR, /* the gated delta rule */
    PART_OUTPUT,
    PART_MLP,
    PART_ROUTER,
    PART_SHARED,
    PART_FETCH, /* of experts from host memory */
    PART_EXPERTS,
    PART_HEAD,
    PART_SAMPLE,
    PART_DRAFT,
    PART_COUNT
} Part;

/* Sums over some steps. A reading of the clock ends each run of a part, and its own time is in the sum. */
typedef struct {
    double seconds[PART_COUNT];
    double readings[PART_COUNT];
    double sorted_layers, experts_hit; /* of the MoE layers whose rows were sorted by expert */
} Profile;
