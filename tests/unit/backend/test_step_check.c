/* A step in which each field stands at its bound, and is then moved past it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "backend/step_check.h"

static const Program PROGRAM = {.vocab = 50, .cache_groups = 2};

/* With one draft, a slot has 8 + 3 positions, in 3 pages. */
static const Plan PLAN = {.limits = {.max_len = 8, .max_slots = 2, .max_rows = 5, .max_top = 3, .drafts = 1},
                          .page_tokens = 4,
                          .page_count = 6};

static void no_field_may_pass_its_bound(void **state) {
    (void)state;
    int32_t words[] = {0, 1, 2, 3, 4, 5, 6, 49, 49, -1 /* a bias */, 49};
    Admission admission = {.slot = 1,
                           .token_count = 8,
                           .prompt_count = 8,
                           .biases_at = 8,
                           .bias_count = 1,
                           .bans_at = 10,
                           .ban_count = 1};
    PageUpdate update = {.slot = 1, .group = 1, .index = 2, .page = 5};
    Entry entries[] = {{.slot = 0, .position = 9, .rows = 2, .scored = 2, .samples = 1, .top = -1, .mask = 2},
                       {.slot = 1, .position = 0, .rows = 3, .scored = 3, .samples = 1, .top = 3, .mask = 3}};
    Step step = {&admission,           &update,         entries,          words,
                 .admission_count = 1, .page_count = 1, .entry_count = 2, .word_count = 11,
                 .verifying_count = 1, .mask_count = 4};
    const struct {
        int32_t *field, wrong;
    } cases[] = {
        {&words[7], 50},
        {&words[8], 50},
        {&words[10], 50},
        {&admission.slot, 2},
        {&admission.token_count, 9},
        {&admission.prompt_count, 9},
        {&admission.tokens_at, 4},
        {&admission.biases_at, 10},
        {&admission.bias_count, 2},
        {&admission.bans_at, 11},
        {&admission.ban_count, 2},
        {&update.slot, 2},
        {&update.group, 2},
        {&update.index, 3},
        {&update.page, 6},
        {&entries[0].position, 10},
        {&entries[0].scored, 1},
        {&entries[0].samples, 0},
        {&entries[0].mask, 3},
        {&entries[1].slot, 2},
        {&entries[1].rows, 4},
        {&entries[1].scored, 4},
        {&entries[1].scored, 0},
        {&entries[1].samples, 2},
        {&entries[1].top, 4},
        {&entries[1].mask, 4},
        {&step.admission_count, 3},
        {&step.page_count, 1000},
        {&step.entry_count, 3},
        {&step.word_count, 10},
        {&step.verifying_count, 2},
        {&step.mask_count, 5},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        assert_true(step_is_in_bounds(&step, &PLAN, &PROGRAM));
        const int32_t right = *cases[i].field, wrong[] = {cases[i].wrong, -2, INT32_MIN, INT32_MAX};
        for (size_t j = 0; j < sizeof wrong / sizeof *wrong; j++) {
            *cases[i].field = wrong[j];
            if (step_is_in_bounds(&step, &PLAN, &PROGRAM)) fail_msg("case %zu passes with %d", i, wrong[j]);
        }
        *cases[i].field = right;
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_field_may_pass_its_bound)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
