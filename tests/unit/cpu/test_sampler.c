#include <float.h>

#include "backend/cpu/sampler.h"
#include "backend/noise.h"
#include "checkpoint/dummy.h"
#include "cpu/fixtures.h"

enum { VOCAB = 77, WORDS = (VOCAB + 31) / 32, HISTORY = 40, TRIALS = 4000 };

static int draw(const Kernels *kernels, const float *logits, const Slot *slot, int position,
                const uint32_t *mask) {
    void *scratch = memset(xmalloc(sampler_scratch_bytes(VOCAB)), 0x5A, sampler_scratch_bytes(VOCAB));
    int token = sampler_sample(kernels, logits, VOCAB, slot, position, mask, scratch);
    free(scratch);
    return token;
}

static double adjusted(double logit, int token, const Slot *slot, int position, const uint32_t *mask) {
    const Sampling *sampling = &slot->sampling;
    int seen = 0, produced = 0;
    if (mask && !(mask[token / 32] & 1U << token % 32)) return -INFINITY;
    for (int i = 0; i < slot->bias_count; i++)
        logit += slot->biases[i].token == token ? slot->biases[i].bias : 0;
    for (int i = 0; i < slot->ban_count; i++)
        if (slot->bans[i] == token && position < slot->ban_until) return -INFINITY;
    for (int i = 0; i < position; i++) {
        seen += slot->history[i] == token;
        produced += slot->history[i] == token && i >= slot->prompt_count;
    }
    if (seen) logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    return logit - produced * sampling->frequency_penalty - (produced ? sampling->presence_penalty : 0);
}

/* Drops each token whose likelier ones number `count`, or hold `share` of the probability. */
static void cut(double *values, int count, double share) {
    double before[VOCAB];
    memcpy(before, values, sizeof before);
    for (int token = 0; token < VOCAB; token++) {
        double ahead = 0, held = 0, total = 0;
        for (int other = 0; other < VOCAB; other++) {
            total += exp(before[other]);
            ahead += before[other] > before[token];
            held += before[other] > before[token] ? exp(before[other]) : 0;
        }
        if (ahead >= count || held / total >= share) values[token] = -INFINITY;
    }
}

static int first_largest(const double *values) {
    int best = 0;
    for (int token = 1; token < VOCAB; token++) best = values[token] > values[best] ? token : best;
    return best;
}

/* step.h, the slow way. */
static int defined_draw(const float *logits, const Slot *slot, int position, const uint32_t *mask) {
    const Sampling *sampling = &slot->sampling;
    double values[VOCAB];
    for (int token = 0; token < VOCAB; token++)
        values[token] = adjusted(logits[token], token, slot, position, mask);
    if (sampling->temperature == 0) return first_largest(values);
    double peak = values[first_largest(values)];
    for (int token = 0; token < VOCAB; token++) {
        values[token] = (values[token] - peak) / sampling->temperature;
        if (exp(values[token]) < sampling->min_p) values[token] = -INFINITY;
    }
    if (sampling->top_k > 0) cut(values, sampling->top_k, 2);
    if (sampling->top_p < 1) cut(values, VOCAB, sampling->top_p);
    for (int token = 0; token < VOCAB; token++)
        values[token] += gumbel_noise(noise_key(sampling->seed, position), token);
    return first_largest(values);
}

static int below(uint64_t *seed, int limit) { return (int)(mix64((*seed)++) % limit); }
static float sometimes(uint64_t *seed, float value, float neutral) {
    return below(seed, 2) ? value : neutral;
}

static void random_slot(uint64_t *seed, Slot *slot) {
    Sampling *sampling = &slot->sampling;
    sampling->seed = mix64((*seed)++);
    sampling->temperature = 0.5F * (float)below(seed, 6);
    sampling->top_p = sometimes(seed, 0.013F + 0.097F * (float)below(seed, 11), 1);
    sampling->min_p = sometimes(seed, 0.3F, 0);
    sampling->top_k = below(seed, 2) ? below(seed, 9) : below(seed, 2 * VOCAB);
    sampling->repetition_penalty = sometimes(seed, 2, 1);
    sampling->presence_penalty = sometimes(seed, -1.25F, 0);
    sampling->frequency_penalty = sometimes(seed, 0.5F, 0);
    for (int i = 0; i < HISTORY; i++) slot->history[i] = below(seed, VOCAB / 3);
    slot->prompt_count = below(seed, HISTORY / 2);
    slot->bias_count = below(seed, 4);
    slot->ban_count = below(seed, 30);
    slot->ban_until = HISTORY + below(seed, 2);
    for (int i = 0; i < slot->bias_count; i++)
        slot->biases[i] = (TokenBias){7 * i, (float)below(seed, 7) - 2};
    for (int i = 0; i < slot->ban_count; i++) slot->bans[i] = below(seed, VOCAB);
}

static void draws_follow_the_definition(void **state) {
    (void)state;
    int32_t history[HISTORY];
    Slot slot = {.history = history};
    uint64_t seed = 1;
    for (int trial = 0; trial < TRIALS; trial++) {
        float logits[VOCAB];
        uint32_t words[WORDS], *mask = trial % 3 ? NULL : words;
        dummy_vector("logits", trial, 0, 1.5F, VOCAB, logits);
        for (int i = 0; i < VOCAB && trial % 2; i++) logits[i] = roundf(2 * logits[i]) / 2; /* many ties */
        for (int i = 0; i < WORDS; i++) words[i] = (uint32_t)mix64(seed++);
        random_slot(&seed, &slot);
        int expected = defined_draw(logits, &slot, HISTORY, mask);
        for (int i = 0; kernels_at(i); i++)
            assert_int_equal(draw(kernels_at(i), logits, &slot, HISTORY, mask), expected);
    }
}

