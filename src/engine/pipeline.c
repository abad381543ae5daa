#include "engine/pipeline.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/draft_gain.h"
#include "engine/masks.h"
#include "engine/scheduler.h"

/* With nothing to compute: while a sequence waits for a mask or a copy, and while none does. */
enum { WAITING_POLL_MICROSECONDS = 200, IDLE_POLL_MICROSECONDS = 500 };

enum { CLOSING_SECONDS = 10 }; /* for the disk */

static const char NO_TOKEN_ALLOWED[] =
    "the output constraint allows no next token, or is too slow to find one";

struct Pipeline {
    const Layout *layout;
    Backend *backend;
    EventList *events;
    Scheduler scheduler;
    SequenceQueue unfinished;       /* by id; a finished sequence lives on while a batch names it */
    Batch batches[STEPS_IN_FLIGHT]; /* a ring */
    int oldest, in_flight;
    double retired_at;
    uint32_t *masks; /* [limits_decode_rows][mask_words] */
    EngineStats stats;
    Error failure;
};

static Event event_of(const Sequence *sequence, EventKind kind) {
    return (Event){.kind = kind,
                   .id = sequence->id,
                   .owner = sequence->options.owner,
                   .cached_tokens = sequence->cached_tokens,
                   .timings = sequence->timings,
                   .stop_token = -1};
}

static void finish(Pipeline *pipeline, Sequence *sequence, FinishReason reason, const char *message) {
    sequence->finished = true;
    sequence->timings.finished = clock_seconds();
    Event event = event_of(sequence, EVENT_FINISH);
    event.reason = reason;
    event.message = message;
    if (reason == FINISH_STOP) event.stop_token = sequence->tokens[sequence->token_count - 1];
    events_add(pipeline->events, &event);
    scheduler_remove(&pipeline->scheduler, sequence);
    sequence_queue_remove(&pipeline->unfinished, sequence);
    sequence_drop_constraint(sequence);
}

static void free_if_done(Sequence *sequence) {
    if (sequence->finished && !sequence->entries_in_flight) sequence_free(sequence);
}

static void finish_all(Pipeline *pipeline, FinishReason reason, const char *message) {
    while (pipeline->unfinished.count) {
        Sequence *sequence = pipeline->unfinished.items[pipeline->unfinished.count - 1];
        finish(pipeline, sequence, reason, message);
        free_if_done(sequence);
    }
}

/* Ends the sequence if the score has no token. */
static bool fails_on(Pipeline *pipeline, Sequence *sequence, TokenLogprob score) {
    if (score.token >= 0 && score.token < pipeline->layout->vocab) return false;
    const char *cause =
        score.token == NOT_FINITE
            ? "the model's logits are NaN or infinite; its checkpoint may be damaged, or a value overflowed"
            : "the model produced no valid token";
    log_error("A request failed: %s", cause);
    finish(pipeline, sequence, FINISH_ERROR, cause);
    return true;
}

static void report_token(Pipeline *pipeline, Sequence *sequence, TokenLogprob score, const TopLogprob *top,
                         bool extra) {
    const SequenceOptions *options = &sequence->options;
    if (fails_on(pipeline, sequence, score)) return;
    if (options->constraint && !options->constraint->accept(options->constraint, score.token)) {
        finish(pipeline, sequence, FINISH_ERROR, "the output constraint refused the sampled token");
        return;
    }
    if (sequence->token_count == options->prompt_count) sequence->timings.first_token = clock_seconds();
    Event event = event_of(sequence, EVENT_TOKEN);
    event.position = sequence->token_count;
    event.score = options->logprobs ? score : (TokenLogprob){.token = score.token};
    event.top = top;
    event.top_count = options->logprobs ? options->top : 0;
    event.extra = extra;
    bool stops = sequence_stops_at(sequence, score.token);
    event.last = stops || event.position == sequence_row_limit(sequence);
    event.reason = stops ? FINISH_STOP : FINISH_LENGTH;
    if (stops) event.stop_token = score.token;
    events_add(pipeline->events, &event);
    pipeline->stats.output_tokens++;

    sequence_append(sequence, pipeline->layout, score.token);
    if (sequence->slot != NO_SLOT) cache_settle(&pipeline->scheduler.cache, sequence);
    if (event.last) finish(pipeline, sequence, event.reason, NULL);
}

static const TopLogprob *top_of(const Pipeline *pipeline, const Entry *entry, const StepResult *result,
                                int at) {
    return entry->top > 0 ? result->top + (size_t)at * pipeline->layout->plan.limits.max_top : NULL;
}

