/* Random traffic on random layouts with barely enough pages, half of them with lower tiers and a third with
 * recurrent state. The fake back end checks every page that is read or copied, and the clients every event.
 */
#include <string.h>

#include "base/memory.h"
#include "base/mix.h"
#include "engine/client.h"

enum { SEEDS = 3000, CLIENTS = 40 };

static int below(uint64_t *random, int bound) {
    CHECK(bound > 0);
    return (int)(mix64((*random)++) % (uint64_t)bound);
}

/* `*disk` is NULL, and the caller's to free, or else what the same seed left there before. */
static FakeTiers *random_tiers(Fake *fake, uint64_t *random, FakeDisk **disk) {
    int page_count = fake->plan.page_count;
    int disk_pages = below(random, 3) ? 1 + below(random, 6 * page_count) : 0;
    if (disk_pages && !*disk) *disk = fake_disk_new(disk_pages, fake->plan.page_tokens);
    bool keeps_host = !disk_pages || below(random, 3);
    FakeTiers *tiers = fake_tiers_open(fake, 2 + below(random, 3 * page_count), keeps_host, *disk);
    tiers->most_waits = below(random, 2) ? 1 : below(random, 20);
    tiers->failure_odds = below(random, 3) ? 0 : 2 + below(random, 20);
    tiers->random = *random;
    return tiers;
}

/* From a device on which rows are nearly free to one on which few drafts pay. */
static StepTime random_time(uint64_t *random) {
    StepTime time = {.model = {.dense.reading = 1, .record = {1e-3, 1e-4}, .layers = {1}}};
    time.model.dense.row = 1.0 / (1 << below(random, 8));
    time.mtp.dense.reading = 0.01 * below(random, 6);
    time.skips_missing = below(random, 2);
    time.graph_entries = below(random, 4);
    time.graph_depth = below(random, 4);
    time.ungraphed_extra = 0.1 * below(random, 3);
    return time;
}

static Rig *random_rig(uint64_t *random, FakeDisk **disk) {
    Plan plan = {.page_tokens = 1 + below(random, 8)};
    plan.limits.max_len = 2 + below(random, 100);
    plan.limits.max_slots = 1 + below(random, 8);
    plan.limits.drafts = below(random, 2) ? 0 : 1 + below(random, MAX_DRAFTS);
    plan.limits.varies_depth = plan.limits.drafts && below(random, 3);
    plan.limits.max_rows = limits_decode_rows(&plan.limits) + below(random, 24);
    plan.limits.no_prefix_cache = !below(random, 6);
    plan.time = random_time(random);
    Program program = {.cache_groups = 1 + below(random, 3)};
    program.draft_op_count = plan.limits.drafts ? below(random, 2) : 0;
    for (int group = 0; group < program.cache_groups; group++)
        program.windows[group] = below(random, 2) ? 1 + below(random, 30) : 0;
    plan.snapshot_pages = below(random, 3) ? 0 : 1 + below(random, FAKE_MAX_SNAPSHOT_PAGES);
    while (engine_capacity(&plan, &program).longest < plan.limits.max_len) plan.page_count++;
    if (below(random, 3)) plan.page_count += below(random, 2 * plan.page_count);

    EngineOptions options = {.by_priority = !below(random, 3)};
    options.long_prefill_threshold = below(random, 4) ? 0 : 1 + below(random, 8);
    Fake *fake = fake_open(&plan, program.windows, program.cache_groups);
    fake->program.draft_op_count = program.draft_op_count;
    if (plan.limits.no_prefix_cache || below(random, 5) < 2) return rig_open(fake, options);
    return rig_open_tiered(random_tiers(fake, random, disk), options);
}

static bool waits_for_each_token(Constraint *constraint, bool token_in_flight) {
    (void)constraint;
    return token_in_flight;
}

/* What is drawn without a mask mostly breaks the grammar, so the client would see any trace of it. */
static uint64_t late_asks, late_masks;

static bool is_sometimes_late(Constraint *constraint) {
    assert_true(((Client *)constraint)->accepted > 0);
    bool late = mix64(late_asks++) % 4 == 0;
    late_masks += late;
    return late;
}

static void submit_random(Rig *rig, uint64_t *random) {
    int max_len = rig->layout.plan.limits.max_len;
    int max_tokens = below(random, 8) ? 1 + below(random, max_len) : 0;
    int prompt_count = 1 + below(random, max_len - (max_tokens > 0));
    Client *client = rig_client(rig, below(random, 3), prompt_count, max_tokens);
    if (below(random, 2)) { /* a next turn, or a fork, of an earlier conversation */
        const Client *earlier = rig->clients[below(random, rig->client_count)];
        int known = MIN(prompt_count, earlier->options.prompt_count + earlier->output_count);
        if (below(random, 2)) known = below(random, known + 1);
        memmove(client->tokens, earlier->tokens, known * sizeof(int32_t));
    }
    SequenceOptions *options = &client->options;
    options->sampling.seed = below(random, 2);
    options->stop_count = below(random, 3);
    for (int i = 0; i < options->stop_count; i++) client->stops[i] = below(random, FAKE_VOCAB);
    options->min_tokens = below(random, 3) ? 0 : below(random, max_len);
    options->logprobs = !below(random, 3);
    options->top = below(random, FAKE_MAX_TOP + 1);
    options->prompt_logprobs = !below(random, 4);
    options->prompt_top = below(random, FAKE_MAX_TOP + 1);
    options->priority = below(random, 3);
    options->cache_salt = below(random, 8) ? NULL : "salt";
    if (!below(random, 8)) client_constrain(client);
    if (!below(random, 3)) client->constraint.is_behind = waits_for_each_token;
    if (below(random, 2)) client->constraint.is_late = is_sometimes_late;
    client->may_fail = rig->fake->failing_step > 0;
    rig_submit(rig, client);
}

