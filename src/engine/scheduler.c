#include "engine/scheduler.h"

#include "base/clock.h"
#include "base/memory.h"
#include "engine/budget.h"
#include "engine/loading.h"
#include "engine/snapshots.h"

void scheduler_init(Scheduler *scheduler, const Layout *layout, EngineStats *stats) {
    int max_slots = layout->plan.limits.max_slots;
    *scheduler = (Scheduler){
        .layout = layout,
        .waiting.by_priority = layout->by_priority,
        .running.by_priority = layout->by_priority,
        .free_slots = xcalloc(max_slots, sizeof(int)),
        .scratch = xcalloc(max_slots, sizeof(Sequence *)),
        .stats = stats,
    };
    cache_init(&scheduler->cache, layout, stats->tiers);
    depth_init(&scheduler->depths, layout);
    for (int i = 0; i < max_slots; i++) scheduler->free_slots[i] = max_slots - 1 - i;
}

void scheduler_free(Scheduler *scheduler) {
    cache_free(&scheduler->cache);
    depth_free(&scheduler->depths);
    sequence_queue_free(&scheduler->waiting);
    sequence_queue_free(&scheduler->running);
    free(scheduler->free_slots);
    free(scheduler->scratch);
}

static int free_slot_count(const Scheduler *scheduler) {
    return scheduler->layout->plan.limits.max_slots - scheduler->running.count;
}

void scheduler_add(Scheduler *scheduler, Sequence *sequence) {
    sequence->refused_spare = -1;
    sequence_queue_add(&scheduler->waiting, sequence);
}

static void stop_running(Scheduler *scheduler, Sequence *sequence, bool preempted) {
    cache_detach(&scheduler->cache, sequence, preempted);
    scheduler->free_slots[free_slot_count(scheduler)] = sequence->slot;
    sequence_queue_remove(&scheduler->running, sequence);
    sequence->slot = NO_SLOT;
    sequence->announced = sequence->verifies = false;
    if (!scheduler->running.count)
        CHECK(pages_available(scheduler->cache.pool) == scheduler->layout->plan.page_count);
}

void scheduler_remove(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->slot == NO_SLOT)
        sequence_queue_remove(&scheduler->waiting, sequence);
    else
        stop_running(scheduler, sequence, false);
}

void scheduler_preempt(Scheduler *scheduler, Sequence *sequence) {
    stop_running(scheduler, sequence, true);
    scheduler_add(scheduler, sequence);
}

static void check_loads(Scheduler *scheduler) {
    for (int i = scheduler->running.count - 1; i >= 0; i--) {
        Sequence *sequence = scheduler->running.items[i];
        if (sequence_is_loading(sequence) && !loading_check(&scheduler->cache, sequence))
            scheduler_preempt(scheduler, sequence);
    }
}

static bool has_leader(const Scheduler *scheduler, const Sequence *follower) {
    for (int i = 0; i < scheduler->running.count; i++)
        if (cache_will_supply(&scheduler->cache, scheduler->running.items[i], follower)) return true;
    return false;
}

/* Admits in order of precedence while whole histories fit, so that prefills do not preempt one another. */
static void admit(Scheduler *scheduler) {
    SequenceQueue *waiting = &scheduler->waiting;
    if (!waiting->count || !free_slot_count(scheduler)) return;
    int spare = pages_available(scheduler->cache.pool);
    for (int i = 0; i < scheduler->running.count; i++)
        spare -= cache_promised(&scheduler->cache, scheduler->running.items[i]);

    /* One whose prefix another is computing or loading lets others pass, but a slot stays free for it. */
    int passed = 0;
    while (passed < waiting->count && passed < free_slot_count(scheduler)) {
        Sequence *sequence = waiting->items[passed];
        if (sequence->entries_in_flight) return; /* just preempted: its history is not all known yet */
        if (has_leader(scheduler, sequence)) {
            passed++;
            continue;
        }
        /* A lookup is as long as the prompt, so it is not repeated until it might end differently. */
        if (spare <= sequence->refused_spare) return;
        if (!cache_attach(&scheduler->cache, sequence, &spare)) {
            sequence->refused_spare = spare;
            return;
        }
        sequence->slot = scheduler->free_slots[free_slot_count(scheduler) - 1];
        sequence_queue_remove(waiting, sequence);
        sequence_queue_add(&scheduler->running, sequence);
    }
}

/* Preempts from the last in precedence up until `pages` are available. The first in precedence always
 * succeeds, since any sequence fits alone: that rules out livelock. */
static bool make_room(Scheduler *scheduler, const Sequence *sequence, int pages) {
    while (pages_available(scheduler->cache.pool) < pages) {
        Sequence *victim = scheduler->running.items[scheduler->running.count - 1];
        if (victim == sequence) return false;
        scheduler->stats->preemptions += victim->announced && victim->position < sequence_row_limit(victim);
        scheduler_preempt(scheduler, victim);
    }
    return true;
}

