/* What the engine asks of a back end in one step, and what comes back. Every record is pointer-free.
 *
 * A sequence holds a slot while it runs. The back end keeps, per slot, the sampling settings, the tokens so
 * far (the history), penalty counts and page tables. It appends what it samples to the history, so the engine
 * can submit the next step before it has seen this one's tokens. */
#pragma once

#include <stdint.h>

enum { MAX_BIASES = 1024, MAX_BANS = 1024 };

/* Applied to the logits in this order: mask, bias, bans, penalties, temperature, min-p, top-k, top-p.
 * Ties at the edge of top-k or top-p are all kept. The draw is the largest logit + gumbel_noise() among the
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
    int32_t scored;  /* the last `scored` rows each yield a Score for the token after them */
    int32_t samples; /* 1: the last row draws that token and appends it; the others find it in the history */
    int32_t top;  /* alternatives wanted with each Score; -1 if only the token is, without logprob and rank */
    int32_t mask; /* which of the step's masks limits the draw, or -1 */
} Entry;

/* Admissions apply first, then page updates, then entries. Entries of one row come before the longer ones. */
typedef struct {
    const Admission *admissions;
    const PageUpdate *pages;
    const Entry *entries;
    const int32_t *words;
    int admission_count, page_count, entry_count, word_count;
    int mask_count;
} Step;

/* Logprobs are raw: the log-softmax of the model's logits, before any of Sampling. */
typedef struct {
    int32_t token;
    float logprob;
    int32_t rank; /* 1 + the tokens with a larger logit */
} Score;

typedef struct {
    int32_t token;
    float logprob;
} Alternative;

/* Scores in the order of the entries and their rows. */
typedef struct {
    const Score *scores;
    const Alternative *top; /* [score_count][Plan.max_top], likeliest first, the lower id among equals */
    int score_count;
} StepResult;
