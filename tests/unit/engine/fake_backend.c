#include "engine/fake_backend.h"

#include <string.h>

#include "backend/step_check.h"
#include "base/memory.h"
#include "base/mix.h"

uint64_t fake_advance(uint64_t state, int32_t token) { return mix64(state ^ mix64((uint64_t)token)); }

int32_t fake_sample(uint64_t state, uint64_t seed, const uint32_t *allowed) {
    int first = (int)(mix64(state + seed) % FAKE_VOCAB);
    for (int i = 0; i < FAKE_VOCAB; i++) {
        int token = (first + i) % FAKE_VOCAB;
        if (allowed[token / 32] >> token % 32 & 1) return token;
    }
    return -1;
}

TokenLogprob fake_score(uint64_t state, int32_t token) {
    uint64_t bits = fake_advance(state, token);
    return (TokenLogprob){
        .token = token, .logprob = -(float)(bits >> 44), .rank = 1 + (int)(bits % FAKE_VOCAB)};
}

TopLogprob fake_alternative(uint64_t state, int place) {
    return (TopLogprob){.token = (int)((state + place) % FAKE_VOCAB), .logprob = -(float)(state >> 44)};
}

static FakeSlot *slot_at(Fake *fake, int slot) {
    CHECK(slot >= 0 && slot < fake->plan.limits.max_slots);
    return &fake->slots[slot];
}

static void put(Fake *fake, FakeSlot *slot, int position, int32_t token) {
    CHECK(position < limits_positions(&fake->plan.limits));
    slot->states[position] = fake_advance(position ? slot->states[position - 1] : 0, token);
    slot->history[position] = token;
}

static void append(Fake *fake, FakeSlot *slot, int32_t token) { put(fake, slot, slot->length++, token); }

static void admit(Fake *fake, const Step *step, const Admission *admission) {
    CHECK(admission->tokens_at + admission->token_count <= step->word_count);
    CHECK(admission->bans_at + admission->ban_count <= step->word_count);
    FakeSlot *slot = slot_at(fake, admission->slot);
    slot->admission = *admission;
    slot->length = 0;
    slot->has_drafts = false;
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

static FakeCell *snapshot_cell(Fake *fake, int page, int index) {
    return &fake->cells[page * fake->plan.page_tokens + index];
}

static uint64_t snapshot_value(uint64_t recurrent, int part) { return ~recurrent + part; }

static void restore(Fake *fake, FakeSlot *slot, const int32_t *pages) {
    slot->recurrent = ~snapshot_cell(fake, pages[0], 0)->value;
    for (int part = 0; part < fake->plan.snapshot_pages; part++)
        for (int i = 0; i < fake->plan.page_tokens; i++) {
            const FakeCell *cell = snapshot_cell(fake, pages[part], i);
            CHECK(cell->value == snapshot_value(slot->recurrent, part) && cell->step < fake->submitted);
        }
}

static void take_state_copies(Fake *fake, const Step *step) {
    for (int i = 0; i < step->entry_count; i++) slot_at(fake, step->entries[i].slot)->snapshot_position = 0;
    for (int i = 0; i < step->state_copy_count; i++) {
        StateCopy copy = step->state_copies[i];
        FakeSlot *slot = slot_at(fake, copy.slot);
        CHECK(slot->last_step == fake->submitted);
        if (copy.position == RESTORE) {
            restore(fake, slot, step->words + copy.pages_at);
            continue;
        }
        CHECK(!slot->snapshot_position);
        slot->snapshot_position = copy.position;
        memcpy(slot->snapshot_pages, step->words + copy.pages_at, fake->plan.snapshot_pages * sizeof(int));
    }
}

static void advance_recurrent(Fake *fake, FakeSlot *slot, int position, int accepted_end) {
    CHECK(position == 0 || slot->recurrent == slot->states[position - 1]);
    slot->recurrent = slot->states[accepted_end - 1];
    if (slot->snapshot_position <= position || slot->snapshot_position > accepted_end) return;
    for (int part = 0; part < fake->plan.snapshot_pages; part++)
        for (int i = 0; i < fake->plan.page_tokens; i++)
            *snapshot_cell(fake, slot->snapshot_pages[part], i) =
                (FakeCell){.value = snapshot_value(slot->states[slot->snapshot_position - 1], part),
                           .step = fake->submitted};
}

static void write_rows(Fake *fake, const Entry *entry) {
    FakeSlot *slot = slot_at(fake, entry->slot);
    int end = entry->position + entry->rows;
    CHECK(slot->last_step != fake->submitted);
    slot->last_step = fake->submitted;
    CHECK(entry->rows > 0 && entry->scored <= entry->rows && entry->scored >= entry->samples);
    int length = slot->length + (slot->has_drafts ? entry->rows - 1 : 0);
    CHECK(entry->samples ? end == length : end < length);
    CHECK(entry->top <= fake->plan.limits.max_top);
    for (int group = 0; group < fake->program.cache_groups; group++)
        for (int at = entry->position; at < end; at++)
            *cell_at(fake, slot, group, at) =
                (FakeCell){slot->states[at] + group, fake->submitted, entry->slot, NO_DRAFT};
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
            if (fake->program.draft_op_count && at < entry->position)
                CHECK(cell->next == slot->history[at + 1]);
        }
    }
}