/* In these two, the entry's scores start at index `at` of the result. */
static void report_entry(Pipeline *pipeline, Sequence *sequence, const Entry *entry, const StepResult *result,
                         int at) {
    int end = entry->position + entry->rows;
    bool ends_unsampled = !entry->samples && end == sequence_row_limit(sequence);
    for (int position = end - entry->scored + 1; position <= end; position++, at++) {
        CHECK(result->scores && at < result->score_count);
        const TopLogprob *top = top_of(pipeline, entry, result, at);
        if (entry->samples && position == end) {
            report_token(pipeline, sequence, result->scores[at], top, false);
            return;
        }
        if (fails_on(pipeline, sequence, result->scores[at])) return;
        Event event = event_of(sequence, EVENT_PROMPT_SCORE);
        event.position = position;
        event.score = result->scores[at];
        event.top = top;
        event.top_count = sequence->options.prompt_top;
        event.last = ends_unsampled && position == end;
        event.reason = FINISH_LENGTH;
        events_add(pipeline->events, &event);
    }
    if (ends_unsampled) finish(pipeline, sequence, FINISH_LENGTH, NULL);
}

static void report_verified(Pipeline *pipeline, Sequence *sequence, const Entry *entry,
                            const StepResult *result, int at, DraftGain *gain) {
    CHECK(result->scores && at + entry->rows <= result->score_count);
    DraftStats *stats = &pipeline->stats.drafts;
    int drafts = MIN(sequence->drafting.count, entry->rows - 1);
    int accepted = 0;
    while (accepted < drafts && result->scores[at + accepted + 1].token != REJECTED)
        stats->accepted_at[accepted++]++;
    stats->entries++;
    stats->with_drafts += drafts > 0;
    stats->drafted += drafts;
    stats->accepted += accepted;
    draft_gain_add(gain, &pipeline->layout->plan.time, entry, drafts, accepted);

    for (int row = 0; row <= accepted && !sequence->finished; row++) {
        sequence->position += row > 0;
        if (entry->mask >= 0 && row == sequence->masked_rows)
            finish(pipeline, sequence, FINISH_ERROR, NO_TOKEN_ALLOWED);
        else
            report_token(pipeline, sequence, result->scores[at + row],
                         top_of(pipeline, entry, result, at + row), row > 0);
    }
}

/* A token that the head's cut left out says nothing of the MTP layer. */
static void judge_drafts(const Layout *layout, Sequence *sequence, int depth) {
    SequenceDrafts *own = &sequence->drafting;
    const int32_t *tokens = sequence->tokens + own->latest.length;
    int known = MIN(sequence->token_count - own->latest.length, layout->drafts);
    int by_mtp = 0;
    while (by_mtp < MIN(known, own->from_mtp) && tokens[by_mtp] < head_tokens(layout->vocab, own->head_cut))
        by_mtp++;
    acceptance_judge(&own->latest, &own->drafts, by_mtp, depth, tokens, known);
    acceptance_see(&own->latest, tokens, known, layout->vocab);
}

/* Judges the drafts that the entry found, and puts its own in their place. */
static void replace_drafts(const Layout *layout, Sequence *sequence, const Step *step, int index,
                           const Drafts *drafts) {
    const Entry *entry = &step->entries[index];
    SequenceDrafts *own = &sequence->drafting;
    own->earlier = own->latest;
    if (index < step->verifying_count) judge_drafts(layout, sequence, entry->rows - 1);
    acceptance_expect(&own->latest, drafts, sequence->token_count);
    own->drafts = *drafts;
    own->from_mtp = entry->mtp_drafts;
    own->head_cut = step->head_cut;

    int most = sequence->samples_in_flight ? own->depth : depth_limit(layout, sequence);
    for (own->count = 0; own->count < most && drafts->tokens[own->count] != NO_DRAFT; own->count++)
        CHECK(drafts->tokens[own->count] >= 0 && drafts->tokens[own->count] < layout->vocab);
}

static void take_drafts(const Layout *layout, Sequence *sequence, const Batch *batch,
                        const StepResult *result, int index) {
    CHECK(result->drafts || !layout->drafts);
    if (layout->drafts) replace_drafts(layout, sequence, &batch->step, index, &result->drafts[index]);
    Constraint *constraint = sequence->options.constraint;
    if (constraint)
        constraint->expect(constraint, sequence->drafting.drafts.tokens, sequence->drafting.count);
}

