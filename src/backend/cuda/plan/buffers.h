/* The buffers that a step's tasks read and write. Resident weights are not among them, since no task writes
 * those. */
#pragma once

#include "backend/cuda/kernels/launch.h"

typedef enum {
    /* State, which outlives a step or comes from the host. Each has memory of its own. */
    BUFFER_SEQUENCES, /* the slots' settings, lengths, histories and token states */
    BUFFER_PAGE_TABLES,
    BUFFER_KV_CACHE,
    BUFFER_RECURRENT_STATE, /* with the inputs that rows with drafts and unfinished blocks keep */
    BUFFER_EXPERT_POOL,     /* offloaded experts on the GPU, and the tables that say where */
    BUFFER_BATCH,
    BUFFER_MASKS,
    BUFFER_RESULTS,      /* scores, alternatives and drafts, for the host */
    BUFFER_PARTIAL_SUMS, /* this rank's part of the next all-reduce; UNTOUCHED_SUM between operations */
    BUFFER_PACK_COUNTS,  /* of PeerSlots */
    BUFFER_FIRST_HALF_SUMS,
    BUFFER_SECOND_HALF_SUMS, /* what is all-reduced in the background (halves.h) */

    /* Scratch, which shares memory by lifetime. */
    BUFFER_TOKENS,
    BUFFER_CACHE_INDICES,
    BUFFER_COS_SIN,
    BUFFER_RESIDUAL,
    BUFFER_STREAMS,
    BUFFER_MIXER_SUMS,
    BUFFER_MIXER_LOGITS,
    BUFFER_NORMED,
    BUFFER_NORMED_FP8,
    BUFFER_PERMUTED,
    BUFFER_FP8_INPUT,
    BUFFER_ALL_REDUCE,

    BUFFER_QKV,
    BUFFER_LATENTS, /* q_a's and kv_a's results */
    BUFFER_Q_LATENT,
    BUFFER_Q,
    BUFFER_Q_ABSORBED,
    BUFFER_SPLIT_KV,
    BUFFER_LATENT_OUT,
    BUFFER_CONTEXT_KV,
    BUFFER_EXPANDED_KV,
    BUFFER_LSE,
    BUFFER_INDEX_Q,
    BUFFER_BLOCK_SCORES,
    BUFFER_CHOSEN_BLOCKS,
    BUFFER_ATTENTION_SHARES,
    BUFFER_MERGED_SHARES,
    BUFFER_DELTA_LOGITS,
    BUFFER_DELTA_ACTIVATED,
    BUFFER_DELTA_CHUNK_ROWS,
    BUFFER_ATTENTION_OUT,

    BUFFER_MLP_ACTIVATIONS,
    BUFFER_ROUTER_LOGITS,
    BUFFER_TOP_K_IDS,
    BUFFER_TOP_K_WEIGHTS,
    BUFFER_SORTED_ROWS,
    BUFFER_SORTED_TOKENS,
    BUFFER_EXPERT_RUNS,
    BUFFER_EXPERT_IN,
    BUFFER_EXPERT_IN_FP8,
    BUFFER_EXPERT_ACTIVATIONS,
    BUFFER_EXPERT_OUT,

    BUFFER_LOGITS,
    BUFFER_LOGIT_SHARDS,
    BUFFER_ADJUSTED_LOGITS,
    BUFFER_SUMMARIES,
    BUFFER_SHORTLISTS,
    BUFFER_MASSES,
    BUFFER_LAST_ROWS,
    BUFFER_EMBEDDED,
    BUFFER_EH_PROJ_IN,
    BUFFER_DRAFT_RESIDUAL,

    BUFFER_COUNT,
    FIRST_SCRATCH_BUFFER = BUFFER_TOKENS
} BufferId;

typedef enum { ELEMENT_BYTE, ELEMENT_BF16, ELEMENT_F32, ELEMENT_I32 } ElementType;

const char *buffer_name(BufferId id);
ElementType buffer_type(BufferId id);
int buffer_element_bytes(BufferId id);

/* A bit for each BufferId. */
typedef unsigned __int128 BufferSet;

#define BUFFER_BIT(id) ((BufferSet)1 << (id))
#define SCRATCH_BUFFERS (BUFFER_BIT(BUFFER_COUNT) - BUFFER_BIT(FIRST_SCRATCH_BUFFER))

/* Removes the lowest member of a set that is not empty. */
static inline BufferId buffer_set_pop(BufferSet *set) {
    uint64_t low = (uint64_t)*set;
    BufferId id = (BufferId)(low ? __builtin_ctzll(low) : 64 + __builtin_ctzll((uint64_t)(*set >> 64)));
    *set &= *set - 1;
    return id;
}

/* A buffer from some element on. */
typedef struct {
    BufferId id;
    void *data;
    size_t elements; /* that are left */
} View;

View view_from(View view, size_t element);
