/* The tasks of pooled sparse attention over latents. */
#pragma once

#include "backend/cuda/plan/attention_tasks.h"
#include "backend/cuda/plan/pass.h"

typedef struct {
    View values; /* a row is the key, its gates, and the heads' weights */
    int stride;
    GemmInput q_latent;
} IndexerInputs;

/* Of such a row, which keeps the next on a 16-byte boundary. */
static inline int indexer_input_width(const Indexer *indexer) {
    return 2 * indexer->dim + ROUND_UP(indexer->heads, 4);
}

/* Gives each layer with an indexer the memory in which slots keep their unfinished blocks. */
void place_unfinished_blocks(GpuPlan *plan);

void plan_pool_keys(const Pass *pass, const GpuLayer *layer, const AttentionOp *op,
                    const IndexerInputs *inputs);

/* After that: chooses the blocks, unless every row is known to see them all, and attends. */
void plan_sparse_attention(const Pass *pass, const GpuLayer *layer, const AttentionOp *op,
                           const IndexerInputs *inputs);
