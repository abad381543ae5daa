/* Who runs when, and what the prefix cache saves. */
#include <string.h>

#include "base/memory.h"
#include "engine/client.h"

enum { PAGE = 16, ROWS = 256, SLOTS = 4 };

/* One group of full attention, and one more if there is a window. */
static Rig *open_rig(int max_len, int pages, int window, EngineOptions options) {
    Plan plan = {.limits = {.max_len = max_len, .max_slots = SLOTS, .max_rows = ROWS},
                 .page_tokens = PAGE,
                 .page_count = pages};
    return rig_open(fake_open(&plan, (int[]){0, window}, window ? 2 : 1), options);
}

static Client *submit(Rig *rig, uint64_t text, int prompt_count, int max_tokens) {
    return rig_submit(rig, rig_client(rig, text, prompt_count, max_tokens));
}

/* Runs a client alone and returns its cached tokens. */
static int run(Rig *rig, Client *client) {
    rig_submit(rig, client);
    rig_drain(rig);
    return client->finish.cached_tokens;
}

static int newest_step_rows(const Rig *rig) {
    int rows = 0;
    for (int i = 0; i < rig->fake->entry_count; i++) rows += rig->fake->entries[i].rows;
    return rows;
}

static void decoding_never_waits_for_the_host(void **state) {
    (void)state;
    Rig *rig = open_rig(1024, 64, 0, (EngineOptions){0});
    run(rig, rig_client(rig, 1, 10, 100));
    assert_int_equal(rig->fake->submitted, 100);
    assert_int_equal(rig->fake->overlaps, 99);
    assert_int_equal(rig->fake->rows_run, 109);
    rig_close(rig);
}

static void a_long_prefill_starves_neither_streams_nor_newcomers(void **state) {
    (void)state;
    enum { LONG = 65000 };
    Rig *rig = open_rig(65536, 5000, 0, (EngineOptions){0});
    Client *stream = submit(rig, 1, 10, 60000);
    while (!stream->output_count) rig_turn(rig);
    Client *slow = submit(rig, 2, LONG, 1), *quick = NULL;
    for (int turn = 0; !slow->finished; turn++) {
        if (turn == 20) quick = submit(rig, 3, 20, 1);
        if (turn == 22) assert_true(quick->finished);
        int before = stream->output_count;
        rig_turn(rig);
        assert_int_equal(stream->output_count, before + 1);
        assert_true(newest_step_rows(rig) <= ROWS * 3 / 4 + 1);
        const Entry *last = &rig->fake->entries[rig->fake->entry_count - 1];
        if (last->position > 7 * 8192) assert_true(last->rows <= ROWS * 3 / 32 + 1); /* late rows cost more */
    }
    assert_non_null(quick);
    rig_close(rig);
}

/* The long prompt's chunks have 1,536 rows and then fewer, until they are too short for FP8 inputs. */
static void streams_take_turns_with_steps_that_get_fp8_inputs(void **state) {
    (void)state;
    for (int drafts = 0; drafts <= 3; drafts += 3) {
        Plan plan = {.limits = {.max_len = 16384,
                                .max_slots = SLOTS,
                                .max_rows = 2048,
                                .drafts = drafts,
                                .fp8.codes = FP8_INPUT_CODES},
                     .page_tokens = PAGE,
                     .page_count = 2000};
        Rig *rig = rig_open(fake_open(&plan, (int[]){0}, 1), (EngineOptions){0});
        const Fake *fake = rig->fake;
        Client *stream = submit(rig, 1, 10, 500);
        while (!stream->output_count) rig_turn(rig);
        Client *slow = submit(rig, 2, 12000, 1);
        int rounded_steps = 0, mixed_steps = 0;
        for (bool rounded_before = false; !slow->finished;) {
            rig_turn(rig);
            Step step = {.entries = fake->entries,
                         .entry_count = fake->entry_count,
                         .verifying_count = fake->verifying_count};
            bool rounded = step_suits_fp8_inputs(&step);
            assert_int_equal(rounded, fake->entries[fake->entry_count - 1].rows >= FP8_INPUT_PROMPT_ROWS);
            assert_int_equal(rounded,
                             fake->entries[0].rows > 1 + drafts); /* every other step has the stream */
            assert_false(rounded && rounded_before);
            rounded_before = rounded;
            rounded_steps += rounded;
            mixed_steps += fake->entry_count == 2;
        }
        assert_true(rounded_steps >= 3 && mixed_steps >= 3);
        rig_close(rig);
    }
}