/* Waits for the oldest step. Once the device has failed, it only forgets the step. */
static void retire(Pipeline *pipeline) {
    const Batch *batch = &pipeline->batches[pipeline->oldest];
    StepResult result = {0};
    if (!pipeline->stats.failure &&
        !pipeline->backend->wait(pipeline->backend, &result, &pipeline->failure)) {
        pipeline->stats.failure = pipeline->failure.message;
        finish_all(pipeline, FINISH_ERROR, pipeline->stats.failure);
    }
    Cache *cache = &pipeline->scheduler.cache;
    double now = clock_seconds();
    costs_note_step(&cache->tiers.costs, &batch->step, now - MAX(batch->submitted_at, pipeline->retired_at));
    pipeline->retired_at = now;
    if (!pipeline->stats.failure) cache_take_results(cache, &result);
    if (result.experts.lookups) pipeline->stats.experts = result.experts;

    DraftGain gain = {0};
    int at = 0;
    for (int i = 0; i < batch->step.entry_count; i++) {
        const Entry *entry = &batch->entries[i];
        Sequence *sequence = batch->sequences[i];
        sequence->samples_in_flight -= entry->samples;
        sequence->entries_in_flight--;
        bool verified = i < batch->step.verifying_count;
        if (verified) sequence->drafts_in_flight -= entry->rows - 1;
        if (!sequence->finished && !sequence->discards) {
            if (verified)
                report_verified(pipeline, sequence, entry, &result, at, &gain);
            else
                report_entry(pipeline, sequence, entry, &result, at);
        }
        if (!sequence->finished && !sequence->discards && entry->samples)
            take_drafts(pipeline->layout, sequence, batch, &result, i);
        sequence->discards = false;
        at += entry->scored;
        free_if_done(sequence);
    }
    draft_gain_report(&gain, &pipeline->layout->plan.time, batch->step.head_cut, &pipeline->stats.drafts);
    pipeline->oldest = (pipeline->oldest + 1) % STEPS_IN_FLIGHT;
    pipeline->in_flight--;
}

/* The device's history will take a token that no mask has checked, so the sequence needs its slot anew. */
static bool leaves_if_late(Pipeline *pipeline, Sequence *sequence) {
    Constraint *constraint = sequence->options.constraint;
    bool has_output = sequence->token_count > sequence->options.prompt_count;
    if (!has_output || !constraint->is_late || !constraint->is_late(constraint)) return false;
    sequence->discards = true;
    pipeline->stats.preemptions++;
    scheduler_preempt(&pipeline->scheduler, sequence);
    return true;
}

/* The newest step's masks depend on the tokens of those before it. Its model runs meanwhile. */
static void supply_masks(Pipeline *pipeline, const Batch *batch) {
    while (pipeline->in_flight > 1) retire(pipeline);
    int vocab = pipeline->layout->vocab;
    size_t words = mask_words(vocab);
    for (int i = 0; i < batch->step.entry_count; i++) {
        if (batch->entries[i].mask < 0) continue;
        Sequence *sequence = batch->sequences[i];
        uint32_t *mask = pipeline->masks + batch->entries[i].mask * words;
        int rows = i < batch->step.verifying_count ? batch->entries[i].rows : 1;
        bool samples = !sequence->finished && !leaves_if_late(pipeline, sequence);
        int filled = sequence->masked_rows = samples ? masks_fill(sequence, rows, vocab, mask) : 0;
        if (samples && !filled) finish(pipeline, sequence, FINISH_ERROR, NO_TOKEN_ALLOWED);
        /* What the other rows sample is discarded. */
        memset(mask + filled * words, 0xFF, (rows - filled) * words * sizeof *mask);
    }
    pipeline->backend->supply_masks(pipeline->backend, pipeline->masks);
}

static void count_step(EngineStats *stats, const Step *step) {
    int rows = 0, bucket = 0;
    for (int i = 0; i < step->entry_count; i++) rows += step->entries[i].rows;
    while (bucket < STEP_BUCKETS - 1 && rows > 1 << bucket) bucket++;
    stats->steps++;
    stats->step_rows += rows;
    stats->steps_by_rows[bucket]++;
}

static void submit(Pipeline *pipeline, Batch *batch) {
    batch->submitted_at = clock_seconds();
    pipeline->backend->submit(pipeline->backend, &batch->step);
    pipeline->in_flight++;
    if (batch->step.entry_count) count_step(&pipeline->stats, &batch->step);
}

/* The results of copies come with steps, so an empty one asks for them. */
static void wait_without_work(Pipeline *pipeline, Batch *empty) {
    bool copying = pipeline->scheduler.cache.tiers.total > 0;
    if (pipeline->scheduler.sat_out) {
        usleep(WAITING_POLL_MICROSECONDS);
    } else {
        CHECK(!pipeline->unfinished.count);
        if (copying) usleep(IDLE_POLL_MICROSECONDS);
    }
    if (!copying) return;
    submit(pipeline, empty);
    retire(pipeline);
}

