/* nibble perplexity: how well a model or a server predicts a text, alone or beside a reference. */
#include <math.h>
#include <stdio.h>

#include "base/json.h"
#include "base/memory.h"
#include "cli/client/own_server.h"
#include "cli/client/target.h"
#include "cli/commands.h"
#include "cli/perplexity/statistics.h"
#include "cli/text_input.h"

typedef struct {
    const Flags *flags;
    Buffer text;
    TokenizedText tokenized;
    size_t used_tokens;
    Client client, reference;
    TokenScores scores, reference_scores;
} Evaluation;

/* A request also needs room for the one token that it generates. */
static size_t longest_window(const Client *client) {
    int64_t length = client_max_model_len(client);
    return length > 0 ? (size_t)length - 1 : SIZE_MAX;
}

static bool check_window(const Evaluation *evaluation, const Client *client, Error *error) {
    size_t window = evaluation->tokenized.window;
    size_t longest = longest_window(client);
    return window <= longest ||
           error_set(error, "pieces have %zu tokens, but the server takes only %zu; give --context-len %zu",
                     window, longest, longest);
}

static bool choose_pieces(Evaluation *evaluation, Error *error) {
    const Flags *flags = evaluation->flags;
    TokenizedText *text = &evaluation->tokenized;
    size_t start = json_array_size(text->start);
    evaluation->used_tokens = json_array_size(text->tokens);
    if (flags_given(flags, "max-tokens"))
        evaluation->used_tokens = MIN(evaluation->used_tokens, (size_t)flags_int(flags, "max-tokens"));
    if (evaluation->used_tokens < 2)
        return error_set(error, "%s has too few tokens to score; give a longer text",
                         flags_text(flags, "text"));
    text->window = MIN((size_t)flags_int(flags, "context-len"), start + evaluation->used_tokens);
    if (!flags_given(flags, "context-len"))
        text->window = MIN(text->window, longest_window(&evaluation->client));
    if (text->window <= MAX(start, 1))
        return error_set(error,
                         "pieces of %zu tokens leave none to score; raise --context-len or --max-model-len",
                         text->window);
    return check_window(evaluation, &evaluation->client, error);
}

/* Logprobs of different tokens cannot be compared. */
static bool check_reference(const Evaluation *evaluation, Error *error) {
    TokenizedText theirs = {0};
    const TokenizedText *ours = &evaluation->tokenized;
    bool ok = scores_tokenize(&evaluation->reference, &evaluation->text, &theirs, error) &&
              ((json_equal(theirs.start, ours->start) && json_equal(theirs.tokens, ours->tokens)) ||
               error_set(error,
                         "it turns the text into other tokens (%zu, against %zu); name a reference with the "
                         "same tokenizer",
                         json_array_size(theirs.start) + json_array_size(theirs.tokens),
                         json_array_size(ours->start) + json_array_size(ours->tokens)));
    scores_free_tokens(&theirs);
    return ok && check_window(evaluation, &evaluation->reference, error);
}

static bool open_reference(Evaluation *evaluation, Error *error) {
    return (target_open(&evaluation->reference, evaluation->flags, TARGET_REFERENCE, error) &&
            check_reference(evaluation, error)) ||
           error_wrap(error, "--reference");
}

/* A running reference is checked before any scoring. One of our own starts only once the first server has
 * given its memory back. */
