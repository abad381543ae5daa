#include "backend/cpu/slots.h"

#include <string.h>

#include "base/memory.h"

/* Whole cache lines, so that every state is aligned alike. */
static size_t slot_state_values(const Slots *slots, const Program *program, const Limits *limits) {
    size_t kept_rows = limits->drafts ? limits->drafts + 1 : 0;
    return ROUND_UP(program->state_values + slots->recent_values + kept_rows * slots->kept_width, 16);
}

size_t slots_state_bytes(const Slots *slots, const Program *program, const Limits *limits) {
    return limits->max_slots * slot_state_values(slots, program, limits) * sizeof(float);
}

bool slots_open(Slots *slots, const Program *program, const Plan *plan, Error *error) {
    const Limits *limits = &plan->limits;
    size_t history_words = (size_t)limits_positions(limits) + 1;
    size_t slot_words = history_words + (size_t)program->cache_groups * plan_table_pages(plan);
    slots->plan = *plan;
    slots->cache_groups = program->cache_groups;
    slots->state_values = program->state_values;
    slots->layer_bytes = plan->page_bytes / MAX(program->cache_layers, 1);
    if (!region_open(&slots->lists, limits->max_slots * slot_words * sizeof(int32_t), false,
                     "the tokens of running sequences", error) ||
        !region_open(&slots->states, MAX(plan->state_bytes, 1), plan->state_bytes > 0, "recurrent state",
                     error) ||
        !region_open(&slots->pages, MAX(plan->page_count * plan->page_bytes, 1), true, "the cache", error))
        return false;
    slots->slots = xcalloc(limits->max_slots, sizeof(Slot));
    for (int i = 0; i < limits->max_slots; i++) {
        slots->slots[i].history = (int32_t *)slots->lists.data + i * slot_words;
        slots->slots[i].tables = slots->slots[i].history + history_words;
        slots->slots[i].state = (float *)slots->states.data + i * slot_state_values(slots, program, limits);
        slots->slots[i].recent_keys = slots->slots[i].state + program->state_values;
        slots->slots[i].kept_inputs = slots->slots[i].recent_keys + slots->recent_values;
    }
    return true;
}

void slots_close(Slots *slots) {
    free(slots->slots);
    region_close(&slots->lists);
    region_close(&slots->pages);
    region_close(&slots->states);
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

static uint8_t *snapshot_page(const Slots *slots, const int32_t *pages, size_t part) {
    CHECK(pages[part] >= 0 && pages[part] < slots->plan.page_count);
    return slots->pages.data + pages[part] * slots->plan.page_bytes;
}

void slots_write_snapshot(const Slots *slots, const Slot *slot, size_t at, const float *values,
                          size_t count) {
    size_t page_bytes = slots->plan.page_bytes, first = at * sizeof *values, total = count * sizeof *values;
    for (size_t done = 0, bytes; done < total; done += bytes) {
        size_t offset = (first + done) % page_bytes;
        bytes = MIN(total - done, page_bytes - offset);
        memcpy(snapshot_page(slots, slot->snapshot_pages, (first + done) / page_bytes) + offset,
               (const uint8_t *)values + done, bytes);
    }
}

static void restore(const Slots *slots, Slot *slot, const int32_t *pages) {
    size_t page_bytes = slots->plan.page_bytes, total = slots->state_values * sizeof(float);
    for (size_t done = 0; done < total; done += page_bytes)
        memcpy((uint8_t *)slot->state + done, snapshot_page(slots, pages, done / page_bytes),
               MIN(page_bytes, total - done));
}

static void prepare_states(Slots *slots, const Step *step) {
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        Slot *slot = slot_at(slots, entry->slot);
        slot->snapshot_position = 0;
        if (entry->position == 0) memset(slot->state, 0, slots->state_values * sizeof(float));
    }
    for (int i = 0; i < step->state_copy_count; i++) {
        StateCopy copy = step->state_copies[i];
        Slot *slot = slot_at(slots, copy.slot);
        if (copy.position == RESTORE) {
            restore(slots, slot, step->words + copy.pages_at);
        } else {
            slot->snapshot_position = copy.position;
            slot->snapshot_pages = step->words + copy.pages_at;
        }
    }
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
    if (slots->state_values) prepare_states(slots, step);
}
