#include "backend/step_check.h"

static bool within(int64_t value, int64_t least, int64_t most) { return value >= least && value <= most; }

/* Records of `stride` words, each of which starts with an index below `bound`. */
static bool has_indices(const Step *step, int at, int count, int stride, int bound) {
    if (count < 0 || !within(at, 0, step->word_count - (int64_t)count * stride)) return false;
    for (int i = 0; i < count; i++)
        if (!within(step->words[at + i * stride], 0, bound - 1)) return false;
    return true;
}

static bool admission_fits(const Admission *admission, const Step *step, const Limits *limits, int vocab) {
    return within(admission->slot, 0, limits->max_slots - 1) &&
           within(admission->token_count, 1, limits->max_len) &&
           within(admission->prompt_count, 0, admission->token_count) &&
           admission->bias_count <= MAX_BIASES && admission->ban_count <= MAX_BANS &&
           has_indices(step, admission->tokens_at, admission->token_count, 1, vocab) &&
           has_indices(step, admission->biases_at, admission->bias_count, 2, vocab) &&
           has_indices(step, admission->bans_at, admission->ban_count, 1, vocab);
}

static bool update_fits(const PageUpdate *update, const Plan *plan, int groups) {
    return within(update->slot, 0, plan->limits.max_slots - 1) && within(update->group, 0, groups - 1) &&
           within(update->index, 0, plan_table_pages(plan) - 1) &&
           within(update->page, 0, plan->page_count - 1);
}

static bool verifying_fits(const Entry *entry, const Step *step, const Limits *limits) {
    int most = entry > step->entries ? entry[-1].rows : limits->drafts + 1;
    return limits->drafts && within(entry->rows, limits->varies_depth ? 1 : most, most) &&
           entry->scored == entry->rows && entry->samples;
}

static bool entry_fits(const Entry *entry, bool verifies, const Step *step, const Limits *limits) {
    if (verifies && !verifying_fits(entry, step, limits)) return false;
    return within(entry->slot, 0, limits->max_slots - 1) && entry->rows > 0 &&
           within(entry->position, 0, limits_positions(limits) - entry->rows) &&
           within(entry->samples, 0, 1) && within(entry->scored, entry->samples, entry->rows) &&
           within(entry->top, -1, limits->max_top) &&
           (entry->mask == -1 || within(entry->mask, 0, step->mask_count - (verifies ? entry->rows : 1)));
}

static bool state_copy_fits(const StateCopy *copy, const Step *step, const Plan *plan) {
    return within(copy->slot, 0, plan->limits.max_slots - 1) &&
           within(copy->position, 0, limits_positions(&plan->limits)) &&
           copy->position % plan->page_tokens == 0 &&
           has_indices(step, copy->pages_at, plan->snapshot_pages, 1, plan->page_count);
}

/* An index that a copy's kind does not name is 0. */
static bool copy_fits(const Copy *copy, const Plan *plan, int groups) {
    const TierPlan *tiers = &plan->tiers;
    bool needs_disk = copy->kind != COPY_SAVE && copy->kind != COPY_LOAD;
    return within(copy->id, 0, MAX_COPIES - 1) && within(copy->kind, 0, COPY_KINDS - 1) &&
           (within(copy->key.group, 0, groups - 1) ||
            (copy->key.group == SNAPSHOT_GROUP && plan->snapshot_pages)) &&
           within(copy->page, 0, plan->page_count - 1) && within(copy->host_page, 0, tiers->host_pages - 1) &&
           within(copy->disk_page, 0, needs_disk ? tiers->disk_pages - 1 : 0);
}

bool step_is_in_bounds(const Step *step, const Plan *plan, const Program *program) {
    const Limits *limits = &plan->limits;
    if (!within(step->admission_count, 0, limits->max_slots) ||
        !within(step->page_count, 0, plan_max_page_updates(plan)) ||
        !within(step->entry_count, 0, limits->max_slots) ||
        !within(step->word_count, 0, plan_max_words(plan)) || !within(step->copy_count, 0, MAX_COPIES) ||
        !within(step->state_copy_count, 0, plan_max_state_copies(plan)) ||
        !within(step->head_cut, 0, program->ranks > 1 ? 0 : HEAD_CUTS - 1) ||
        !within(step->verifying_count, 0, step->entry_count) ||
        !within(step->mask_count, 0, limits_decode_rows(limits)))
        return false;
    for (int i = 0; i < step->admission_count; i++)
        if (!admission_fits(&step->admissions[i], step, limits, program->vocab)) return false;
    for (int i = 0; i < step->page_count; i++)
        if (!update_fits(&step->pages[i], plan, program->cache_groups)) return false;
    for (int i = 0; i < step->copy_count; i++)
        if (!copy_fits(&step->copies[i], plan, program->cache_groups)) return false;
    for (int i = 0; i < step->state_copy_count; i++)
        if (!state_copy_fits(&step->state_copies[i], step, plan)) return false;
    int64_t rows = 0;
    for (int i = 0; i < step->entry_count; i++) {
        if (!entry_fits(&step->entries[i], i < step->verifying_count, step, limits)) return false;
        if (!within(step->entries[i].mtp_drafts, 0, program->draft_op_count ? limits->drafts : 0))
            return false;
        rows += step->entries[i].rows;
    }
    return rows <= limits->max_rows;
}