void pipeline_turn(Pipeline *pipeline) {
    Batch *batch = &pipeline->batches[(pipeline->oldest + pipeline->in_flight) % STEPS_IN_FLIGHT];
    if (pipeline->stats.failure || !scheduler_next(&pipeline->scheduler, batch)) {
        if (pipeline->in_flight)
            retire(pipeline);
        else if (!pipeline->stats.failure)
            wait_without_work(pipeline, batch);
        return;
    }
    submit(pipeline, batch);
    if (batch->step.mask_count) supply_masks(pipeline, batch);
    if (pipeline->in_flight == STEPS_IN_FLIGHT) retire(pipeline);
}

void pipeline_add(Pipeline *pipeline, Sequence *sequence) {
    sequence_queue_add(&pipeline->unfinished, sequence);
    scheduler_add(&pipeline->scheduler, sequence);
    if (pipeline->stats.failure)
        finish(pipeline, sequence, FINISH_ERROR, pipeline->stats.failure);
    else if (!sequence_row_limit(sequence))
        finish(pipeline, sequence, FINISH_LENGTH, NULL);
    free_if_done(sequence);
}

void pipeline_cancel(Pipeline *pipeline, SequenceId id) {
    Sequence *sequence = sequence_queue_find(&pipeline->unfinished, id);
    if (!sequence) return;
    finish(pipeline, sequence, FINISH_CANCELLED, NULL);
    free_if_done(sequence);
}

bool pipeline_is_idle(const Pipeline *pipeline) {
    return !pipeline->unfinished.count && !pipeline->in_flight &&
           (pipeline->stats.failure || !cache_has_work(&pipeline->scheduler.cache));
}

bool pipeline_reset_cache(Pipeline *pipeline, bool preempt) {
    Scheduler *scheduler = &pipeline->scheduler;
    if (pipeline->stats.failure || pipeline_is_resetting(pipeline) || (scheduler->running.count && !preempt))
        return false;
    pipeline->stats.preemptions += scheduler->running.count;
    while (scheduler->running.count) scheduler_preempt(scheduler, scheduler->running.items[0]);
    cache_clear(&scheduler->cache);
    return true;
}

bool pipeline_is_resetting(const Pipeline *pipeline) {
    return !pipeline->stats.failure && pipeline->scheduler.cache.tiers.under_way[COPY_CLEAR];
}

bool pipeline_reset_succeeded(const Pipeline *pipeline) {
    return !pipeline->stats.failure && !pipeline->scheduler.cache.tiers.clear_failed;
}

EngineStats pipeline_stats(const Pipeline *pipeline) {
    const Scheduler *scheduler = &pipeline->scheduler;
    int page_count = pipeline->layout->plan.page_count;
    EngineStats stats = pipeline->stats;
    stats.running = scheduler->running.count;
    stats.waiting = scheduler->waiting.count;
    stats.cache_use = (double)(page_count - pages_available(scheduler->cache.pool)) / page_count;
    stats.page_bytes = pipeline->layout->plan.page_bytes;
    stats.pending_copies = scheduler->cache.tiers.total + scheduler->cache.saver.count;
    for (Tier tier = TIER_DEVICE; tier < TIER_COUNT; tier++) {
        stats.tiers[tier].pages = layout_tier_pages(pipeline->layout, tier);
        if (stats.tiers[tier].pages)
            stats.tiers[tier].cached_pages = pages_keyed(scheduler->cache.tiers.pools[tier]);
    }
    return stats;
}

Pipeline *pipeline_open(const Layout *layout, Backend *backend, EventList *events) {
    const Limits *limits = &layout->plan.limits;
    CHECK(limits->max_slots > 0 && limits->max_rows >= limits_decode_rows(limits));
    Pipeline *pipeline = xcalloc(1, sizeof *pipeline);
    pipeline->layout = layout;
    pipeline->backend = backend;
    pipeline->events = events;
    pipeline->masks = xcalloc(limits_decode_rows(limits), mask_words(layout->vocab) * sizeof(uint32_t));
    scheduler_init(&pipeline->scheduler, layout, &pipeline->stats);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) batch_init(&pipeline->batches[i], layout);
    return pipeline;
}

static void finish_writing(Pipeline *pipeline) {
    double deadline = clock_seconds() + CLOSING_SECONDS;
    while (!pipeline->stats.failure && saver_owes_disk(&pipeline->scheduler.cache.saver)) {
        if (clock_seconds() > deadline) {
            log_warning("The disk did not take the last pages of the cache within %d s", CLOSING_SECONDS);
            return;
        }
        pipeline_turn(pipeline);
    }
}

void pipeline_close(Pipeline *pipeline) {
    finish_all(pipeline, FINISH_CANCELLED, NULL);
    finish_writing(pipeline);
    while (pipeline->in_flight) retire(pipeline);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) batch_free(&pipeline->batches[i]);
    scheduler_free(&pipeline->scheduler);
    sequence_queue_free(&pipeline->unfinished);
    free(pipeline->masks);
    free(pipeline);
}