static void note_first_step(Scheduler *scheduler, Sequence *sequence) {
    sequence->timings.scheduled = clock_seconds();
    sequence->cached_tokens = sequence->position;
    scheduler->stats->prompt_tokens += sequence->options.prompt_count;
    if (!scheduler->layout->prefix_cache) return;
    scheduler->stats->prefix_queries += sequence->options.prompt_count;
    scheduler->stats->prefix_hits += sequence->cached_tokens;
    cache_count_hit(&scheduler->cache, sequence);
}

static bool sits_out(const Sequence *sequence) {
    Constraint *constraint = sequence->options.constraint;
    return constraint && constraint->is_behind &&
           constraint->is_behind(constraint, sequence->samples_in_flight);
}

/* The pages that it would evict may still be on their way to host memory. */
static bool gets_pages(Scheduler *scheduler, const Batch *batch, const Sequence *sequence) {
    int missing = cache_missing(&scheduler->cache, sequence);
    if (!batch_has_room(batch, sequence, missing) || !make_room(scheduler, sequence, missing)) return false;
    bool ready = !missing || saver_make_ready(&scheduler->cache.saver, missing) == missing;
    scheduler->sat_out |= !ready;
    return ready;
}

static void continue_loading(Scheduler *scheduler, Sequence *sequence) {
    scheduler->sat_out = true;
    if (sequence->loading.unasked && make_room(scheduler, sequence, 1))
        loading_ask(&scheduler->cache, sequence);
}

static bool has_prompt_rows(const Sequence *sequence) { return sequence->rows > 1 && !sequence->verifies; }

/* FP8 inputs are for all rows of a step, and rows that decode keep 16 bits. So the two take turns. */
static void separate_long_prompts(Scheduler *scheduler) {
    const SequenceQueue *running = &scheduler->running;
    int prompt_rows = 0, stream_rows = 0;
    for (int i = 0; i < running->count; i++)
        *(has_prompt_rows(running->items[i]) ? &prompt_rows : &stream_rows) += running->items[i]->rows;
    bool streams_turn = scheduler->streams_waited;
    scheduler->streams_waited = false;
    if (prompt_rows < FP8_INPUT_PROMPT_ROWS || !stream_rows) return;

    for (int i = 0; i < running->count; i++)
        if (has_prompt_rows(running->items[i]) == streams_turn) running->items[i]->rows = 0;
    scheduler->streams_waited = !streams_turn;
    scheduler->sat_out = true;
}

/* In the order that step.h asks for. */
static void add_entries(const Scheduler *scheduler, Batch *batch) {
    const SequenceQueue *running = &scheduler->running;
    for (int rows = scheduler->layout->drafts + 1; rows > 0; rows--)
        for (int i = 0; i < running->count; i++)
            if (running->items[i]->rows == rows && running->items[i]->verifies)
                batch_add_verifying(batch, running->items[i]);
    for (int i = 0; i < running->count; i++)
        if (running->items[i]->rows == 1) batch_add_entry(batch, running->items[i]);
    for (int i = 0; i < running->count; i++)
        if (running->items[i]->rows > 1) batch_add_entry(batch, running->items[i]);
}

bool scheduler_next(Scheduler *scheduler, Batch *batch) {
    const SequenceQueue *running = &scheduler->running;
    check_loads(scheduler);
    admit(scheduler);
    int head_cut = depth_choose(&scheduler->depths, running);
    budget_share_rows(scheduler->layout, running, scheduler->scratch);
    scheduler->sat_out = false;
    if (scheduler->layout->plan.limits.fp8.codes) separate_long_prompts(scheduler);

    /* In order of precedence, so that a victim never has a part in this step. */
    batch_clear(batch);
    batch->step.head_cut = head_cut;
    for (int i = 0; i < running->count; i++) {
        Sequence *sequence = running->items[i];
        if (sequence_is_loading(sequence)) continue_loading(scheduler, sequence);
        if (sits_out(sequence)) {
            sequence->rows = 0;
            scheduler->sat_out = true;
        }
        if (!sequence->rows) continue;
        snapshot_limit_rows(scheduler->layout, sequence);
        if (!gets_pages(scheduler, batch, sequence)) {
            sequence->rows = 0;
            continue;
        }
        if (sequence->timings.scheduled == 0) note_first_step(scheduler, sequence);
        cache_extend(&scheduler->cache, sequence);
        batch_prepare(batch, sequence);
    }
    add_entries(scheduler, batch);

    /* The pages that this step fills can be copied only with the next. */
    saver_advance(&scheduler->cache.saver);
    batch->step.copy_count = tiers_send(&scheduler->cache.tiers, batch->copies);
    for (int i = 0; i < batch->step.entry_count; i++) cache_settle(&scheduler->cache, batch->sequences[i]);
    return batch->step.entry_count > 0 || batch->step.copy_count > 0;
}
