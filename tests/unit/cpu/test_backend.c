#include "backend/cpu/cpu_backend.h"
#include "base/mix.h"
#include "cpu/fixtures.h"
#include "cpu/reference.h"

/* LONG is more than an operation takes in one pass. */
enum { SLOTS = 3, LONG = 530, SHORT = 150, MAX_LEN = 544, TOP = 4, TABLE_PAGES = MAX_LEN / 16, GROUPS = 2 };

typedef struct {
    Backend *backend;
    Plan plan;
    int32_t tokens[SLOTS][MAX_LEN];
    float taps[TOY_MOST_OPS][MAX_LEN * TOY_HIDDEN];
} Rig;

static const Limits LIMITS = {
    .max_len = MAX_LEN, .max_slots = SLOTS, .max_rows = MAX_LEN, .max_top = TOP, .cache_bytes = 8 << 20};

static void record_tap(void *rig, int op_index, const float *residual, int rows) {
    memcpy(((Rig *)rig)->taps[op_index], residual, sizeof(float) * rows * TOY_HIDDEN);
}

static StepResult finish(Rig *rig) {
    StepResult result;
    Error error;
    assert_true(rig->backend->wait(rig->backend, &result, &error));
    return result;
}

static StepResult run(Rig *rig, const Entry *entries, int count) {
    rig->backend->submit(rig->backend, &(Step){.entries = entries, .entry_count = count});
    return finish(rig);
}

/* A step without entries. The pages of the slots are interleaved, and run backwards. */
static void admit(Rig *rig, int slot, int token_count, Sampling sampling) {
    PageUpdate pages[GROUPS * TABLE_PAGES];
    for (int i = 0; i < GROUPS * TABLE_PAGES; i++)
        pages[i] = (PageUpdate){slot, i % GROUPS, i / GROUPS, rig->plan.page_count - 1 - (i * SLOTS + slot)};
    Admission admission = {
        .sampling = sampling, .slot = slot, .token_count = token_count, .prompt_count = token_count};
    rig->backend->submit(rig->backend, &(Step){.admissions = &admission,
                                               .admission_count = 1,
                                               .pages = pages,
                                               .page_count = COUNT_OF(pages),
                                               .words = rig->tokens[slot],
                                               .word_count = token_count});
    assert_int_equal(finish(rig).score_count, 0);
}

static const Sampling GREEDY = {.top_p = 1, .repetition_penalty = 1};

static Rig *rig_open(const Toy *toy, const Kernels *kernels, int threads) {
    Error error;
    Rig *rig = xcalloc(1, sizeof *rig);
    rig->backend = cpu_backend_open(&(CpuOptions){threads, kernels->name}, &error);
    assert_non_null(rig->backend);
    rig->backend->tap = record_tap;
    rig->backend->tap_context = rig;
    assert_true(rig->backend->load(rig->backend, &toy->program, &LIMITS, &rig->plan, &error));
    assert_int_equal(plan_table_pages(&rig->plan), TABLE_PAGES);
    assert_int_equal(rig->plan.page_count, LIMITS.cache_bytes / rig->plan.page_bytes);
    for (int slot = 0; slot < SLOTS; slot++) {
        for (int i = 0; i < MAX_LEN; i++)
            rig->tokens[slot][i] = (int32_t)(mix64(slot * MAX_LEN + i) % TOY_VOCAB);
        admit(rig, slot, MAX_LEN, GREEDY);
    }
    return rig;
}

static void rig_close(Rig *rig) {
    rig->backend->close(rig->backend);
    free(rig);
}

/* How many rows of after - before are further from `expected` than this share of its length. */
static int stray_rows(const float *before, const float *after, const float *expected, int rows,
                      double share) {
    int strays = 0;
    for (int r = 0; r < rows; r++) {
        double error = 0, size = 0;
        for (int i = r * TOY_HIDDEN; i < (r + 1) * TOY_HIDDEN; i++) {
            error += pow((double)after[i] - before[i] - expected[i], 2);
            size += pow(expected[i], 2);
        }
        strays += !(sqrt(error / size) <= share);
    }
    return strays;
}

static void check_scores(const Rig *rig, StepResult result, const float *logits, double tolerance) {
    for (int r = 0; r < result.score_count; r++, logits += TOY_VOCAB) {
        double total = 0;
        for (int i = 0; i < TOY_VOCAB; i++) total += exp((double)logits[i]);
        TopLogprob last = result.top[r * TOP + TOP - 1];
        assert_int_equal(result.scores[r].token, rig->tokens[0][r + 1]);
        assert_near(result.scores[r].logprob, logits[rig->tokens[0][r + 1]] - log(total), tolerance);
        assert_near(last.logprob, logits[last.token] - log(total), tolerance);
    }
}

