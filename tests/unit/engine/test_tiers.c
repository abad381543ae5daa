/* The policies of docs/dev/engine.md. */
#include <string.h>

#include "base/memory.h"
#include "engine/client.h"

enum { PAGE = 4, ROWS = 2 * PAGE, SLOTS = 4 };
enum { PROMPT_PAGES = 40, PROMPT = PROMPT_PAGES * PAGE + 1, HIT = PROMPT - 1, MAX_LEN = 2 * PROMPT };

typedef struct {
    double device, host; /* in prompts; a host of 0 only serves the disk */
    FakeDisk *disk;
    int window; /* of a second group, or 0 for none */
} Sizes;

static Rig *open_rig(Sizes sizes) {
    Plan plan = {.limits = {.max_len = MAX_LEN, .max_slots = SLOTS, .max_rows = ROWS},
                 .page_tokens = PAGE,
                 .page_count = (int)(sizes.device * PROMPT_PAGES) + 1,
                 .page_bytes = 4 << 20};
    Fake *fake = fake_open(&plan, (int[]){0, sizes.window}, sizes.window ? 2 : 1);
    if (!sizes.host && !sizes.disk) return rig_open(fake, (EngineOptions){0});
    int host_pages = sizes.host > 0 ? (int)(sizes.host * PROMPT_PAGES) : 4;
    FakeTiers *tiers = fake_tiers_open(fake, host_pages, sizes.host > 0, sizes.disk);
    tiers->most_waits = 2;
    return rig_open_tiered(tiers, (EngineOptions){0});
}

static FakeDisk *new_disk(double prompts) { return fake_disk_new((int)(prompts * PROMPT_PAGES), PAGE); }

static Client *submit(Rig *rig, uint64_t text, int max_tokens) {
    return rig_submit(rig, rig_client(rig, text, PROMPT, max_tokens));
}

/* Runs a prompt alone, and returns its cached tokens. */
static int run(Rig *rig, uint64_t text) {
    Client *client = submit(rig, text, 1);
    rig_drain(rig);
    return client->finish.cached_tokens;
}

static void run_each(Rig *rig, uint64_t first_text, int count) {
    for (int i = 0; i < count; i++) run(rig, first_text + i);
}

static void turn_until_finished(Rig *rig, const Client *client) {
    for (int turns = 0; !client->finished; turns++) {
        assert_true(turns < 10000);
        rig_turn(rig);
    }
}

static TierStats stats_of(const Rig *rig, Tier tier) { return pipeline_stats(rig->pipeline).tiers[tier]; }

static void host_memory_adds_to_the_device_even_if_it_is_smaller(void **state) {
    (void)state;
    Rig *rig = open_rig((Sizes){.device = 6, .host = 2.5});
    run_each(rig, 1, 8);
    for (int round = 0; round < 3; round++)
        for (int text = 1; text <= 8; text++) assert_int_equal(run(rig, text), HIT);
    assert_true(stats_of(rig, TIER_HOST).hit_tokens > 0);
    rig_close(rig);
}

static void the_disk_outlasts_the_engine_and_damage_cuts_a_hit_short(void **state) {
    (void)state;
    FakeDisk *disk = new_disk(3);
    Rig *rig = open_rig((Sizes){.device = 2.5, .disk = disk});
    turn_until_finished(rig, submit(rig, 1, 1));
    rig_close(rig);

    rig = open_rig((Sizes){.device = 2.5, .disk = disk});
    assert_int_equal(run(rig, 1), HIT);
    assert_int_equal(stats_of(rig, TIER_DISK).hit_tokens, HIT);
    assert_int_equal(rig->tiers->finished[COPY_WRITE], 0);
    rig_close(rig);

    rig = open_rig((Sizes){.device = 2.5, .disk = disk});
    disk->stored[10].key.hash[0]++;
    assert_int_equal(run(rig, 1), 10 * PAGE);
    assert_int_equal(stats_of(rig, TIER_DISK).failed_loads, 1);
    assert_int_equal(rig->tiers->finished[COPY_WRITE], PROMPT_PAGES - 10);
    rig_close(rig);
    fake_disk_free(disk);
}

static void the_order_of_eviction_outlasts_the_engine(void **state) {
    (void)state;
    FakeDisk *disk = new_disk(2);
    const uint64_t texts[] = {1, 2, 1, 3, 1, 2};
    const int hits[] = {0, 0, HIT, 0, HIT, 0};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        Rig *rig = open_rig((Sizes){.device = 2.5, .disk = disk});
        assert_int_equal(run(rig, texts[i]), hits[i]);
        rig_close(rig);
    }
    fake_disk_free(disk);
}

static void a_sequence_that_loads_holds_up_no_other(void **state) {
    (void)state;
    Rig *rig = open_rig((Sizes){.device = 2.5, .host = 8});
    run_each(rig, 1, 4);
    rig->tiers->stuck[COPY_LOAD] = true;
    Client *loading = submit(rig, 1, 1);
    turn_until_finished(rig, submit(rig, 9, 5));
    assert_false(loading->output_count);
    rig->tiers->stuck[COPY_LOAD] = false;
    rig_drain(rig);
    assert_int_equal(loading->finish.cached_tokens, HIT);
    rig_close(rig);
}

