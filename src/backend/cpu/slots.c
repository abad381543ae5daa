#include "backend/cpu/slots.h"

#include <string.h>

#include "base/memory.h"

bool slots_open(Slots *slots, const Program *program, const Plan *plan, Error *error) {
    const Limits *limits = &plan->limits;
    size_t history_words = (size_t)limits_positions(limits) + 1;
    size_t slot_words = history_words + (size_t)program->cache_groups * plan_table_pages(plan);
    slots->plan = *plan;
    slots->cache_groups = program->cache_groups;
    slots->layer_bytes = plan->page_bytes / MAX(program->cache_layers, 1);
    if (!region_open(&slots->lists, limits->max_slots * slot_words * sizeof(int32_t), false,
                     "the tokens of running sequences", error) ||
        !region_open(&slots->pages, MAX(plan->page_count * plan->page_bytes, 1), true, "the cache", error))
        return false;
    slots->slots = xcalloc(limits->max_slots, sizeof(Slot));
    for (int i = 0; i < limits->max_slots; i++) {
        slots->slots[i].history = (int32_t *)slots->lists.data + i * slot_words;
        slots->slots[i].tables = slots->slots[i].history + history_words;
    }
    return true;
}

void slots_close(Slots *slots) {
    free(slots->slots);
    region_close(&slots->lists);
    region_close(&slots->pages);
}

static Slot *slot_at(Slots *slots, int index) {
    CHECK(index >= 0 && index < slots->plan.limits.max_slots);
    return &slots->slots[index];
}

static void admit(Slots *slots, const Admission *admission, const int32_t *words) {
    CHECK(admission->token_count <= slots->plan.limits.max_len);
    CHECK(admission->bias_count <= MAX_BIASES && admission->ban_count <= MAX_BANS);
    Slot *slot = slot_at(slots, admission->slot);
    slot->sampling = admission->sampling;
    slot->length = admission->token_count;
    slot->prompt_count = admission->prompt_count;
    slot->bias_count = admission->bias_count;
    slot->ban_count = admission->ban_count;
    slot->ban_until = admission->ban_until;
    memcpy(slot->history, words + admission->tokens_at, admission->token_count * sizeof(int32_t));
    memcpy(slot->biases, words + admission->biases_at, admission->bias_count * sizeof(TokenBias));
    memcpy(slot->bans, words + admission->bans_at, admission->ban_count * sizeof(int32_t));
}

void slots_update(Slots *slots, const Step *step) {
    int table_pages = plan_table_pages(&slots->plan);
    for (int i = 0; i < step->admission_count; i++) admit(slots, &step->admissions[i], step->words);
    for (int i = 0; i < step->page_count; i++) {
        PageUpdate update = step->pages[i];
        CHECK(update.group >= 0 && update.group < slots->cache_groups);
        CHECK(update.index >= 0 && update.index < table_pages);
        CHECK(update.page >= 0 && update.page < slots->plan.page_count);
        slot_at(slots, update.slot)->tables[update.group * table_pages + update.index] = update.page;
    }
}