/* Each operation is judged on the input that the back end really gave it, so errors do not add up. */
static void check_operations(const Kernels *kernels, bool quantized, int rows, double tolerance) {
    Toy *toy = toy_open(quantized);
    const Program *program = &toy->program;
    Rig *rig = rig_open(toy, kernels, 3);
    StepResult result = run(rig, &(Entry){.rows = rows, .scored = rows, .top = TOP, .mask = -1}, 1);
    assert_int_equal(result.score_count, rows);
    float *normed = xcalloc(rows * TOY_HIDDEN, sizeof(float)), embedded[TOY_HIDDEN];
    for (int r = 0; r < rows; r++) {
        matrix_dequantize(program->ops[0].embed, rig->tokens[0][r], 1, embedded);
        assert_memory_equal(rig->taps[0] + r * TOY_HIDDEN, embedded, sizeof embedded);
    }
    for (int i = 1; i < program->op_count; i++) {
        const Op *op = &program->ops[i];
        float *expected = reference_op(program, op, rig->taps[i - 1], normed, rows);
        /* Rounded activations can tip a quantized router. */
        int allowed = op->kind == OP_MOE && quantized && kernels != &PLAIN_KERNELS ? rows / 20 : 0;
        if (op->kind == OP_HEAD)
            check_scores(rig, result, expected, MIN(2 * tolerance, 1e-3)); /* its inputs keep 15 bits */
        else if (stray_rows(rig->taps[i - 1], rig->taps[i], expected, rows, tolerance) > allowed)
            fail_msg("operation %d differs from the reference with %s kernels", i, kernels->name);
        free(expected);
    }
    free(normed);
    rig_close(rig);
    toy_close(toy);
}

static void operations_match_their_definition(void **state) {
    (void)state;
    check_operations(&PLAIN_KERNELS, true, LONG, 2e-5);
    for (int i = 1; kernels_at(i); i++) {
        check_operations(kernels_at(i), false, SHORT, 3e-3);
        /* With 8-bit inputs, rows are off by 1e-2 on average. */
        check_operations(kernels_at(i), true, SHORT, 6e-2);
    }
}

static void score_in_random_chunks(Rig *rig, uint64_t seed, TokenLogprob scores[SLOTS][SHORT]) {
    int done[SLOTS] = {0};
    for (;;) {
        Entry entries[SLOTS];
        int count = 0;
        for (int slot = 0; slot < SLOTS; slot++) {
            int wanted = mix64(seed++) % 2 ? 1 : 1 + (int)(mix64(seed++) % 40),
                rows = MIN(wanted, SHORT - done[slot]);
            if (rows == 0) continue;
            int at = count++;
            for (; rows == 1 && at > 0; at--) entries[at] = entries[at - 1];
            entries[at] =
                (Entry){.slot = slot, .position = done[slot], .rows = rows, .scored = rows, .mask = -1};
            done[slot] += rows;
        }
        if (count == 0) return;
        const TokenLogprob *next = run(rig, entries, count).scores;
        for (const Entry *entry = entries; entry < entries + count; next += entry++->rows)
            memcpy(&scores[entry->slot][entry->position], next, entry->rows * sizeof *next);
    }
}

static void bits_depend_on_neither_batch_nor_threads(void **state) {
    (void)state;
    Toy *toy = toy_open(true);
    for (int i = 0; kernels_at(i); i++) {
        Rig *alone = rig_open(toy, kernels_at(i), 1), *together = rig_open(toy, kernels_at(i), 7);
        TokenLogprob scores[SLOTS][SHORT];
        score_in_random_chunks(together, 1000 * i, scores);
        for (int slot = 0; slot < SLOTS; slot++) {
            Entry whole = {.slot = slot, .rows = SHORT, .scored = SHORT, .mask = -1};
            assert_memory_equal(run(alone, &whole, 1).scores, scores[slot], sizeof scores[slot]);
        }
        rig_close(alone);
        rig_close(together);
    }
    toy_close(toy);
}

/* A prompt's tiles take span after span, while a few rows make a task of each. The window crosses an edge. */
static void bits_do_not_depend_on_who_takes_a_span(void **state) {
    (void)state;
    enum { PROMPT = 505, REST = MAX_LEN - 1 - PROMPT };
    Toy *toy = toy_open(true);
    for (int i = 0; kernels_at(i); i++) {
        Rig *rig = rig_open(toy, kernels_at(i), 3);
        TokenLogprob whole[REST];
        Entry all = {.rows = PROMPT + REST, .scored = REST, .mask = -1};
        memcpy(whole, run(rig, &all, 1).scores, sizeof whole);
        for (int done = 0, rows; done < REST; done += rows) {
            rows = MIN(1 + done % 3 * 4, REST - done);
            Entry some = {.position = PROMPT + done, .rows = rows, .scored = rows, .mask = -1};
            assert_memory_equal(run(rig, &some, 1).scores, whole + done, rows * sizeof *whole);
        }
        rig_close(rig);
    }
    toy_close(toy);
}

