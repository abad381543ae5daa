/* How deep sequences draft, on a device whose second row and whose draft each cost a set share of a step. */
#include "base/memory.h"
#include "engine/client.h"

enum { PAGE = 16, MAX_LEN = 4096, SLOTS = 32, TOKENS = 2000 };

static const StepTime TIME = {.model = {.dense = {.reading = 1, .row = 0.2}},
                              .mtp = {.dense = {.reading = 0.1}}};

static Rig *open_rig(int (*chance_of_8)(int position), int fixed_depth, StepTime time) {
    Plan plan = {.limits = {.max_len = MAX_LEN,
                            .max_slots = SLOTS,
                            .max_rows = 1024,
                            .drafts = fixed_depth ? fixed_depth : MAX_DRAFTS,
                            .varies_depth = !fixed_depth,
                            .no_prefix_cache = true},
                 .page_tokens = PAGE,
                 .page_count = 2 * MAX_LEN / PAGE,
                 .time = time};
    Fake *fake = fake_open(&plan, (int[]){0}, 1);
    fake->program.draft_op_count = 1;
    fake->chance_of_8 = chance_of_8;
    return rig_open(fake, (EngineOptions){0});
}

static DraftStats run(Rig *rig, int streams, int tokens) {
    for (int i = 0; i < streams; i++) rig_submit(rig, rig_client(rig, i, 10, tokens));
    rig_drain(rig);
    return pipeline_stats(rig->pipeline).drafts;
}

static double gain_of(int (*chance_of_8)(int position), int fixed_depth, int streams) {
    Rig *rig = open_rig(chance_of_8, fixed_depth, TIME);
    DraftStats stats = run(rig, streams, TOKENS / streams);
    rig_close(rig);
    return stats.plain_seconds / stats.seconds;
}

static int chance;
static int steady(int position) { return (void)position, chance; }
static int only_late(int position) { return position < TOKENS / 2 ? 0 : 8; }

static void the_depth_comes_near_the_best_fixed_one(void **state) {
    (void)state;
    for (int streams = 1; streams <= 2; streams++) {
        for (chance = 0; chance < 8; chance++) {
            double best = 1;
            for (int depth = 1; depth <= MAX_DRAFTS; depth++)
                best = MAX(best, gain_of(steady, depth, streams));
            double found = gain_of(steady, 0, streams);
            if (found < (chance ? 0.95 : 0.99) * best)
                fail_msg("%d streams at %d of 8 gain %.3f, and at best %.3f", streams, chance, found, best);
        }
    }
}

static void a_batch_that_arithmetic_bounds_does_not_draft(void **state) {
    (void)state;
    chance = 6;
    assert_true(gain_of(steady, 3, SLOTS) < 0.8);
    assert_true(gain_of(steady, 0, SLOTS) > 0.98);
}

static void a_sequence_that_stopped_finds_out_when_drafts_pay_again(void **state) {
    (void)state;
    Rig *rig = open_rig(only_late, 0, TIME);
    DraftStats stats = run(rig, 1, TOKENS);
    assert_in_range(stats.drafted - stats.accepted, 1, 30);
    assert_true(stats.accepted > 0.75 * TOKENS / 2);
    rig_close(rig);
}

static double mean_depth(StepTime time) {
    Rig *rig = open_rig(steady, 0, time);
    DraftStats stats = run(rig, 1, TOKENS);
    rig_close(rig);
    return (double)stats.drafted / (double)stats.entries;
}

static void costly_attention_lowers_the_depth(void **state) {
    (void)state;
    chance = 6;
    double depths[2];
    for (int costly = 0; costly < 2; costly++) {
        StepTime time = TIME;
        time.model.layers[0] = 1;
        time.model.record = (ReadTime){.row = costly ? 1e-3 : 0};
        depths[costly] = mean_depth(time);
    }
    assert_true(depths[1] > 0.5 && depths[1] < depths[0] - 1);
}

static void recurrent_state_and_sparse_attention_make_drafts_costlier(void **state) {
    (void)state;
    chance = 6;
    StepTime recurrent = TIME, dense = TIME;
    recurrent.model.state = (ReadTime){.row = 0.5};
    assert_true(mean_depth(recurrent) < mean_depth(TIME) - 1);

    dense.model.layers[0] = 1;
    dense.model.windows[0] = 100;
    dense.model.record = (ReadTime){.reading = 0.01};
    StepTime sparse = dense;
    sparse.model.index_records = 1e-3;
    assert_true(mean_depth(sparse) < mean_depth(dense) - 1);
}

static void experts_that_miss_lower_the_depth(void **state) {
    (void)state;
    chance = 6;
    StepTime offloaded = TIME;
    offloaded.model.expert_share = 1.0 / 16;
    offloaded.model.fetch = (FetchTime){.seconds = 50, .held_share = 0.3};
    assert_true(mean_depth(offloaded) < mean_depth(TIME) - 1);
}

static void a_request_gets_the_same_steps_whatever_came_before(void **state) {
    (void)state;
    chance = 5;
    Rig *rig = open_rig(steady, 0, TIME);
    DraftStats first = run(rig, 1, 300);
    chance = 0;
    DraftStats before = run(rig, 3, 100);
    chance = 5;
    DraftStats after = run(rig, 1, 300);
    assert_int_equal(after.entries - before.entries, first.entries);
    assert_int_equal(after.drafted - before.drafted, first.drafted);
    assert_int_equal(rig->fake->overlaps, rig->fake->submitted - 3);
    rig_close(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_depth_comes_near_the_best_fixed_one),
        cmocka_unit_test(a_batch_that_arithmetic_bounds_does_not_draft),
        cmocka_unit_test(a_sequence_that_stopped_finds_out_when_drafts_pay_again),
        cmocka_unit_test(costly_attention_lowers_the_depth),
        cmocka_unit_test(recurrent_state_and_sparse_attention_make_drafts_costlier),
        cmocka_unit_test(experts_that_miss_lower_the_depth),
        cmocka_unit_test(a_request_gets_the_same_steps_whatever_came_before),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
