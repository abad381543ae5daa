/* The lists of split-KV cover every tile once, fit their room, and keep the SMs busy. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

#include "backend/cuda/plan/kv_splits.h"

enum { MAX_TILES = 600, MAX_WAVE = 376, MAX_WORK = MAX_TILES + (MAX_SPLIT_WAVES + 1) * MAX_WAVE };

typedef struct {
    TileLength tiles[MAX_TILES];
    int stages[MAX_TILES]; /* by tile number */
    TileSplit work[MAX_WORK];
    int count, wave, listed;
} Splits;

static void choose(Splits *splits, int max_work) {
    for (int i = 0; i < splits->count; i++)
        splits->tiles[i] = (TileLength){.tile = i, .stages = splits->stages[i]};
    choose_kv_splits(splits->tiles, splits->count, splits->wave, MAX_SPLIT_WAVES, max_work);
    splits->listed = list_kv_splits(splits->tiles, splits->count, splits->work);
}

/* The share of the time in which SMs have work, if each block starts on the first that falls free. */
static double utilization(const Splits *splits) {
    int busy[MAX_WAVE] = {0};
    int end = 0;
    double total = 0;
    for (int i = 0; i < splits->count; i++) total += splits->stages[i];
    for (const TileSplit *split = splits->work; split < splits->work + splits->listed; split++) {
        int first = 0;
        for (int sm = 1; sm < splits->wave; sm++)
            if (busy[sm] < busy[first]) first = sm;
        busy[first] += CEIL_DIV(splits->stages[split->tile] - split->split, split->splits);
        end = MAX(end, busy[first]);
    }
    return total / splits->wave / end;
}

static void every_split_is_listed_once(void **state) {
    (void)state;
    static Splits splits;
    uint64_t key = 0;
    for (int round = 0; round < 500; round++) {
        splits.wave = 1 + (int)(mix64(key++) % MAX_WAVE);
        splits.count = 1 + (int)(mix64(key++) % (round % 2 ? MAX_TILES : 12));
        for (int i = 0; i < splits.count; i++)
            splits.stages[i] = 1 + (int)(mix64(key++) % (2U << (round + i) % 13));
        int max_work = ROUND_UP(splits.count, splits.wave) + round % 5 * splits.wave;
        choose(&splits, max_work);
        assert_in_range(splits.listed, splits.count, max_work);

        int seen[MAX_TILES] = {0};
        int wanted[MAX_TILES] = {0};
        bool taken[MAX_WORK] = {0};
        for (const TileSplit *split = splits.work; split < splits.work + splits.listed; split++) {
            assert_int_equal(split->split, seen[split->tile]++);
            assert_in_range(split->splits, 1, MIN(MAX_KV_SPLITS, splits.stages[split->tile]));
            wanted[split->tile] = split->splits;
            if (split->splits == 1) continue;
            assert_in_range(split->partial + split->split, 0, MAX_SPLIT_WAVES * splits.wave - 1);
            assert_false(taken[split->partial + split->split]);
            taken[split->partial + split->split] = true;
        }
        for (int i = 0; i < splits.count; i++) assert_true(seen[i] && seen[i] == wanted[i]);
    }
}

static void one_long_sequence_does_not_hold_up_short_ones(void **state) {
    (void)state;
    static Splits splits = {.count = 8, .wave = 132, .stages = {30, 3200, 100, 900, 30, 30, 500, 30}};
    choose(&splits, splits.wave);
    assert_true(utilization(&splits) > 0.9);
}

static void no_number_of_long_tiles_leaves_a_wave_half_empty(void **state) {
    (void)state;
    static Splits splits = {.wave = 66};
    for (splits.count = 1; splits.count <= 200; splits.count++) {
        splits.stages[splits.count - 1] = 1600;
        choose(&splits, INT32_MAX);
        if (utilization(&splits) < 0.87) fail_msg("%d tiles use %.2f", splits.count, utilization(&splits));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_split_is_listed_once),
                                       cmocka_unit_test(one_long_sequence_does_not_hold_up_short_ones),
                                       cmocka_unit_test(no_number_of_long_tiles_leaves_a_wave_half_empty)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
