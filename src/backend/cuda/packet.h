/* A Step as the kernels read it: one run of bytes, written on the host and copied to the GPU in one piece. */
#pragma once

#include "backend/cuda/forward.h"

/* Its pointers are into the GPU's copy. */
typedef struct {
    size_t bytes;
    Rows rows, further; /* as forward_draws takes them */
    int score_count;    /* the draws that are not padding */
    bool wants_top;
    const Admission *admissions;
    const PageUpdate *pages;
    const int32_t *words;
} Packet;

size_t packet_max_bytes(const AttentionShape *shape, const Plan *plan);

typedef struct {
    int entries; /* those beyond the step's own are padding, and decode in the spare slot */
    int context; /* as in Attention */
} StepSize;

/* Only a step of entries that decode may have padding. Its rows then depend only on the size, so that a graph
 * can hold them. */
Packet packet_write(const AttentionShape *shape, const Plan *plan, const Step *step, StepSize size,
                    uint8_t *host, uint8_t *device);
