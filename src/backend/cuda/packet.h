/* A Step as the kernels read it: one run of bytes, written on the host and copied to the GPU in one piece. */
#pragma once

#include "backend/cuda/forward.h"

/* Its pointers are into the GPU's copy. */
typedef struct {
    size_t bytes;
    Rows rows;
    int score_count; /* the draws that are not padding */
    bool wants_top;
    const Admission *admissions;
    const PageUpdate *pages;
    const int32_t *words;
} Packet;

size_t packet_max_bytes(const AttentionShape *shape, const Plan *plan);

/* `padding` more rows score position 0 of the spare slot. For steps of single rows, Packet.rows depends only
 * on their number with the padding, so that a graph can hold it. */
Packet packet_write(const AttentionShape *shape, const Plan *plan, const Step *step, int padding,
                    uint8_t *host, const uint8_t *device);