static void pages_behind_the_window_are_not_read(void **state) {
    (void)state;
    enum { POSITION = 2 * 16 + TOY_WINDOW - 1 }; /* the first that sees nothing of two pages */
    Toy *toy = toy_open(true);
    Rig *rig = rig_open(toy, &PLAIN_KERNELS, 2);
    Entry prompt = {.rows = POSITION, .mask = -1};
    Entry last_two[] = {{.position = POSITION, .rows = 1, .scored = 1, .mask = -1},
                        {.position = POSITION - 1, .rows = 1, .scored = 1, .mask = -1}};
    run(rig, &prompt, 1);
    float beyond = run(rig, &last_two[0], 1).scores->logprob,
          within = run(rig, &last_two[1], 1).scores->logprob;
    PageUpdate stale[] = {{.group = 1, .index = 0, .page = 0}, {.group = 1, .index = 1, .page = 0}};
    rig->backend->submit(rig->backend, &(Step){.pages = stale, .page_count = 2});
    finish(rig);
    assert_true(run(rig, &last_two[0], 1).scores->logprob == beyond);
    assert_true(run(rig, &last_two[1], 1).scores->logprob != within);
    rig_close(rig);
    toy_close(toy);
}

static void queued_steps_continue_from_drawn_tokens(void **state) {
    (void)state;
    enum { PROMPT = 9, STEPS = 30, FORCED_STEP = 4, FORCED_TOKEN = 77, WORDS = (TOY_VOCAB + 31) / 32 };
    Toy *toy = toy_open(true);
    Rig *rig = rig_open(toy, &PLAIN_KERNELS, 2);
    Backend *backend = rig->backend;
    admit(rig, 1, PROMPT, (Sampling){.seed = 5, .temperature = 1, .top_p = 1, .repetition_penalty = 1});
    TokenLogprob drawn[STEPS];
    for (int i = 0; i <= STEPS; i++) {
        bool forced = i == FORCED_STEP;
        Entry entry = {.slot = 1,
                       .position = i ? PROMPT + i - 1 : 0,
                       .rows = i ? 1 : PROMPT,
                       .scored = 1,
                       .samples = 1,
                       .mask = forced ? 1 : -1};
        uint32_t masks[2][WORDS] = {{1}, {[FORCED_TOKEN / 32] = 1U << FORCED_TOKEN % 32}};
        if (i < STEPS)
            backend->submit(backend, &(Step){.entries = &entry, .entry_count = 1, .mask_count = 2 * forced});
        if (forced) backend->supply_masks(backend, masks[0]);
        if (i > 0) drawn[i - 1] = *finish(rig).scores;
    }
    assert_int_equal(drawn[FORCED_STEP].token, FORCED_TOKEN);

    memcpy(rig->tokens[0], rig->tokens[1], sizeof rig->tokens[0]);
    for (int i = 0; i < STEPS; i++) rig->tokens[0][PROMPT + i] = drawn[i].token;
    admit(rig, 0, PROMPT + STEPS, GREEDY);
    Entry whole = {.rows = PROMPT + STEPS - 1, .scored = STEPS, .mask = -1};
    assert_memory_equal(run(rig, &whole, 1).scores, drawn, sizeof drawn);
    rig_close(rig);
    toy_close(toy);
}

static void assert_load_fails(const Program *program, size_t cache_bytes, const char *words) {
    Error error;
    Plan plan;
    Limits limits = LIMITS;
    limits.cache_bytes = cache_bytes;
    Backend *backend = cpu_backend_open(&(CpuOptions){.threads = 1}, &error);
    assert_false(backend->load(backend, program, &limits, &plan, &error));
    assert_non_null(strstr(error.message, words));
    backend->close(backend);
}

static void impossible_requests_are_named(void **state) {
    (void)state;
    Error error;
    assert_null(cpu_backend_open(&(CpuOptions){.isa = "mmx"}, &error));
    assert_non_null(strstr(error.message, "\"mmx\""));

    Toy *toy = toy_open(false);
    assert_load_fails(&toy->program, (size_t)1 << 50, "--kv-cache-memory-bytes");
    Matrix huge = {.rows = 1 << 28, .cols = 1 << 20, .format = {.code = CODE_BF16}}; /* must not be read */
    toy->ops[0].embed = &huge;
    assert_load_fails(&toy->program, 0, "for weights");
    toy_close(toy);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(operations_match_their_definition),
        cmocka_unit_test(bits_depend_on_neither_batch_nor_threads),
        cmocka_unit_test(bits_do_not_depend_on_who_takes_a_span),
        cmocka_unit_test(pages_behind_the_window_are_not_read),
        cmocka_unit_test(queued_steps_continue_from_drawn_tokens),
        cmocka_unit_test(impossible_requests_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
