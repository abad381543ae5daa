#include "engine/fake_backend.h"

#include <string.h>

#include "base/memory.h"
#include "base/mix.h"

uint64_t fake_advance(uint64_t state, int32_t token) { return mix64(state ^ mix64((uint64_t)token)); }

int32_t fake_draw(uint64_t state, uint64_t seed, const uint32_t *allowed) {
    int first = (int)(mix64(state + seed) % FAKE_VOCAB);
    for (int i = 0; i < FAKE_VOCAB; i++) {
        int token = (first + i) % FAKE_VOCAB;
        if (allowed[token / 32] >> token % 32 & 1) return token;
    }
    return -1;
}

Score fake_score(uint64_t state, int32_t token) {
    uint64_t bits = fake_advance(state, token);
    return (Score){.token = token, .logprob = -(float)(bits >> 44), .rank = 1 + (int)(bits % FAKE_VOCAB)};
}

Alternative fake_alternative(uint64_t state, int place) {
    return (Alternative){.token = (int)((state + place) % FAKE_VOCAB), .logprob = -(float)(state >> 44)};
}

static FakeSlot *slot_at(Fake *fake, int slot) {
    CHECK(slot >= 0 && slot < fake->plan.limits.max_slots);
    return &fake->slots[slot];
}

static void append(Fake *fake, FakeSlot *slot, int32_t token) {
    CHECK(slot->length < fake->plan.limits.max_len);
    slot->states[slot->length] = fake_advance(slot->length ? slot->states[slot->length - 1] : 0, token);
    slot->history[slot->length++] = token;
}

static void admit(Fake *fake, const Step *step, const Admission *admission) {
    CHECK(admission->tokens_at + admission->token_count <= step->word_count);
    CHECK(admission->bans_at + admission->ban_count <= step->word_count);
    FakeSlot *slot = slot_at(fake, admission->slot);
    slot->admission = *admission;
    slot->length = 0;
    for (int i = 0; i < admission->token_count; i++)
        append(fake, slot, step->words[admission->tokens_at + i]);
    memset(slot->banned, 0, sizeof slot->banned);
    for (int i = 0; i < admission->ban_count; i++) {
        int32_t token = step->words[admission->bans_at + i];
        slot->banned[token / 32] |= 1U << token % 32;
    }
    memset(slot->tables, 0xFF, sizeof(int) * MAX_CACHE_GROUPS * plan_table_pages(&fake->plan));
}

static FakeCell *cell_at(Fake *fake, const FakeSlot *slot, int group, int position) {
    int page = slot->tables[group * plan_table_pages(&fake->plan) + position / fake->plan.page_tokens];
    CHECK(page >= 0 && page < fake->plan.page_count);
    return &fake->cells[page * fake->plan.page_tokens + position % fake->plan.page_tokens];
}

static void write_rows(Fake *fake, const Entry *entry) {
    FakeSlot *slot = slot_at(fake, entry->slot);
    int end = entry->position + entry->rows;
    CHECK(slot->last_step != fake->submitted);
    slot->last_step = fake->submitted;
    CHECK(entry->rows > 0 && entry->scored <= entry->rows && entry->scored >= entry->samples);
    CHECK(entry->samples ? end == slot->length : end < slot->length);
    CHECK(entry->top <= fake->plan.limits.max_top);
    for (int group = 0; group < fake->program.cache_groups; group++)
        for (int at = entry->position; at < end; at++)
            *cell_at(fake, slot, group, at) =
                (FakeCell){slot->states[at] + group, fake->submitted, entry->slot};
}

static void read_rows(Fake *fake, const Entry *entry) {
    const FakeSlot *slot = slot_at(fake, entry->slot);
    for (int group = 0; group < fake->program.cache_groups; group++) {
        int window = fake->program.windows[group];
        for (int at = window ? MAX(0, entry->position - window + 1) : 0; at < entry->position + entry->rows;
             at++) {
            const FakeCell *cell = cell_at(fake, slot, group, at);
            CHECK(cell->value == slot->states[at] + group);
            CHECK(cell->step < fake->submitted || cell->slot == entry->slot);
        }
    }
}

static void draw(Fake *fake, FakeSlot *slot, const uint32_t *mask) {
    uint32_t allowed[2];
    bool bans = slot->length < slot->admission.ban_until;
    for (int i = 0; i < 2; i++) allowed[i] = (mask ? mask[i] : ~0U) & ~(bans ? slot->banned[i] : 0);
    append(fake, slot, fake_draw(slot->states[slot->length - 1], slot->admission.sampling.seed, allowed));
}