/* Streaming the absent experts lasts as long as 2,000 rows at the start of a sequence, or 250 late ones. */
static void chunks_stay_large_while_each_must_stream_experts(void **state) {
    (void)state;
    Plan plan = {.limits = {.max_len = 65536, .max_slots = SLOTS, .max_rows = ROWS},
                 .page_tokens = PAGE,
                 .page_count = 5000,
                 .time.model = {.dense.row = 1e-3, .fetch = {.seconds = 4, .held_share = 0.5}}};
    Rig *rig = rig_open(fake_open(&plan, (int[]){0}, 1), (EngineOptions){0});
    Client *stream = submit(rig, 1, 10, 60000);
    while (!stream->output_count) rig_turn(rig);
    Client *slow = submit(rig, 2, 65000, 1);
    int turns = 0;
    for (; !slow->finished; turns++) rig_turn(rig);
    assert_in_range(turns, 65000 / ROWS, 65000 / 250 + 2);
    rig_close(rig);
}

static void a_stream_of_short_prompts_does_not_starve_a_long_one(void **state) {
    (void)state;
    Rig *rig = open_rig(4096, 1000, 0, (EngineOptions){0});
    Client *slow = submit(rig, 0, 10 * ROWS, 1);
    for (int turn = 0; turn < 22; turn++) {
        submit(rig, 1 + turn, ROWS, 1);
        rig_turn(rig);
    }
    assert_true(slow->finished);
    rig_close(rig);
}

static void the_prefill_threshold_caps_a_chunk(void **state) {
    (void)state;
    Rig *rig = open_rig(1024, 64, 0, (EngineOptions){.long_prefill_threshold = 10});
    run(rig, rig_client(rig, 1, 100, 1));
    assert_int_equal(rig->fake->submitted, 10);
    rig_close(rig);
}

static void a_cached_prefix_leaves_no_holes_in_prompt_scores(void **state) {
    (void)state;
    Rig *rig = open_rig(8192, 1024, 0, (EngineOptions){0});
    for (int round = 0; round < 2; round++) {
        Client *client = rig_client(rig, 1, 8191, 1);
        client->options.prompt_logprobs = true;
        client->options.prompt_top = 1;
        run(rig, client);
        assert_int_equal(client->score_count, 8190);
    }
    assert_int_equal(run(rig, rig_client(rig, 1, 8191, 1)), 8192 - PAGE);
    rig_close(rig);
}

static void hits_cover_whole_pages_of_prompts_and_output(void **state) {
    (void)state;
    Rig *rig = open_rig(1024, 64, 0, (EngineOptions){0});
    Client *first = rig_client(rig, 1, 4 * PAGE, 2 * PAGE + 1);
    assert_int_equal(run(rig, first), 0);
    assert_int_equal(run(rig, rig_client(rig, 1, 4 * PAGE, 1)), 3 * PAGE);
    assert_int_equal(run(rig, rig_client(rig, 1, 4 * PAGE + 1, 1)), 4 * PAGE);
    Client *next_turn = rig_client(rig, 1, 8 * PAGE, 1);
    memcpy(next_turn->tokens, first->tokens, (6 * PAGE + 1) * sizeof(int32_t));
    assert_int_equal(run(rig, next_turn), 6 * PAGE);
    rig_close(rig);
}

