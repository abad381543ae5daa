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
    int mtp_drafts;   /* as in its latest entry */
    int prompt_count, bias_count, ban_count, ban_until;
    TokenBias biases[MAX_BIASES];
    int32_t bans[MAX_BANS];

    float *state;       /* [Program.state_values] */
    float *kept_inputs; /* [drafts + 1][kept_width]: what the rows that verify would give the state */
    float *recent_keys; /* [recent_values]: what the indexers keep of the latest positions */

    /* In the step that is running. */
    int position;          /* of its first row */
    bool verifies;         /* it has rows that may be rejected */
    int snapshot_position; /* as in StateCopy; 0 for none */
    const int32_t *snapshot_pages;
} Slot;

/* Starts zeroed. */
typedef struct {
    Plan plan;
    int cache_groups;
    size_t layer_bytes; /* of a page */
    Slot *slots;        /* [max_slots] */
    Region lists;       /* the histories and tables */
    Region pages;
    size_t state_values;
    size_t kept_width, recent_values; /* the layers add theirs as they are planned */
    Region states;
} Slots;

/* For Plan.state_bytes, once the layers are planned. */
size_t slots_state_bytes(const Slots *slots, const Program *program, const Limits *limits);

bool slots_open(Slots *slots, const Program *program, const Plan *plan, Error *error);
void slots_close(Slots *slots);

/* Carries out a step's admissions and page updates, and gives each entry's slot its first state. */
void slots_update(Slots *slots, const Step *step);

/* Writes values to their place in the slot's snapshot. `at` is as in Slot.state. Any thread. */
void slots_write_snapshot(const Slots *slots, const Slot *slot, size_t at, const float *values, size_t count);

/* A layer's share of the page that holds a position, or with a split cache the rank's record of that number.
 * What is in it is up to the operation. */
static inline uint8_t *slots_page(const Slots *slots, int slot, CacheSlice slice, int position) {
    const int32_t *table = slots->slots[slot].tables + slice.group * plan_table_pages(&slots->plan);
    return slots->pages.data + table[position / PAGE_TOKENS] * slots->plan.page_bytes +
           slice.layer * slots->layer_bytes;
}
