/* Attention for a chunk of many rows, where it pays to copy the context out of the pages first. Latents are
 * expanded to each head's keys and values on the way, which halves the arithmetic. */
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/weights.h"

/* With fewer rows, the copy costs more than it saves. */
enum { LONG_CHUNK_ROWS = 256 };

/* Room for one stretch of a context. */
typedef struct {
    int positions;
    Bf16 *records, *expanded;
    float *levels;
} Stretch;

/* `expanded_width` is the rows of the matrix that expands a latent, or 0. */
Stretch stretch_open(CudaDevice *device, const AttentionShape *shape, int expanded_width, int max_len,
                     int max_rows);

/* `attention` is the step's, whose tiles are not used, and `entry` starts at its row `row`. If there is an
 * `expander`, queries and results are as wide as the expanded heads. */
void attend_long_chunk(const Multiplier *multiplier, const Stretch *stretch, const Attention *attention,
                       const Weights *expander, const Entry *entry, int row);