static void salts_and_the_switch_keep_prompts_apart(void **state) {
    (void)state;
    static const char *const salts[] = {NULL, "a", "b", "a"};
    for (int off = 0; off < 2; off++) {
        Plan plan = {
            .limits = {.max_len = 1024, .max_slots = SLOTS, .max_rows = ROWS, .no_prefix_cache = off},
            .page_tokens = PAGE,
            .page_count = 64};
        Rig *rig = rig_open(fake_open(&plan, (int[]){0}, 1), (EngineOptions){0});
        for (int i = 0; i < 4; i++) {
            Client *client = rig_client(rig, 1, 2 * PAGE + 1, 1);
            client->options.cache_salt = salts[i];
            assert_int_equal(run(rig, client), i == 3 && !off ? 2 * PAGE : 0);
        }
        rig_close(rig);
    }
}

static void equal_prompts_that_arrive_together_are_computed_once(void **state) {
    (void)state;
    Rig *rig = open_rig(1024, 80, 0, (EngineOptions){0});
    for (int i = 0; i < SLOTS; i++) submit(rig, 1, 60 * PAGE + 1, 1);
    rig_drain(rig);
    assert_int_equal(rig->fake->rows_run, 60 * PAGE + SLOTS);
    rig_close(rig);
}

static void eviction_takes_the_end_of_the_oldest_prompt(void **state) {
    (void)state;
    Rig *rig = open_rig(10 * PAGE, 10, 0, (EngineOptions){0});
    for (int text = 1; text <= 3; text++) run(rig, rig_client(rig, text, 4 * PAGE, 1));
    assert_int_equal(run(rig, rig_client(rig, 1, 3 * PAGE, 1)), 2 * PAGE);
    assert_int_equal(run(rig, rig_client(rig, 3, 4 * PAGE + 1, 1)), 4 * PAGE);
    rig_close(rig);
}

static void a_hit_needs_its_window_and_no_more(void **state) {
    (void)state;
    enum { PAGES = 100 };
    /* Too few pages for the windowed group to keep a whole prompt. */
    Rig *rig = open_rig(PAGES * PAGE, PAGES + ROWS / PAGE + 4, 2 * PAGE, (EngineOptions){0});
    run(rig, rig_client(rig, 1, (PAGES - 1) * PAGE, 1));
    assert_int_equal(run(rig, rig_client(rig, 1, (PAGES - 1) * PAGE + 1, 1)), (PAGES - 1) * PAGE);
    assert_int_equal(run(rig, rig_client(rig, 1, 10 * PAGE + 1, 1)), 0);
    rig_close(rig);
}

static void the_last_in_rank_is_preempted(void **state) {
    (void)state;
    for (int by_priority = 0; by_priority < 2; by_priority++) {
        Rig *rig = open_rig(10 * PAGE, 10, 0, (EngineOptions){.by_priority = by_priority});
        Client *early = submit(rig, 1, 1, 8 * PAGE), *urgent = rig_client(rig, 2, 1, 8 * PAGE);
        urgent->options.priority = -1;
        rig_submit(rig, urgent);
        for (int turn = 0; turn <= 8 * PAGE; turn++) rig_turn(rig);
        assert_true(early->finished == !by_priority && urgent->finished == by_priority);
        rig_drain(rig);
        assert_int_equal(pipeline_stats(rig->pipeline).preemptions, 1);
        rig_close(rig);
    }
}

static void cancelling_frees_pages_at_once_and_keeps_the_work_cached(void **state) {
    (void)state;
    Rig *rig = open_rig(4096, 256, 0, (EngineOptions){0});
    Client *client = submit(rig, 1, 4000, 1);
    for (int turn = 0; turn < 3; turn++) rig_turn(rig);
    rig_cancel(rig, client);
    assert_true(pipeline_stats(rig->pipeline).cache_use == 0);
    assert_int_equal(run(rig, rig_client(rig, 1, 4000, 1)), 3 * ROWS);
    rig_close(rig);
}

static void allow_nothing(Constraint *constraint, int depth, uint32_t *mask) {
    (void)constraint, (void)depth;
    mask[FAKE_VOCAB / 32] = 1U << FAKE_VOCAB % 32; /* past the vocabulary */
}

