/* What the back end remembers between steps: each slot's sequence, and the pages of the cache. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/region.h"

typedef struct {
    Sampling sampling;
    int32_t *history; /* [limits_positions + 1] */
    int32_t *tables;  /* [cache_groups][plan_table_pages] */
    int length;       /* of the history; any drafts follow */
    int prompt_count, bias_count, ban_count, ban_until;
    TokenBias biases[MAX_BIASES];
    int32_t bans[MAX_BANS];
} Slot;

/* Starts zeroed. */
typedef struct {
    Plan plan;
    int cache_groups;
    size_t layer_bytes; /* of a page */
    Slot *slots;        /* [max_slots] */
    Region lists;       /* the histories and tables */
    Region pages;
} Slots;

bool slots_open(Slots *slots, const Program *program, const Plan *plan, Error *error);
void slots_close(Slots *slots);

/* Carries out a step's admissions and page updates. */
void slots_update(Slots *slots, const Step *step);

/* A layer's share of the page that holds a position. What is in it is up to the operation. */
static inline uint8_t *slots_page(const Slots *slots, int slot, CacheSlice slice, int position) {
    const int32_t *table = slots->slots[slot].tables + slice.group * plan_table_pages(&slots->plan);
    return slots->pages.data + table[position / PAGE_TOKENS] * slots->plan.page_bytes +
           slice.layer * slots->layer_bytes;
}