static void run_traffic(Rig *rig, uint64_t *random, bool cancels) {
    int pause = 2 + below(random, 20);
    while (rig->client_count < CLIENTS) {
        submit_random(rig, random);
        for (int turns = below(random, pause); turns > 0; turns--) {
            rig_turn(rig);
            if (cancels && !below(random, pause))
                rig_cancel(rig,
                           rig->clients[rig->client_count - 1 - below(random, MIN(rig->client_count, 8))]);
            if (cancels && !below(random, 40 * pause)) pipeline_reset_cache(rig->pipeline, below(random, 2));
        }
    }
}

static void every_sequence_gets_what_it_would_alone(void **state) {
    (void)state;
    uint64_t preemptions = 0, hits = 0, overlaps = 0, accepted = 0, rejected = 0;
    uint64_t depths[MAX_DRAFTS + 1] = {0}, mtp_depths[MAX_DRAFTS + 1] = {0};
    TierStats tiers[TIER_COUNT] = {0};
    uint64_t recurrent_hits[TIER_COUNT] = {0};
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        uint64_t random = seed << 32;
        FakeDisk *disk = NULL;
        Rig *rig = random_rig(&random, &disk);
        run_traffic(rig, &random, seed % 2);
        rig_drain(rig);
        EngineStats stats = pipeline_stats(rig->pipeline);
        uint64_t output = 0, cached = 0;
        for (int i = 0; i < rig->client_count; i++) {
            output += rig->clients[i]->output_count;
            cached += rig->clients[i]->finish.cached_tokens;
        }
        assert_int_equal(stats.output_tokens, output);
        assert_int_equal(stats.prefix_hits, cached);
        assert_int_equal(stats.steps, rig->fake->submitted);
        assert_true(stats.drafts.accepted <= rig->fake->accepted);
        accepted += stats.drafts.accepted;
        rejected += stats.drafts.drafted - stats.drafts.accepted;
        for (int depth = 0; rig->fake->plan.limits.varies_depth && depth <= MAX_DRAFTS; depth++) {
            depths[depth] += rig->fake->depths[depth];
            mtp_depths[depth] += rig->fake->mtp_depths[depth];
        }
        preemptions += stats.preemptions;
        hits += stats.prefix_hits;
        overlaps += rig->fake->overlaps;
        for (Tier tier = TIER_DEVICE; tier < TIER_COUNT; tier++) {
            if (rig->layout.snapshot_pages) recurrent_hits[tier] += stats.tiers[tier].hit_tokens;
            cached -= stats.tiers[tier].hit_tokens;
            tiers[tier].hit_tokens += stats.tiers[tier].hit_tokens;
            tiers[tier].failed_loads += stats.tiers[tier].failed_loads;
            tiers[tier].failed_saves += stats.tiers[tier].failed_saves;
        }
        assert_int_equal(cached, 0);
        rig_close(rig);
        fake_disk_free(disk);
    }
    /* The traffic must keep reaching the paths that it is here for. */
    assert_true(preemptions > SEEDS / 2 && hits > 50 * SEEDS && overlaps > 100 * SEEDS);
    assert_true(accepted > 50 * SEEDS && rejected > 50 * SEEDS && late_masks > SEEDS);
    for (Tier tier = TIER_DEVICE; tier < TIER_COUNT; tier++) assert_true(recurrent_hits[tier] > SEEDS);
    for (int depth = 0; depth <= MAX_DRAFTS; depth++)
        assert_true(depths[depth] > 10 && (depth > MOST_CHOSEN_MTP_DRAFTS || mtp_depths[depth] > 10));
    for (const TierStats *tier = tiers + TIER_HOST; tier < tiers + TIER_COUNT; tier++)
        assert_true(tier->hit_tokens > 5 * SEEDS && tier->failed_loads > SEEDS / 10 &&
                    tier->failed_saves > SEEDS / 10);
}

static void a_device_failure_ends_every_sequence_once(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < SEEDS / 10; seed++) {
        uint64_t random = seed << 32;
        FakeDisk *disk = NULL;
        Rig *rig = random_rig(&random, &disk);
        rig->fake->failing_step = 1 + below(&random, 5);
        run_traffic(rig, &random, true);
        rig_drain(rig);
        assert_string_equal(pipeline_stats(rig->pipeline).failure, "the device fell off the bus");
        rig_close(rig);
        fake_disk_free(disk);
    }
}

static void closing_under_load_waits_for_the_device_and_frees_the_constraints(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < SEEDS / 10; seed++) {
        FakeDisk *disk = NULL;
        for (int life = 0; life == 0 || (life == 1 && disk); life++) { /* the second finds the first's disk */
            uint64_t random = seed << 32;
            Rig *rig = random_rig(&random, &disk);
            run_traffic(rig, &random, true);
            rig_close(rig);
        }
        fake_disk_free(disk);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_sequence_gets_what_it_would_alone),
        cmocka_unit_test(a_device_failure_ends_every_sequence_once),
        cmocka_unit_test(closing_under_load_waits_for_the_device_and_frees_the_constraints),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
