/* What the engine asks of a back end in one step, and what comes back. Every record is pointer-free.
 *
 * A sequence holds a slot while it runs. The back end keeps, per slot, the sampling settings, the tokens so
 * far (the history), penalty counts and page tables. It appends what it samples to the history, so the engine
 * can submit the next step before it has seen this one's tokens.
 *
 * Drafts. With k = Limits.drafts above 0, a slot also has a length n: the admission's token_count, plus every
 * token appended since. Each entry that samples leaves k guesses at the next tokens in history[n .. n + k),
 * and the slot's next entry is a verifying one. A draft of NO_DRAFT is never accepted, and only more of them
 * follow it; its row may be skipped or run on any token. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "backend/copy.h"
#include "base/mix.h"

enum { MAX_BIASES = 1024, MAX_BANS = 1024, MAX_DRAFTS = 15, MAX_NGRAM = 32 };
enum { NO_DRAFT = -1, REJECTED = -1, NOT_FINITE = -2 };

/* Applied to the logits in this order: mask, bias, bans, penalties, temperature, min-p, top-k, top-p.
 * Ties at the edge of top-k or top-p are all kept. The sample is the largest logit + gumbel_noise() among the
 * kept. */
typedef struct {
    uint64_t seed;
    float temperature;        /* 0 takes the largest logit, the lowest id among equals */
    float top_p;              /* 1 is off; keeps a token if the likelier ones hold less than this share */
    float min_p;              /* 0 is off */
    int32_t top_k;            /* 0 is off */
    float repetition_penalty; /* 1 is off; covers prompt and output */
    float presence_penalty, frequency_penalty; /* cover the output */
} Sampling;

/* Whether a row's sample or TokenLogprob depends on all of its logits at once; `top` is as in Entry. If not,
 * and for every draft, ranks that share the vocabulary need only compare the winners among their own tokens.
 */
PORTABLE bool needs_whole_row(const Sampling *sampling, int top) {
    return top >= 0 ||
           (sampling->temperature > 0 && (sampling->top_k > 0 || sampling->top_p < 1 || sampling->min_p > 0));
}

typedef struct {
    int32_t token;
    float bias;
} TokenBias;

/* Gives a slot to a sequence. The `*_at` fields index Step.words. */
typedef struct {
    Sampling sampling;
    int32_t slot;
    int32_t tokens_at, token_count; /* the history: prompt, then any output from before a preemption */
    int32_t prompt_count;
    int32_t biases_at, bias_count; /* TokenBias records of two words, with distinct tokens */
    int32_t bans_at, ban_count;    /* tokens that may not be sampled into a position below `ban_until` */
    int32_t ban_until;
} Admission;

/* Positions from index * page_tokens on, of this slot and cache group, live in `page`. A table's stale
 * entries are never cleared: a back end reads only those that cover the positions a row may see. */
typedef struct {
    int32_t slot, group, index, page;
} PageUpdate;

/* Runs history[position .. position + rows) of a slot. A slot has at most one entry in a step. */
typedef struct {
    int32_t slot, position, rows;
    int32_t scored;  /* the last `scored` rows each yield a TokenLogprob for the token after them */
    int32_t samples; /* 1: the last row samples that token and appends it; others find it in the history */
    int32_t top;     /* TopLogprobs wanted with each; -1 for the token alone, without logprob and rank */
    int32_t mask;    /* which of the step's masks limits sampling, or -1 */

    int32_t mtp_drafts; /* if it samples: how many of its k new drafts come from the draft operations */
} Entry;