static void a_dead_end_in_a_constraint_ends_only_its_sequence(void **state) {
    (void)state;
    Rig *rig = open_rig(1024, 64, 0, (EngineOptions){0});
    submit(rig, 1, 5, 20);
    Client *stuck = rig_client(rig, 2, 5, 20);
    client_constrain(stuck);
    stuck->constraint.fill_mask = allow_nothing;
    stuck->may_fail = true;
    run(rig, stuck);
    assert_int_equal(stuck->finish.reason, FINISH_ERROR);
    assert_non_null(strstr(stuck->finish.message, "allows no next token"));
    rig_close(rig);
}

enum { DEAD_END = 9 };

static void allow_all_until_a_dead_end(Constraint *constraint, int depth, uint32_t *mask) {
    if (((Client *)constraint)->accepted + depth < DEAD_END)
        memset(mask, 0xFF, mask_words(FAKE_VOCAB) * sizeof *mask);
}

static bool accept_all(Constraint *constraint, int32_t token) {
    (void)token;
    ((Client *)constraint)->accepted++;
    return true;
}

static void a_dead_end_among_drafts_ends_the_sequence_only_when_it_is_reached(void **state) {
    (void)state;
    for (uint64_t text = 0; text < 20; text++) {
        Plan plan = {{.max_len = 64, .max_slots = 1, .max_rows = ROWS, .drafts = 4}, PAGE, .page_count = 8};
        Rig *rig = rig_open(fake_open(&plan, (int[]){0}, 1), (EngineOptions){0});
        Client *stuck = rig_client(rig, text, 5, 20);
        client_constrain(stuck);
        stuck->constraint.fill_mask = allow_all_until_a_dead_end;
        stuck->constraint.accept = accept_all;
        stuck->may_fail = stuck->allows_all = true;
        run(rig, stuck);
        assert_int_equal(stuck->output_count, DEAD_END);
        assert_non_null(strstr(stuck->finish.message, "allows no next token"));
        rig_close(rig);
    }
}

static bool has_caught_up;

static bool lags_from_the_third_token(Constraint *constraint, bool token_in_flight) {
    return token_in_flight || (((Client *)constraint)->accepted >= 3 && !has_caught_up);
}

static void a_slow_constraint_holds_up_only_its_sequence(void **state) {
    (void)state;
    Rig *rig = open_rig(1024, 64, 0, (EngineOptions){0});
    Client *slow = rig_client(rig, 2, 5, 20);
    client_constrain(slow);
    slow->constraint.is_behind = lags_from_the_third_token;
    rig_submit(rig, slow);
    Client *other = submit(rig, 1, 5, 20);
    for (int turn = 0; turn < 25; turn++) rig_turn(rig);
    assert_true(other->finished);
    assert_int_equal(slow->output_count, 3);
    has_caught_up = true;
    rig_drain(rig);
    assert_int_equal(slow->output_count, 20);
    rig_close(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decoding_never_waits_for_the_host),
        cmocka_unit_test(a_long_prefill_starves_neither_streams_nor_newcomers),
        cmocka_unit_test(streams_take_turns_with_steps_that_get_fp8_inputs),
        cmocka_unit_test(chunks_stay_large_while_each_must_stream_experts),
        cmocka_unit_test(a_stream_of_short_prompts_does_not_starve_a_long_one),
        cmocka_unit_test(the_prefill_threshold_caps_a_chunk),
        cmocka_unit_test(a_cached_prefix_leaves_no_holes_in_prompt_scores),
        cmocka_unit_test(hits_cover_whole_pages_of_prompts_and_output),
        cmocka_unit_test(salts_and_the_switch_keep_prompts_apart),
        cmocka_unit_test(equal_prompts_that_arrive_together_are_computed_once),
        cmocka_unit_test(eviction_takes_the_end_of_the_oldest_prompt),
        cmocka_unit_test(a_hit_needs_its_window_and_no_more),
        cmocka_unit_test(the_last_in_rank_is_preempted),
        cmocka_unit_test(cancelling_frees_pages_at_once_and_keeps_the_work_cached),
        cmocka_unit_test(a_dead_end_in_a_constraint_ends_only_its_sequence),
        cmocka_unit_test(a_dead_end_among_drafts_ends_the_sequence_only_when_it_is_reached),
        cmocka_unit_test(a_slow_constraint_holds_up_only_its_sequence),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