static void a_disk_that_takes_no_writes_holds_up_nobody(void **state) {
    (void)state;
    for (int host = 0; host < 2; host++) {
        FakeDisk *disk = new_disk(20);
        Rig *rig = open_rig((Sizes){.device = 2.5, .host = host, .disk = disk});
        rig->tiers->stuck[COPY_WRITE] = true;
        for (int text = 1; text < 12; text++) turn_until_finished(rig, submit(rig, text, 1));
        rig->tiers->stuck[COPY_WRITE] = false;
        rig_close(rig);
        fake_disk_free(disk);
    }
}

static void equal_prompts_that_arrive_together_are_loaded_once(void **state) {
    (void)state;
    Rig *rig = open_rig((Sizes){.device = 3, .host = 8});
    run_each(rig, 1, 5);
    Client *clients[] = {submit(rig, 1, 1), submit(rig, 1, 1), submit(rig, 1, 1)};
    rig_drain(rig);
    for (int i = 0; i < 3; i++) assert_int_equal(clients[i]->finish.cached_tokens, HIT);
    assert_int_equal(rig->tiers->finished[COPY_LOAD], PROMPT_PAGES);
    rig_close(rig);
}

static void a_preempted_sequence_comes_back_from_host_memory(void **state) {
    (void)state;
    uint64_t extra_rows[2];
    for (int host = 0; host < 2; host++) {
        Rig *rig = open_rig((Sizes){.device = 2.2, .host = 4 * host});
        submit(rig, 1, PROMPT);
        submit(rig, 2, PROMPT);
        rig_drain(rig);
        assert_int_equal(pipeline_stats(rig->pipeline).preemptions, 1);
        extra_rows[host] = rig->fake->rows_run - 2 * (uint64_t)(MAX_LEN - 1);
        rig_close(rig);
    }
    assert_true(extra_rows[0] > PROMPT / 2 && extra_rows[1] <= PAGE);
}

/* In prompts a round, once the first two have passed. */
static double hits_of_turns(Rig *rig, uint64_t first_text, int agents) {
    enum { ROUNDS = 3 };
    run_each(rig, first_text, agents);
    run_each(rig, first_text, agents);
    int tokens = 0;
    for (int i = 0; i < ROUNDS * agents; i++) tokens += run(rig, first_text + i % agents);
    return (double)tokens / HIT / ROUNDS;
}

/* Plain LRU would give none. One prompt's room goes to whoever is computing. */
static void agents_past_the_capacity_keep_most_of_what_fits(void **state) {
    (void)state;
    for (int agents = 7; agents <= 16; agents += 3) {
        FakeDisk *disk = new_disk(6);
        const Sizes sizes[] = {{.device = 6}, {.device = 3, .host = 3.25}, {.device = 2.5, .disk = disk}};
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            Rig *rig = open_rig(sizes[i]);
            assert_true(hits_of_turns(rig, 1, agents) >= 4.5);

            /* Those that kept their place give it up once they fall silent. */
            assert_true(hits_of_turns(rig, 100, 5) == 5);
            rig_close(rig);
        }
        fake_disk_free(disk);
    }
}

static void a_new_or_long_rested_conversation_displaces_idle_ones(void **state) {
    (void)state;
    Rig *rig = open_rig((Sizes){.device = 3});
    run_each(rig, 1, 16);
    for (uint64_t text = 1; text <= 17; text += 16) {
        assert_int_equal(run(rig, text), 0);
        run(rig, 50 + text);
        assert_int_equal(run(rig, text), HIT);
    }
    rig_close(rig);
}

static FakeDisk *disk_with_prompts(int count) {
    FakeDisk *disk = new_disk(2 * count);
    Rig *rig = open_rig((Sizes){.device = 2.5, .disk = disk});
    run_each(rig, 1, count);
    rig_close(rig);
    return disk;
}

static void a_disk_slower_than_computing_is_left_and_tried_again_later(void **state) {
    (void)state;
    FakeDisk *disk = disk_with_prompts(16);
    Rig *rig = open_rig((Sizes){.device = 4, .disk = disk});
    rig->tiers->seconds[COPY_READ] = 10;
    rig->tiers->most_results = 1;
    assert_in_range(run(rig, 1), PAGE, HIT / 2);
    assert_int_equal(run(rig, 2), 0);
    assert_int_equal(rig->tiers->finished[COPY_READ], PROMPT_PAGES);

    rig->tiers->seconds[COPY_READ] = 0;
    for (int text = 3; text < 16; text++) run(rig, text);
    assert_int_equal(run(rig, 16), HIT);
    rig_close(rig);
    fake_disk_free(disk);
}