/* A verifying entry of depth d, from 0 to k, has rows = scored = d + 1 and samples = 1. It runs the last
 * token and the first d drafts, history[n - 1 .. n + d). Only the back end knows n, so `position` is just an
 * upper bound of n - 1. Row i samples the token for position n + i exactly as plain decoding would: with that
 * position's noise and bans, with drafts 1 to i counted as output, and under the mask `mask + i`. Row 0 is
 * accepted, and row i + 1 is if row i was and sampled draft i + 1. The accepted rows' tokens are appended;
 * the others' TokenLogprobs have the token REJECTED.
 *
 * New drafts come last in a step, for every entry that samples, n being the slot's new length:
 *
 * - The first `mtp_drafts` from the program's draft operations. These fill their cache for all rows of the
 * step, whether or not the entry samples: the row at position p joins its main state with history[p + 1].
 * What rejected rows write is overwritten before it is read. The last accepted row, at n - 2, gives the
 * logits of draft 1. Draft j + 1 comes from one more row, at n - 2 + j, which joins the previous row's state
 * with draft j. A draft is the largest logit (the lowest id among equals) at temperature 0, else the largest
 * logit / temperature + gumbel_noise() of the position that the draft takes. No other setting applies.
 *
 * - The rest by lookup. For each e below n, count the tokens, up to ngram_max, in which history[0 .. e) and
 *   history[0 .. n) end alike. The match is the e with the largest count, the highest among equals, or 0 if
 *   none has any. drafting.h says which drafts it offers. They are taken if they begin with those from the
 *   draft operations. If not, the rest are NO_DRAFT.
 *
 * The pages of a sampling entry cover its rows and, with draft operations, k - 1 positions more. */

/* Recurrent state. A slot has one, which an entry at position 0 starts from zero. Any other entry goes on
 * from where the slot's last one ended, and leaves the state as it is after the last accepted row. A snapshot
 * is a copy of it, in Plan.snapshot_pages pages of the cache, in a layout of the back end's own.
 *
 * A slot has at most one StateCopy of each kind in a step, and then has an entry too. */
typedef struct {
    int32_t slot;
    int32_t pages_at; /* in Step.words */
    /* RESTORE sets the state from the snapshot, before the entry runs. Any other is a multiple of
     * page_tokens: the snapshot is written if the entry has an accepted row at position - 1, and holds the
     * state after it. */
    int32_t position;
} StateCopy;

enum { RESTORE = 0 };

/* Admissions apply first, then page updates, then entries. Verifying entries come first, from the deepest
 * to the shallowest, then those of one row, then the longer ones.
 *
 * Copies start once all earlier steps have finished, and run beside this step and later ones. With
 * Plan.tiers, a step may have nothing else, or nothing at all: it then only asks for results. */
typedef struct {
    const Admission *admissions;
    const PageUpdate *pages;
    const Entry *entries;
    const int32_t *words;
    const Copy *copies;
    const StateCopy *state_copies;
    int admission_count, page_count, entry_count, word_count, copy_count, state_copy_count;
    int verifying_count; /* of the entries */
    int mask_count;      /* at most limits_decode_rows() */
    int head_cut; /* the draft operations choose among the first head_tokens() only; 0 with several ranks */
} Step;

/* A tokenizer gives its commonest tokens the lowest ids, so a draft may save time by reading only the first
 * half or quarter of the head. */
enum { HEAD_CUTS = 3, HEAD_TOKEN_UNIT = 64 };

PORTABLE int head_tokens(int vocab, int cut) {
    int tokens = ((vocab >> cut) + HEAD_TOKEN_UNIT - 1) / HEAD_TOKEN_UNIT * HEAD_TOKEN_UNIT;
    return tokens > 0 && tokens < vocab ? tokens : vocab;
}

/* Logprobs are raw: the log-softmax of the model's logits, before any of Sampling. If a logit of the row is
 * NaN or infinite, the token is NOT_FINITE, and a row that samples appends token 0. */
typedef struct {
    int32_t token;
    float logprob;
    int32_t rank; /* 1 + the tokens with a larger logit */
} TokenLogprob;

typedef struct {
    int32_t token;
    float logprob;
} TopLogprob;

/* Both lists have k tokens. */
typedef struct {
    int32_t tokens[MAX_DRAFTS];
    int32_t looked_up[MAX_DRAFTS]; /* what lookup offered, taken or not; nothing if mtp_drafts is k */
    int32_t match_length;          /* of the match that it copied from */
} Drafts;

/* Of experts in host memory, since load: how many the steps that only decode have needed, each once in a
 * step, and how many of those had to be fetched. */
typedef struct {
    uint64_t lookups, misses;
} ExpertCounts;

/* TokenLogprobs in the order of the entries and their rows. */
typedef struct {
    const TokenLogprob *scores;
    const TopLogprob *top; /* [score_count][Limits.max_top], likeliest first, the lower id among equals */
    int score_count;
    const Drafts *drafts; /* [entry_count]: the new ones of the entries that sample */
    ExpertCounts experts; /* zeros if the step has no entries */

    /* Of the copies that have finished since the last result, whichever steps carried them. */
    const CopyResult *copies;
    int copy_count;
} StepResult;