static int32_t draw(const FakeSlot *slot, int position, const uint32_t *mask) {
    uint32_t allowed[2];
    bool bans = position < slot->admission.ban_until;
    for (int i = 0; i < 2; i++) allowed[i] = (mask ? mask[i] : ~0U) & ~(bans ? slot->banned[i] : 0);
    return fake_sample(slot->states[position - 1], slot->admission.sampling.seed, allowed);
}

/* Returns the end of the accepted rows. */
static int draw_tokens(Fake *fake, const Entry *entry, bool verifies, const uint32_t *masks) {
    FakeSlot *slot = slot_at(fake, entry->slot);
    int end = entry->position + entry->rows;
    if (!entry->samples) return end;
    CHECK(entry->mask < 0 || masks);
    for (int row = 0;; row++, fake->accepted++) {
        int32_t draft = verifies && slot->length < end ? slot->history[slot->length] : NO_DRAFT;
        int32_t token = draw(slot, slot->length, entry->mask < 0 ? NULL : masks + 2 * (entry->mask + row));
        append(fake, slot, token);
        if (draft == NO_DRAFT || token != draft) return slot->length - 1;
    }
}

/* Drafts are right by a chance that changes with the seed and every so many positions. */
static int32_t guess(const Fake *fake, const FakeSlot *slot, int position, uint64_t source) {
    static const int SPELLS[] = {0, 6, 7, 8};
    int right_of_8 =
        SPELLS[mix64(slot->admission.sampling.seed + position / 32 + 8 * source) % COUNT_OF(SPELLS)];
    if (fake->chance_of_8) right_of_8 = fake->chance_of_8(position);
    int32_t token = draw(slot, position, NULL);
    return (int)(mix64(slot->states[position - 1] + source) % 8) < right_of_8 ? token
                                                                              : (token + 1) % FAKE_VOCAB;
}

/* The history is random, so lookup's drafts are made up too, beside a match of any length. */
static void make_drafts(Fake *fake, const Entry *entry, int accepted_end, Drafts *drafts) {
    FakeSlot *slot = slot_at(fake, entry->slot);
    int count = fake->plan.limits.drafts;
    for (int group = 0; fake->program.draft_op_count && group < fake->program.cache_groups; group++) {
        for (int at = entry->position; at < accepted_end; at++)
            cell_at(fake, slot, group, at)->next = slot->history[at + 1];
        for (int j = 1; entry->samples && j < count; j++)
            *cell_at(fake, slot, group, slot->length - 2 + j) = (FakeCell){.next = NO_DRAFT};
    }
    slot->has_drafts = entry->samples && count;
    if (!slot->has_drafts) return;

    uint64_t luck = mix64(slot->states[slot->length - 1]);
    *drafts = (Drafts){0};
    if (!fake->chance_of_8) drafts->match_length = (int)(luck % (MAX_NGRAM + 1));
    int offered = fake->chance_of_8 ? 0 : (int)((luck >> 8) % (2 * MAX_DRAFTS));
    for (int j = 0; j < count; j++) {
        int position = slot->length + j;
        drafts->looked_up[j] = j < offered ? guess(fake, slot, position, 0) : NO_DRAFT;
        drafts->tokens[j] = j < entry->mtp_drafts ? guess(fake, slot, position, 1) : drafts->looked_up[j];
        put(fake, slot, position, drafts->tokens[j]);
    }
}

