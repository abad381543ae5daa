/* What the GPU keeps for each running sequence, and the kernels that bring it up to date as a step begins. */
#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN
#include "backend/step.h"
#include "model/program.h"

enum { PAGE_TOKENS = 64, MAX_ROPES = 4 };

/* A word for each token of the vocabulary says all that sampling must know of it. */
enum {
    MARK_BIAS = (1 << 11) - 1, /* 1 + its place in Slot.biases, or 0 */
    MARK_BANNED = 1 << 11,
    MARK_IN_PROMPT = 1 << 12,
    MARK_ONE_OUTPUT = 1 << 13, /* the bits from here up count its uses in the output */
};

typedef struct {
    Sampling sampling;
    int32_t ban_until;
    int32_t length; /* kept only with drafts */
    float biases[MAX_BIASES];
} Slot;

typedef struct {
    Slot *slots;
    int32_t *history; /* [slot][history_stride] */
    uint32_t *marks;  /* [slot][vocab] */
    int32_t *pages;   /* [slot][groups][table_pages] */
    int history_stride, vocab, groups, table_pages;
} Slots;

typedef struct {
    int32_t slot, position;
} Row;

/* What the layers need to know of each row of a step. */
typedef struct {
    int32_t *tokens;
    int32_t *places; /* [row][MAX_CACHE_GROUPS]: page * PAGE_TOKENS + the place in the page */
    int rope_count;
    Rope ropes[MAX_ROPES];
    float2 *turns[MAX_ROPES]; /* [row][dims / 2]: cos and sin, scaled */
} RowFacts;

void launch_admit(const Gpu *gpu, const Slots *slots, const Admission *admissions, int count,
                  const int32_t *words);
/* No two updates may name the same entry. */
void launch_update_pages(const Gpu *gpu, const Slots *slots, const PageUpdate *updates, int count);
/* The tokens are those `ahead` places after the rows. */
void launch_look_up_rows(const Gpu *gpu, const Slots *slots, const Row *rows, int count, int ahead,
                         const RowFacts *facts);
C_END