static void a_disk_that_stops_answering_is_left(void **state) {
    (void)state;
    FakeDisk *disk = disk_with_prompts(3);
    Rig *rig = open_rig((Sizes){.device = 4, .disk = disk});
    rig->layout.read_patience_seconds = 0;
    rig->tiers->stuck[COPY_READ] = true;
    for (int text = 1; text <= 2; text++) turn_until_finished(rig, submit(rig, text, 1));
    rig->tiers->stuck[COPY_READ] = false;
    rig_drain(rig);
    assert_int_equal(rig->tiers->finished[COPY_READ], PROMPT_PAGES);
    assert_int_equal(run(rig, 3), HIT);
    rig_close(rig);
    fake_disk_free(disk);
}

static void windows_are_saved_where_prompts_end_and_fork(void **state) {
    (void)state;
    enum { WINDOW_PAGES = 2, FORK = 20 * PAGE };
    FakeDisk *disk = new_disk(8);
    const int hits[] = {0, HIT, 0, FORK};
    for (int i = 0; i < 4; i++) {
        Rig *rig = open_rig((Sizes){.device = 2.5, .disk = disk, .window = WINDOW_PAGES * PAGE});
        Client *client = rig_client(rig, 1, PROMPT, 1);
        if (i >= 2) client->tokens[FORK] = (client->tokens[FORK] + i) % FAKE_VOCAB;
        rig_submit(rig, client);
        rig_drain(rig);
        assert_int_equal(client->finish.cached_tokens, hits[i]);
        if (i == 0) assert_int_equal(rig->tiers->finished[COPY_WRITE], PROMPT_PAGES + WINDOW_PAGES + 1);
        rig_close(rig);
    }
    fake_disk_free(disk);
}

static void a_reset_empties_every_tier_but_spares_running_sequences(void **state) {
    (void)state;
    FakeDisk *disk = new_disk(8);
    Rig *rig = open_rig((Sizes){.device = 2.5, .host = 2, .disk = disk});
    run_each(rig, 1, 6);
    Client *running = submit(rig, 7, 1);
    rig_turn(rig);
    assert_false(pipeline_reset_cache(rig->pipeline, false));
    rig_cancel(rig, running);
    assert_true(pipeline_reset_cache(rig->pipeline, false) && pipeline_is_resetting(rig->pipeline));
    rig_drain(rig);
    assert_true(!pipeline_is_resetting(rig->pipeline) && pipeline_reset_succeeded(rig->pipeline));
    for (Tier tier = TIER_DEVICE; tier < TIER_COUNT; tier++)
        assert_int_equal(stats_of(rig, tier).cached_pages, 0);
    for (int page = 0; page < disk->pages; page++) assert_int_equal(disk->stored[page].stamp, 0);
    for (int text = 6; text > 0; text--) assert_int_equal(run(rig, text), 0);
    rig_close(rig);
    fake_disk_free(disk);
}

static void a_prefix_may_have_more_pages_than_copies_can_be_under_way(void **state) {
    (void)state;
    enum { LONG = MAX_COPIES + 100 };
    Plan plan = {.limits = {.max_len = LONG + 1, .max_slots = 1, .max_rows = LONG},
                 .page_tokens = 1,
                 .page_count = LONG + 1};
    FakeDisk *disk = fake_disk_new(2 * LONG, 1);
    for (int restarts = 0; restarts < 2; restarts++) {
        FakeTiers *tiers = fake_tiers_open(fake_open(&plan, (int[]){0}, 1), 3 * LONG, true, disk);
        Rig *rig = rig_open_tiered(tiers, (EngineOptions){0});
        for (int i = 0; i < 3; i++) {
            Client *client = rig_submit(rig, rig_client(rig, i % 2, LONG, 1));
            rig_drain(rig);
            assert_int_equal(client->finish.cached_tokens, restarts || i == 2 ? LONG - 1 : 0);
        }
        rig_close(rig);
    }
    fake_disk_free(disk);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(host_memory_adds_to_the_device_even_if_it_is_smaller),
        cmocka_unit_test(the_disk_outlasts_the_engine_and_damage_cuts_a_hit_short),
        cmocka_unit_test(the_order_of_eviction_outlasts_the_engine),
        cmocka_unit_test(a_sequence_that_loads_holds_up_no_other),
        cmocka_unit_test(a_disk_that_takes_no_writes_holds_up_nobody),
        cmocka_unit_test(equal_prompts_that_arrive_together_are_loaded_once),
        cmocka_unit_test(a_preempted_sequence_comes_back_from_host_memory),
        cmocka_unit_test(agents_past_the_capacity_keep_most_of_what_fits),
        cmocka_unit_test(a_new_or_long_rested_conversation_displaces_idle_ones),
        cmocka_unit_test(a_disk_slower_than_computing_is_left_and_tried_again_later),
        cmocka_unit_test(a_disk_that_stops_answering_is_left),
        cmocka_unit_test(windows_are_saved_where_prompts_end_and_fork),
        cmocka_unit_test(a_reset_empties_every_tier_but_spares_running_sequences),
        cmocka_unit_test(a_prefix_may_have_more_pages_than_copies_can_be_under_way),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
