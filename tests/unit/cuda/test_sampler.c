/* The GPU's sampler against the CPU's, token for token, on the same logits. Needs a GPU. */
#include <math.h>
#include <string.h>

#include "backend/cpu/sampler.h"
#include "backend/cuda/kernels/sampling/sample.h"
#include "cuda/gpu.h"

enum {
    ROWS = 96,
    HISTORY = 48,
    PROMPT = 20,
    TOP = 5,
    BIASES = 4,
    BANS = 3,
    WORDS = HISTORY + 2 * BIASES + BANS
};

/* A bit for each, so that cases can combine them. */
enum {
    TEMPERATURE = 1 << 0,
    TOP_K = 1 << 1,
    TOP_P = 1 << 2,
    MIN_P = 1 << 3,
    REPETITION = 1 << 4,
    PRESENCE = 1 << 5,
    FREQUENCY = 1 << 6,
    BIAS = 1 << 7,
    BAN = 1 << 8,
    MASK = 1 << 9,
    ALL_OPTIONS = 2 * MASK - 1,
};

typedef struct {
    int vocab, stride;
    float *logits;
    uint32_t *masks;
    Admission admissions[ROWS];
    int32_t words[ROWS][WORDS]; /* the history, the biases and the bans */
    SampleRow rows[ROWS];

    TokenLogprob scores[ROWS];
    TopLogprob top[ROWS][TOP];
} Batch;

static float uniform(uint64_t key) { return (float)(mix64(key) >> 40) * 0x1p-24F; }

/* A few of a row's tokens are likely. Histories, biases and bans are made of those, so that they matter. */
static int likely_token(const Batch *batch, int row, int index) {
    return (int)((mix64(row) % batch->vocab + (uint64_t)index * 7919) % batch->vocab);
}

static Sampling sampling_with(unsigned options, uint64_t key) {
    return (Sampling){.seed = key,
                      .temperature = options & TEMPERATURE ? 0.5F + uniform(key) : 0,
                      .top_k =
                          options & TOP_K ? 1 + (int)((mix64(key) % 4 ? 12 : 200) * uniform(key + 1)) : 0,
                      .top_p = options & TOP_P ? 0.2F + 0.7F * uniform(key + 2) : 1,
                      .min_p = options & MIN_P ? 0.6F * uniform(key + 3) : 0,
                      .repetition_penalty = options & REPETITION ? 0.8F + uniform(key + 4) : 1,
                      .presence_penalty = options & PRESENCE ? 4 * uniform(key + 5) - 2 : 0,
                      .frequency_penalty = options & FREQUENCY ? 2 * uniform(key + 6) - 1 : 0};
}

/* Odd rows follow two drafts, which count as output although the slot has not taken them in. */
static void make_row(Batch *batch, int row, unsigned options) {
    enum { LIKELY = 40 };
    uint64_t key = (uint64_t)row << 32;
    float *logits = batch->logits + (size_t)row * batch->stride;
    for (int token = 0; token < batch->vocab; token++) logits[token] = 8 * uniform(key + token) - 12;
    for (int i = 0; i < LIKELY; i++) logits[likely_token(batch, row, i)] = 5 * uniform(~key - i) - 1;
    for (int i = 0; i < mask_words(batch->vocab); i++)
        batch->masks[row * mask_words(batch->vocab) + i] = (uint32_t)mix64(key + i);

    int32_t *words = batch->words[row];
    for (int i = 0; i < HISTORY; i++) words[i] = likely_token(batch, row, (int)(mix64(key + i) % LIKELY));
    for (int i = 0; i < BIASES; i++)
        memcpy(words + HISTORY + 2 * i, &(TokenBias){likely_token(batch, row, i), 6 * uniform(key - i) - 2},
               sizeof(TokenBias));
    for (int i = 0; i < BANS; i++) words[HISTORY + 2 * BIASES + i] = likely_token(batch, row, 2 + i);
    int drafted = row % 2 ? 2 : 0;
    batch->admissions[row] = (Admission){.sampling = sampling_with(options, key + 77),
                                         .slot = row,
                                         .tokens_at = row * WORDS,
                                         .token_count = HISTORY - drafted,
                                         .prompt_count = PROMPT,
                                         .biases_at = row * WORDS + HISTORY,
                                         .bias_count = options & BIAS ? BIASES : 0,
                                         .bans_at = row * WORDS + HISTORY + 2 * BIASES,
                                         .ban_count = options & BAN ? BANS : 0,
                                         .ban_until = HISTORY + (row % 8 != 0)};
    batch->rows[row] = (SampleRow){.slot = row,
                                   .position = HISTORY,
                                   .samples = 1,
                                   .top = TOP,
                                   .mask = options & MASK ? row : -1,
                                   .drafted = drafted};
}