static void score_rows(Fake *fake, const uint32_t *masks) {
    StepResult *result = &fake->results[fake->submitted % STEPS_IN_FLIGHT];
    Score *scores = (Score *)result->scores;
    Alternative *top = (Alternative *)result->top;
    int count = 0;
    for (int i = 0; i < fake->entry_count; i++) {
        const Entry *entry = &fake->entries[i];
        FakeSlot *slot = slot_at(fake, entry->slot);
        CHECK(entry->mask < 0 || masks);
        if (entry->samples) draw(fake, slot, entry->mask < 0 ? NULL : masks + 2 * entry->mask);
        int end = entry->position + entry->rows;
        for (int row = end - entry->scored; row < end; row++, count++) {
            int32_t next = slot->history[row + 1];
            scores[count] = entry->top < 0 ? (Score){.token = next} : fake_score(slot->states[row], next);
            for (int place = 0; place < entry->top; place++)
                top[count * FAKE_MAX_TOP + place] = fake_alternative(slot->states[row], place);
        }
    }
    result->score_count = count;
}

static void submit(Backend *backend, const Step *step) {
    Fake *fake = (Fake *)backend;
    const Plan *plan = &fake->plan;
    CHECK(!fake->owes_masks && fake->submitted - fake->waited < STEPS_IN_FLIGHT);
    CHECK(!fake->failing_step || fake->waited < fake->failing_step);
    CHECK(step->word_count <= plan_max_words(plan) && step->page_count <= plan_max_page_updates(plan));
    CHECK(step->entry_count > 0 && step->entry_count <= plan->limits.max_slots);
    fake->overlaps += fake->submitted++ > fake->waited;
    for (int i = 0; i < step->admission_count; i++) admit(fake, step, &step->admissions[i]);
    for (const PageUpdate *update = step->pages; update < step->pages + step->page_count; update++) {
        CHECK(update->index < plan_table_pages(plan) && update->group < fake->program.cache_groups);
        slot_at(fake, update->slot)->tables[update->group * plan_table_pages(plan) + update->index] =
            update->page;
    }

    /* As on a GPU, every entry writes before any reads. */
    int rows = 0;
    for (int i = 0; i < step->entry_count; i++) {
        CHECK(step->entries[i].rows > 1 || rows == i);
        CHECK(step->entries[i].mask < step->mask_count);
        rows += step->entries[i].rows;
        write_rows(fake, &step->entries[i]);
    }
    CHECK(rows <= plan->limits.max_rows);
    for (int i = 0; i < step->entry_count; i++) read_rows(fake, &step->entries[i]);
    fake->rows_run += rows;
    fake->entry_count = step->entry_count;
    memcpy(fake->entries, step->entries, step->entry_count * sizeof(Entry));
    fake->owes_masks = step->mask_count > 0;
    if (!fake->owes_masks) score_rows(fake, NULL);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    Fake *fake = (Fake *)backend;
    CHECK(fake->owes_masks);
    fake->owes_masks = false;
    score_rows(fake, masks);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    Fake *fake = (Fake *)backend;
    CHECK(fake->waited + fake->owes_masks < fake->submitted);
    *result = fake->results[++fake->waited % STEPS_IN_FLIGHT];
    return fake->waited != fake->failing_step || error_set(error, "the device fell off the bus");
}

static void close_fake(Backend *backend) {
    Fake *fake = (Fake *)backend;
    CHECK(!fake->owes_masks && (fake->waited == fake->submitted || fake->waited == fake->failing_step));
    for (int i = 0; i < fake->plan.limits.max_slots; i++) {
        free(fake->slots[i].history);
        free(fake->slots[i].states);
        free(fake->slots[i].tables);
    }
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        free((void *)fake->results[i].scores);
        free((void *)fake->results[i].top);
    }
    free(fake->slots);
    free(fake->cells);
    free(fake->entries);
    free(fake);
}

Fake *fake_open(const Plan *plan, const int *windows, int groups) {
    const Limits *limits = &plan->limits;
    Fake *fake = xmalloc(sizeof *fake);
    *fake = (Fake){
        .backend = {.submit = submit,
                    .supply_masks = supply_masks,
                    .wait = wait_for_step,
                    .close = close_fake},
        .plan = *plan,
        .program = {.vocab = FAKE_VOCAB, .cache_groups = groups},
        .entries = xcalloc(limits->max_slots, sizeof(Entry)),
        .slots = xcalloc(limits->max_slots, sizeof(FakeSlot)),
        .cells = xcalloc(plan->page_count, plan->page_tokens * sizeof(FakeCell)),
    };
    fake->plan.limits.max_top = FAKE_MAX_TOP;
    memcpy(fake->program.windows, windows, groups * sizeof *windows);
    for (int i = 0; i < limits->max_slots; i++)
        fake->slots[i] =
            (FakeSlot){.history = xcalloc(limits->max_len, sizeof(int32_t)),
                       .states = xcalloc(limits->max_len, sizeof(uint64_t)),
                       .tables = xcalloc(plan_table_pages(plan), MAX_CACHE_GROUPS * sizeof(int))};
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        fake->results[i] = (StepResult){.scores = xcalloc(limits->max_rows, sizeof(Score)),
                                        .top = xcalloc(limits->max_rows, FAKE_MAX_TOP * sizeof(Alternative))};
    return fake;
}