static void draws_have_the_softmax_frequencies(void **state) {
    (void)state;
    enum { DRAWS = 20000 };
    static const float SHARES[] = {0.5F, 0.3F, 0.15F, 0.04F, 0.01F};
    float logits[VOCAB];
    int counts[VOCAB] = {0};
    for (size_t i = 0; i < VOCAB; i++) logits[i] = i < COUNT_OF(SHARES) ? 2 * logf(SHARES[i]) : -200;
    Slot slot = {.sampling = {.seed = 3, .temperature = 2, .top_p = 1, .repetition_penalty = 1}};
    for (int position = 0; position < DRAWS; position++)
        counts[draw(&PLAIN_KERNELS, logits, &slot, position, NULL)]++;
    for (size_t i = 0; i < COUNT_OF(SHARES); i++)
        assert_near(counts[i], DRAWS * SHARES[i], 4 * sqrtf(DRAWS * SHARES[i]));
}

static void extreme_settings_still_draw_the_right_token(void **state) {
    (void)state;
    static const Sampling NEARLY_GREEDY[] = {
        {.temperature = FLT_TRUE_MIN, .top_p = 1, .repetition_penalty = 1},
        {.temperature = 1, .top_p = FLT_TRUE_MIN, .repetition_penalty = 1},
        {.temperature = 1, .top_p = 1, .min_p = 1, .repetition_penalty = 1},
        {.temperature = 1e30F, .top_p = 1, .top_k = 1, .repetition_penalty = 1},
        {.temperature = 1, .top_p = 1, .repetition_penalty = FLT_TRUE_MIN},
    };
    float logits[VOCAB] = {NAN, [40] = 0.5F, [76] = NAN};
    Slot slot = {.history = &(int32_t){40}};
    for (int k = 0; kernels_at(k); k++) {
        for (size_t i = 0; i < COUNT_OF(NEARLY_GREEDY); i++) {
            slot.sampling = NEARLY_GREEDY[i];
            assert_int_equal(draw(kernels_at(k), logits, &slot, 1, NULL), 40);
        }
        assert_int_equal(draw(kernels_at(k), logits, &slot, 1, (uint32_t[WORDS]){0}), 0);
    }
}

static void scores_are_raw_ranked_and_ordered(void **state) {
    (void)state;
    const float logits[] = {1000, 1002, 1001, 1002, 1001};
    const double offset = 1000 + log(1 + 2 * exp(1) + 2 * exp(2));
    const int order[] = {1, 3, 2, 4, 0};
    for (int k = 0; kernels_at(k); k++)
        for (int top = 0; top <= 6; top++) {
            TopLogprob best[6];
            TokenLogprob score = sampler_score(kernels_at(k), logits, 5, 4, top, best);
            assert_int_equal(score.rank, 3);
            assert_near(score.logprob, 1001 - offset, 1e-6);
            for (int i = 0; i < MIN(top, 5); i++) {
                assert_int_equal(best[i].token, order[i]);
                assert_near(best[i].logprob, logits[order[i]] - offset, 1e-6);
            }
            if (top == 6) assert_true(best[5].logprob == -INFINITY);
        }
}

static void a_long_tail_counts_toward_logprobs(void **state) {
    (void)state;
    enum { LARGE_VOCAB = 256000 };
    float *logits = xcalloc(LARGE_VOCAB, sizeof(float));
    logits[0] = 17;
    for (int k = 0; kernels_at(k); k++)
        assert_near(sampler_score(kernels_at(k), logits, LARGE_VOCAB, 0, 0, NULL).logprob,
                    -log1p((LARGE_VOCAB - 1) * exp(-17)), 1e-5);
    free(logits);
}

/* The even tokens hold 3/4 of the weight, so a top_p just above that admits the odd ones, and one below not.
 */
static void top_p_weighs_a_large_vocabulary(void **state) {
    (void)state;
    enum { LARGE_VOCAB = 5000, DRAWS = 60 };
    float *logits = xcalloc(LARGE_VOCAB, sizeof(float));
    void *scratch = xmalloc(sampler_scratch_bytes(LARGE_VOCAB));
    for (int token = 0; token < LARGE_VOCAB; token += 2) logits[token] = logf(3);
    for (int above = 0; above < 2; above++) {
        Slot slot = {
            .sampling = {.temperature = 1, .top_p = above ? 0.7501F : 0.7499F, .repetition_penalty = 1}};
        int odd = 0;
        for (int position = 0; position < DRAWS; position++)
            odd += sampler_sample(&PLAIN_KERNELS, logits, LARGE_VOCAB, &slot, position, NULL, scratch) % 2;
        assert_int_equal(odd > 0, above);
    }
    free(scratch);
    free(logits);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_definition),
        cmocka_unit_test(draws_have_the_softmax_frequencies),
        cmocka_unit_test(extreme_settings_still_draw_the_right_token),
        cmocka_unit_test(scores_are_raw_ranked_and_ordered),
        cmocka_unit_test(a_long_tail_counts_toward_logprobs),
        cmocka_unit_test(top_p_weighs_a_large_vocabulary),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