static void sample_on_gpu(Batch *batch) {
    CudaDevice device;
    Error error;
    assert_true(cuda_device_open(&device, &(CudaOptions){0}, &error));
    size_t logit_bytes = (size_t)ROWS * batch->stride * sizeof(float);
    GpuSlots slots = {.slots = device_alloc(&device, ROWS * sizeof(GpuSlot)),
                      .history = copy_to_gpu(&device, batch->words, sizeof batch->words),
                      .token_states = device_alloc(&device, (size_t)ROWS * batch->vocab * sizeof(uint32_t)),
                      .history_stride = WORDS,
                      .vocab = batch->vocab};
    Admit admit = {.slots = slots,
                   .admissions = copy_to_gpu(&device, batch->admissions, sizeof batch->admissions),
                   .words = copy_to_gpu(&device, batch->words, sizeof batch->words)};
    Sampler sampler = {.sample_rows = copy_to_gpu(&device, batch->rows, sizeof batch->rows),
                       .count = ROWS,
                       .logits = copy_to_gpu(&device, batch->logits, logit_bytes),
                       .stride = batch->stride,
                       .end_token = batch->vocab,
                       .masks = copy_to_gpu(&device, batch->masks,
                                            (size_t)ROWS * mask_words(batch->vocab) * sizeof(uint32_t)),
                       .slots = slots,
                       .adjusted = device_alloc(&device, logit_bytes),
                       .summaries = device_alloc(&device, sizeof(SliceSummary[ROWS][VOCAB_SLICES])),
                       .scores = device_alloc(&device, sizeof batch->scores),
                       .top = device_alloc(&device, sizeof batch->top),
                       .max_top = TOP};
    Launch by_row = {.grid = {ROWS, 1, 1}, .threads = SAMPLE_THREADS, .stream = device.streams[MAIN_STREAM]};
    Launch by_slice = {
        .grid = {VOCAB_SLICES, ROWS, 1}, .threads = SUMMARIZE_THREADS, .stream = by_row.stream};
    launch_admit(&by_row, &admit);
    launch_summarize_logits(&by_slice, &sampler);
    launch_sample(&by_row, &sampler);
    copy_from_gpu(&device, batch->scores, sampler.scores, sizeof batch->scores);
    copy_from_gpu(&device, batch->top, sampler.top, sizeof batch->top);
    cuda_device_close(&device);
}