static bool score_both(Evaluation *evaluation, Error *error) {
    const Flags *flags = evaluation->flags;
    bool has_reference = flags_given(flags, "reference");
    bool starts_reference = has_reference && !target_is_running(flags, TARGET_REFERENCE);
    if (target_is_running(flags, TARGET_MAIN) && !starts_reference) target_warn_of_server_flags(flags);
    if (!target_open(&evaluation->client, flags, TARGET_MAIN, error) ||
        !scores_tokenize(&evaluation->client, &evaluation->text, &evaluation->tokenized, error) ||
        !choose_pieces(evaluation, error))
        return false;
    if (has_reference && !starts_reference && !open_reference(evaluation, error)) return false;
    if (!scores_collect(&evaluation->client, &evaluation->tokenized, evaluation->used_tokens,
                        &evaluation->scores, error))
        return false;
    target_close(&evaluation->client);
    if (!has_reference) return true;
    if (starts_reference && !open_reference(evaluation, error)) return false;
    return scores_collect(&evaluation->reference, &evaluation->tokenized, evaluation->used_tokens,
                          &evaluation->reference_scores, error) ||
           error_wrap(error, "--reference");
}

static void print_perplexity(const char *name, Estimate estimate) {
    printf("%-28s %.3f", name, estimate.value);
    if (!isnan(estimate.error)) printf(" +/- %.3f", estimate.error);
    putchar('\n');
}

static void print_table(const Evaluation *evaluation) {
    printf("%-28s %zu, in pieces of %zu\n", "Tokens scored", evaluation->scores.count,
           evaluation->tokenized.window);
    print_perplexity("Perplexity", statistics_perplexity(&evaluation->scores));
    if (!evaluation->reference_scores.count) return;
    Comparison comparison = statistics_compare(&evaluation->scores, &evaluation->reference_scores);
    print_perplexity("The reference's", statistics_perplexity(&evaluation->reference_scores));
    printf("%-28s %+.2f%%", "Change in perplexity", 100 * (comparison.ratio.value - 1));
    if (!isnan(comparison.ratio.error)) printf(" +/- %.2f%%", 100 * comparison.ratio.error);
    printf("\n%-28s %.4f\n", "Mean distance of logprobs", comparison.mean_distance);
    printf("%-28s %.4f\n", "Its 99th percentile", comparison.distance_p99);
    printf("%-28s %.2f%%\n", "Equal top tokens", 100 * comparison.same_top_share);
}

static void write_estimate(JsonWriter *json, const char *name, Estimate estimate) {
    json_begin_object(json, name);
    json_write_double(json, "value", estimate.value);
    json_write_double(json, "error", estimate.error);
    json_end_object(json);
}

static void print_json(const Evaluation *evaluation) {
    Buffer text = {0};
    JsonWriter json = {.out = &text, .style = {.indent = "  ", .key_separator = ": "}};
    json_begin_object(&json, NULL);
    json_write_int(&json, "tokens", (int64_t)evaluation->scores.count);
    json_write_int(&json, "context_len", (int64_t)evaluation->tokenized.window);
    write_estimate(&json, "perplexity", statistics_perplexity(&evaluation->scores));
    if (evaluation->reference_scores.count) {
        Comparison comparison = statistics_compare(&evaluation->scores, &evaluation->reference_scores);
        write_estimate(&json, "reference_perplexity", statistics_perplexity(&evaluation->reference_scores));
        write_estimate(&json, "ratio", comparison.ratio);
        json_write_double(&json, "mean_distance", comparison.mean_distance);
        json_write_double(&json, "distance_p99", comparison.distance_p99);
        json_write_double(&json, "same_top_share", comparison.same_top_share);
    }
    json_end_object(&json);
    puts(text.data);
    buffer_free(&text);
}

bool perplexity_run(const Flags *flags, Error *error) {
    Evaluation evaluation = {.flags = flags};
    own_server_catch_signals(own_server_on_signal);
    bool ok =
        text_input_read(&evaluation.text, flags_text(flags, "text"), error) && score_both(&evaluation, error);
    target_close(&evaluation.client);
    target_close(&evaluation.reference);
    if (ok && flags_bool(flags, "json")) print_json(&evaluation);
    if (ok && !flags_bool(flags, "json")) print_table(&evaluation);
    scores_free_tokens(&evaluation.tokenized);
    free(evaluation.scores.all);
    free(evaluation.reference_scores.all);
    buffer_free(&evaluation.text);
    return ok;
}
