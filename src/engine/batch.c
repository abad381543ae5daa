#include "engine/batch.h"

#include <string.h>

#include "base/memory.h"

enum { BIAS_WORDS = sizeof(TokenBias) / sizeof(int32_t) };

void batch_init(Batch *batch, const Layout *layout) {
    const Plan *plan = &layout->plan;
    *batch = (Batch){
        .layout = layout,
        .admissions = xcalloc(plan->limits.max_slots, sizeof(Admission)),
        .pages = xcalloc(plan_max_page_updates(plan), sizeof(PageUpdate)),
        .words = xcalloc(plan_max_words(plan), sizeof(int32_t)),
        .entries = xcalloc(plan->limits.max_slots, sizeof(Entry)),
        .copies = plan->tiers.host_pages ? xcalloc(MAX_COPIES, sizeof(Copy)) : NULL,
        .state_copies = xcalloc(plan_max_state_copies(plan), sizeof(StateCopy)),
        .sequences = xcalloc(plan->limits.max_slots, sizeof(Sequence *)),
    };
    batch_clear(batch);
}

void batch_free(Batch *batch) {
    free(batch->admissions);
    free(batch->pages);
    free(batch->words);
    free(batch->entries);
    free(batch->copies);
    free(batch->state_copies);
    free(batch->sequences);
}

void batch_clear(Batch *batch) {
    batch->step = (Step){.admissions = batch->admissions,
                         .pages = batch->pages,
                         .entries = batch->entries,
                         .words = batch->words,
                         .copies = batch->copies,
                         .state_copies = batch->state_copies};
}

static int ban_count(const Sequence *sequence) {
    return sequence->options.min_tokens ? sequence->options.stop_count : 0;
}

bool batch_has_room(const Batch *batch, const Sequence *sequence, int new_pages) {
    int words = batch->step.word_count + HELD_SNAPSHOTS * batch->layout->snapshot_pages;
    if (!sequence->announced)
        words += sequence->token_count + BIAS_WORDS * sequence->options.bias_count + ban_count(sequence);
    int updates = batch->step.page_count + new_pages;
    for (int group = 0; group < batch->layout->groups; group++)
        updates += sequence->tables[group].end - sequence->tables[group].sent;
    return words <= plan_max_words(&batch->layout->plan) &&
           updates <= plan_max_page_updates(&batch->layout->plan);
}

static int add_words(Batch *batch, const void *words, int count) {
    int at = batch->step.word_count;
    memcpy(batch->words + at, words, count * sizeof(int32_t));
    batch->step.word_count += count;
    return at;
}

static void add_admission(Batch *batch, const Sequence *sequence) {
    const SequenceOptions *options = &sequence->options;
    Admission *admission = &batch->admissions[batch->step.admission_count++];
    *admission = (Admission){
        .sampling = options->sampling,
        .slot = sequence->slot,
        .token_count = sequence->token_count,
        .prompt_count = options->prompt_count,
        .bias_count = options->bias_count,
        .ban_count = ban_count(sequence),
        .ban_until = options->prompt_count + options->min_tokens,
    };
    admission->tokens_at = add_words(batch, sequence->tokens, admission->token_count);
    admission->biases_at = add_words(batch, options->biases, BIAS_WORDS * admission->bias_count);
    admission->bans_at = add_words(batch, options->stop_tokens, admission->ban_count);
}

static void add_state_copy(Batch *batch, const Sequence *sequence, const Snapshot *snapshot, int position) {
    batch->state_copies[batch->step.state_copy_count++] =
        (StateCopy){.slot = sequence->slot,
                    .pages_at = add_words(batch, snapshot->pages, batch->layout->snapshot_pages),
                    .position = position};
}

void batch_prepare(Batch *batch, Sequence *sequence) {
    if (!sequence->announced) add_admission(batch, sequence);
    if (!sequence->announced && sequence->snapshot.at)
        add_state_copy(batch, sequence, &sequence->snapshot, RESTORE);

    /* With drafts, any of several entries may be the one that gets there. */
    int due = sequence->next_snapshot.at * batch->layout->plan.page_tokens;
    if (due > sequence->position) add_state_copy(batch, sequence, &sequence->next_snapshot, due);
    sequence->announced = true;
    for (int group = 0; group < batch->layout->groups; group++)
        for (PageTable *table = &sequence->tables[group]; table->sent < table->end; table->sent++)
            batch->pages[batch->step.page_count++] = (PageUpdate){.slot = sequence->slot,
                                                                  .group = group,
                                                                  .index = table->sent,
                                                                  .page = table->pages[table->sent]};
}

static void add_entry(Batch *batch, Sequence *sequence, Entry entry) {
    SequenceDrafts *drafting = &sequence->drafting;
    if (entry.samples) {
        entry.mtp_drafts = drafting->mtp_drafts = drafting->next_mtp_drafts;
        drafting->entries_without_mtp = entry.mtp_drafts ? 0 : drafting->entries_without_mtp + 1;
    }
    batch->sequences[batch->step.entry_count] = sequence;
    batch->entries[batch->step.entry_count++] = entry;
    sequence->rows = 0;
    sequence->samples_in_flight += entry.samples;
    sequence->entries_in_flight++;
}

void batch_add_entry(Batch *batch, Sequence *sequence) {
    const SequenceOptions *options = &sequence->options;
    int end = sequence->position + sequence->rows;
    Entry entry = {.slot = sequence->slot,
                   .position = sequence->position,
                   .rows = sequence->rows,
                   .top = -1,
                   .mask = -1};

    /* Rows that run again after a preemption are not scored again. */
    if (sequence_owes_prompt_scores(sequence) && end > sequence->scored_rows) {
        int scored_end = MIN(end, options->prompt_count - 1);
        entry.scored = scored_end - sequence->scored_rows;
        entry.top = options->prompt_top;
        sequence->scored_rows = scored_end;
    }
    if (end == sequence_device_length(sequence)) {
        entry.samples = 1;
        entry.scored++;
        if (options->logprobs) entry.top = MAX(entry.top, options->top);
        if (options->constraint) entry.mask = batch->step.mask_count++;
    }
    sequence->position = end;
    sequence->verifies = entry.samples && batch->layout->drafts;
    add_entry(batch, sequence, entry);
}

void batch_add_verifying(Batch *batch, Sequence *sequence) {
    const SequenceOptions *options = &sequence->options;
    Entry entry = {.slot = sequence->slot,
                   .position = sequence->position + sequence->drafts_in_flight,
                   .rows = sequence->rows,
                   .scored = sequence->rows,
                   .samples = 1,
                   .top = options->logprobs ? options->top : -1,
                   .mask = options->constraint ? batch->step.mask_count : -1};
    if (options->constraint) batch->step.mask_count += entry.rows;
    batch->step.verifying_count++;
    sequence->position++;
    sequence->drafting.depth = entry.rows - 1;
    sequence->drafts_in_flight += entry.rows - 1;
    add_entry(batch, sequence, entry);
}
