#include "engine/sequence.h"

#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

static bool check_count(const char *what, int count, int most, Error *error) {
    if (count >= 0 && count <= most) return true;
    return error_set(error, "%d %s were asked for; expected 0 to %d", count, what, most);
}

static bool check_token(const Layout *layout, const char *what, int32_t token, Error *error) {
    if (token >= 0 && token < layout->vocab) return true;
    return error_set(error, "%s token id %d is out of vocabulary; expected 0 to %d", what, token,
                     layout->vocab - 1);
}

static bool check_options(const Layout *layout, const SequenceOptions *options, Error *error) {
    const Limits *limits = &layout->plan.limits;
    if (options->prompt_count < 1)
        return error_set(error, "the prompt is empty; expected at least one token");
    if (options->max_tokens < 0 || options->min_tokens < 0)
        return error_set(error, "max_tokens is %d and min_tokens is %d; neither may be negative",
                         options->max_tokens, options->min_tokens);
    int longest = limits->max_len - (options->max_tokens > 0);
    if (options->prompt_count > longest)
        return error_set(
            error, "the prompt has %d tokens, but the maximum context length of %d allows %d; shorten it",
            options->prompt_count, limits->max_len, longest);
    if (!check_count("logit biases", options->bias_count, MAX_BIASES, error) ||
        !check_count("stop tokens", options->stop_count, MAX_BANS, error) ||
        (options->logprobs && !check_count("logprobs", options->top, limits->max_top, error)) ||
        (options->prompt_logprobs &&
         !check_count("prompt logprobs", options->prompt_top, limits->max_top, error)))
        return false;
    for (int i = 0; i < options->prompt_count; i++)
        if (!check_token(layout, "prompt", options->prompt[i], error)) return false;
    for (int i = 0; i < options->bias_count; i++)
        if (!check_token(layout, "logit_bias", options->biases[i].token, error)) return false;
    for (int i = 0; i < options->stop_count; i++)
        if (!check_token(layout, "stop", options->stop_tokens[i], error)) return false;
    return true;
}

static void hash_whole_pages(Sequence *sequence, const Layout *layout) {
    if (!layout->prefix_cache) return;
    size_t page_tokens = (size_t)layout->plan.page_tokens;
    size_t next = layout->has_mtp; /* the token after a page has shaped its last position */
    for (size_t i = sequence->hash_count; i < (sequence->token_count - next) / page_tokens; i++) {
        PrefixHash link[2] = {
            i ? sequence->hashes[i - 1] : sequence->salt_hash,
            XXH3_128bits_withSeed(sequence->tokens + i * page_tokens, (page_tokens + next) * sizeof(int32_t),
                                  layout->hash_seed),
        };
        sequence->hashes[sequence->hash_count++] =
            XXH3_128bits_withSeed(link, sizeof link, layout->hash_seed);
    }
}

Sequence *sequence_new(const Layout *layout, const SequenceOptions *options, Error *error) {
    if (!check_options(layout, options, error)) {
        if (options->constraint) options->constraint->free(options->constraint);
        return NULL;
    }
    Sequence *sequence = xmalloc(sizeof *sequence);
    *sequence = (Sequence){
        .options = *options,
        .timings.submitted = clock_seconds(),
        .token_count = options->prompt_count,
        .refused_spare = -1,
        .slot = NO_SLOT,
    };
    sequence->drafting.latest = sequence->drafting.earlier =
        acceptance_at_first(options->prompt, options->prompt_count, layout->vocab);
    SequenceOptions *own = &sequence->options;
    own->max_tokens = MIN(own->max_tokens, layout->plan.limits.max_len - own->prompt_count);
    own->min_tokens = MIN(own->min_tokens, own->max_tokens);
    own->biases = xmemdup(options->biases, options->bias_count * sizeof(TokenBias));
    own->stop_tokens = xmemdup(options->stop_tokens, options->stop_count * sizeof(int32_t));
    own->cache_salt = NULL;
    if (!layout->by_priority) own->priority = 0;

    /* Sized for the longest outcome, so that decoding never reallocates. */
    size_t length = (size_t)own->prompt_count + own->max_tokens;
    size_t overrun = limits_positions(&layout->plan.limits) - layout->plan.limits.max_len;
    size_t pages = CEIL_DIV(length + overrun, (size_t)layout->plan.page_tokens);
    own->prompt = sequence->tokens = xmalloc(length * sizeof(int32_t));
    memcpy(sequence->tokens, options->prompt, options->prompt_count * sizeof(int32_t));
    sequence->hashes = xmalloc(pages * sizeof(PrefixHash));
    for (int group = 0; group < layout->groups; group++)
        sequence->tables[group].pages = xmalloc(pages * sizeof(int));
    sequence->snapshot.pages = xcalloc(layout->snapshot_pages, sizeof(int));
    sequence->next_snapshot.pages = xcalloc(layout->snapshot_pages, sizeof(int));

    const char *salt = options->cache_salt;
    if (salt) sequence->salt_hash = XXH3_128bits_withSeed(salt, strlen(salt), layout->hash_seed);
    hash_whole_pages(sequence, layout);
    return sequence;
}

void sequence_free(Sequence *sequence) {
    sequence_drop_constraint(sequence);
    for (int group = 0; group < MAX_CACHE_GROUPS; group++) free(sequence->tables[group].pages);
    free((void *)sequence->options.biases);
    free((void *)sequence->options.stop_tokens);
    free(sequence->snapshot.pages);
    free(sequence->next_snapshot.pages);
    free(sequence->hashes);
    free(sequence->tokens);
    free(sequence);
}

void sequence_drop_constraint(Sequence *sequence) {
    Constraint *constraint = sequence->options.constraint;
    if (constraint) constraint->free(constraint);
    sequence->options.constraint = NULL;
}

void sequence_append(Sequence *sequence, const Layout *layout, int32_t token) {
    CHECK(sequence->token_count <= sequence_row_limit(sequence));
    sequence->tokens[sequence->token_count++] = token;
    hash_whole_pages(sequence, layout);
}

bool sequence_stops_at(const Sequence *sequence, int32_t token) {
    for (int i = 0; i < sequence->options.stop_count; i++)
        if (sequence->options.stop_tokens[i] == token) return true;
    return false;
}

int sequence_row_end(const Sequence *sequence) {
    return MIN(sequence_device_length(sequence), sequence_row_limit(sequence));
}
