/* What the GPU keeps for each running sequence, and the kernels that bring it up to date as a step begins. */
#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN
#include "backend/step.h"
#include "base/mix.h"
#include "model/program.h"

enum { KV_PAGE_TOKENS = 64, MAX_ROPES = 4 };

/* A word for each token of the vocabulary holds its bias, ban and penalty state. */
enum {
    TOKEN_BIAS = (1 << 11) - 1, /* 1 + its index in GpuSlot.biases, or 0 */
    TOKEN_BANNED = 1 << 11,
    TOKEN_IN_PROMPT = 1 << 12,
    TOKEN_ONE_USE = 1 << 13, /* the bits from here up count its uses in the output */
};

typedef struct {
    Sampling sampling;
    int32_t ban_until;
    bool by_token; /* it has penalties, biases or bans: without any, the sampler needs no token states */
} TokenRules;

typedef struct {
    TokenRules rules;
    int32_t length; /* kept only with drafts */
    float biases[MAX_BIASES];
} GpuSlot;

typedef struct {
    GpuSlot *slots;
    int32_t *history;       /* [slot][history_stride] */
    uint32_t *token_states; /* [slot][vocab] */
    int32_t *pages;         /* [slot][groups][table_pages] */
    int history_stride, vocab, groups, table_pages;
} GpuSlots;

/* A slot's pages in one cache group, by position. */
PORTABLE int32_t *page_table(const GpuSlots *slots, int slot, int group) {
    return slots->pages + ((size_t)slot * slots->groups + group) * slots->table_pages;
}

/* A block for each admission. */
typedef struct {
    GpuSlots slots;
    const Admission *admissions;
    const int32_t *words;
} Admit;

void launch_admit(const Launch *launch, const Admit *admit);

/* A thread for each update. No two may name the same entry. */
typedef struct {
    GpuSlots slots;
    const PageUpdate *updates;
    int count;
} UpdatePages;

void launch_update_pages(const Launch *launch, const UpdatePages *update);

typedef struct {
    int32_t slot, position;
} BatchRow;

/* Finds what the layers need to know of each row. A block for each row, and a thread for each rotary pair. */
typedef struct {
    GpuSlots slots;
    const BatchRow *rows;
    int ahead; /* the tokens are those so many positions after the rows */
    CacheShare share;
    int spare_page; /* takes the records of other ranks' positions */
    int rope_count;
    Rope ropes[MAX_ROPES];

    int32_t *tokens;           /* out, [row] */
    int32_t *cache_indices;    /* out, [row][MAX_CACHE_GROUPS]: page * KV_PAGE_TOKENS + the offset in it */
    float *cos_sin[MAX_ROPES]; /* out, [row][dims / 2][2], scaled */
} RowMetadata;

void launch_row_metadata(const Launch *launch, const RowMetadata *metadata);
C_END