static void score_rows(Fake *fake, const uint32_t *masks) {
    StepResult *result = &fake->results[fake->submitted % STEPS_IN_FLIGHT];
    TokenLogprob *scores = (TokenLogprob *)result->scores;
    TopLogprob *top = (TopLogprob *)result->top;
    int count = 0;
    for (int i = 0; i < fake->entry_count; i++) {
        const Entry *entry = &fake->entries[i];
        FakeSlot *slot = slot_at(fake, entry->slot);
        int end = entry->position + entry->rows;
        int accepted_end = draw_tokens(fake, entry, i < fake->verifying_count, masks);
        if (fake->plan.snapshot_pages) advance_recurrent(fake, slot, entry->position, accepted_end);
        for (int row = end - entry->scored; row < end; row++, count++) {
            int32_t next = row < accepted_end ? slot->history[row + 1] : REJECTED;
            scores[count] =
                entry->top < 0 ? (TokenLogprob){.token = next} : fake_score(slot->states[row], next);
            for (int place = 0; place < entry->top; place++)
                top[count * FAKE_MAX_TOP + place] = fake_alternative(slot->states[row], place);
        }
        make_drafts(fake, entry, accepted_end, (Drafts *)result->drafts + i);
    }
    result->score_count = count;
}

/* Checks an entry's place in the step, after `rows` rows. */
static Entry take_entry(Fake *fake, const Step *step, int index, int rows) {
    Entry entry = step->entries[index];
    const FakeSlot *slot = slot_at(fake, entry.slot);
    CHECK(slot->has_drafts == (index < step->verifying_count));
    CHECK(entry.mask < 0 || entry.mask + (slot->has_drafts ? entry.rows : 1) <= step->mask_count);
    if (!slot->has_drafts) {
        CHECK(entry.rows > 1 || index == step->verifying_count || step->entries[index - 1].rows == 1);
        return entry;
    }
    CHECK(rows + entry.rows <= limits_decode_rows(&fake->plan.limits));
    fake->depths[entry.rows - 1]++;
    fake->mtp_depths[entry.mtp_drafts]++;
    CHECK(entry.position >= slot->length - 1);
    entry.position = slot->length - 1;
    return entry;
}

static void submit(Backend *backend, const Step *step) {
    Fake *fake = (Fake *)backend;
    const Plan *plan = &fake->plan;
    CHECK(!fake->owes_masks && fake->submitted - fake->waited < STEPS_IN_FLIGHT);
    CHECK(!fake->failing_step || fake->waited < fake->failing_step);
    CHECK(step->entry_count > 0 && step_is_in_bounds(step, plan, &fake->program));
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
        fake->entries[i] = take_entry(fake, step, i, rows);
        rows += fake->entries[i].rows;
        write_rows(fake, &fake->entries[i]);
    }
    CHECK(rows <= plan->limits.max_rows && step->mask_count <= limits_decode_rows(&plan->limits));
    for (int i = 0; i < step->entry_count; i++) read_rows(fake, &fake->entries[i]);
    take_state_copies(fake, step);
    fake->rows_run += rows;
    fake->entry_count = step->entry_count;
    fake->verifying_count = step->verifying_count;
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
        free((void *)fake->results[i].drafts);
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
            (FakeSlot){.history = xcalloc(limits_positions(limits), sizeof(int32_t)),
                       .states = xcalloc(limits_positions(limits), sizeof(uint64_t)),
                       .tables = xcalloc(plan_table_pages(plan), MAX_CACHE_GROUPS * sizeof(int))};
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        fake->results[i] = (StepResult){.scores = xcalloc(limits->max_rows, sizeof(TokenLogprob)),
                                        .top = xcalloc(limits->max_rows, FAKE_MAX_TOP * sizeof(TopLogprob)),
                                        .drafts = xcalloc(limits->max_slots, sizeof(Drafts))};
    return fake;
}