static void compare_row(const Batch *batch, int row, unsigned options) {
    const Kernels *kernels = kernels_choose("plain", &(Error){0});
    const Admission *admission = &batch->admissions[row];
    const float *logits = batch->logits + (size_t)row * batch->stride;
    Slot slot = {.sampling = admission->sampling,
                 .history = (int32_t *)batch->words[row],
                 .prompt_count = PROMPT,
                 .bias_count = admission->bias_count,
                 .ban_count = admission->ban_count,
                 .ban_until = admission->ban_until};
    memcpy(slot.biases, slot.history + HISTORY, BIASES * sizeof(TokenBias));
    memcpy(slot.bans, slot.history + HISTORY + 2 * BIASES, BANS * sizeof(int32_t));
    void *scratch = xmalloc(sampler_scratch_bytes(batch->vocab));
    const uint32_t *mask = options & MASK ? batch->masks + row * mask_words(batch->vocab) : NULL;
    int token = sampler_sample(kernels, logits, batch->vocab, &slot, HISTORY, mask, scratch);
    free(scratch);
    if (batch->scores[row].token != token)
        fail_msg("options %#x, row %d: the GPU sampled %d and the CPU %d", options, row,
                 batch->scores[row].token, token);

    TopLogprob top[TOP];
    TokenLogprob score = sampler_score(kernels, logits, batch->vocab, token, TOP, top);
    assert_int_equal(batch->scores[row].rank, score.rank);
    assert_float_equal(batch->scores[row].logprob, score.logprob, 1e-4);
    for (int i = 0; i < TOP; i++) {
        assert_int_equal(batch->top[row][i].token, top[i].token);
        assert_float_equal(batch->top[row][i].logprob, top[i].logprob, 1e-4);
    }
}

static Batch *make_batch(int vocab, unsigned options) {
    Batch *batch = xcalloc(1, sizeof *batch);
    batch->vocab = vocab;
    batch->stride = ROUND_UP(vocab, 4);
    batch->logits = xcalloc((size_t)ROWS * batch->stride, sizeof(float));
    batch->masks = xcalloc((size_t)ROWS * mask_words(vocab), sizeof(uint32_t));
    for (int row = 0; row < ROWS; row++) make_row(batch, row, options);
    return batch;
}

static void free_batch(Batch *batch) {
    free(batch->logits);
    free(batch->masks);
    free(batch);
}

static Batch *compare(int vocab, unsigned options) {
    Batch *batch = make_batch(vocab, options);
    sample_on_gpu(batch);
    for (int row = 0; row < ROWS; row++) compare_row(batch, row, options);
    return batch;
}

/* Each option must also change some of the tokens, or the comparison would say nothing of it. */
static void each_option_alone(void **state) {
    (void)state;
    enum { VOCAB = 5003 };
    for (unsigned base = 0; base <= TEMPERATURE; base++) {
        Batch *without = compare(VOCAB, base);
        for (unsigned option = base ? TOP_K : REPETITION; option <= MASK; option *= 2) {
            Batch *with = compare(VOCAB, base | option);
            int changed = 0;
            for (int row = 0; row < ROWS; row++)
                changed += with->scores[row].token != without->scores[row].token;
            if (!changed) fail_msg("option %#x changes no token", option);
            free_batch(with);
        }
        free_batch(without);
    }
}

static void options_together(void **state) {
    (void)state;
    free_batch(compare(154880, ALL_OPTIONS));
    free_batch(compare(154880, TEMPERATURE | TOP_P));
    for (int i = 0; i < 20; i++)
        free_batch(compare(i % 2 ? 61 : 2999, TEMPERATURE | (mix64(i) & ALL_OPTIONS)));
}

static void a_logit_that_is_no_number_fails_its_row_alone(void **state) {
    (void)state;
    Batch *batch = make_batch(5003, ALL_OPTIONS);
    batch->logits[5002] = NAN;
    batch->logits[batch->stride + 17] = INFINITY;
    batch->logits[2 * batch->stride] = NAN;
    batch->rows[2].samples = 0;
    sample_on_gpu(batch);
    for (int row = 0; row < 3; row++) assert_int_equal(batch->scores[row].token, NOT_FINITE);
    for (int row = 3; row < ROWS; row++) compare_row(batch, row, ALL_OPTIONS);
    free_batch(batch);
}

int main(void) {
    if (!find_gpu()) return status_without_gpu();
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_option_alone),
                                       cmocka_unit_test(options_together),
                                       cmocka_unit_test(a_logit_that_is_no_number_fails_its_row_alone)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
