/* Has a server score a text, through the routes that nibble and vLLM share. */
#pragma once

#include "cli/client/client.h"

/* A text's tokens, and how they are cut. A zeroed one is empty. */
typedef struct {
    json_t *start;  /* the ids that the tokenizer puts before any text, such as its BOS */
    json_t *tokens; /* the ids of the text itself */
    size_t window;  /* each piece is `start` and then tokens, so many in all */
} TokenizedText;

/* A token that has others before it in its piece. */
typedef struct {
    double logprob;
    int32_t top_token; /* the likeliest in its place */
} TokenScore;

typedef struct {
    TokenScore *all; /* the caller frees it */
    size_t count, capacity;
} TokenScores;

/* Sets `start` and `tokens`. Free them after a failure too. */
bool scores_tokenize(const Client *client, const Buffer *text, TokenizedText *tokenized, Error *error);
void scores_free_tokens(TokenizedText *tokenized);

/* Appends the scores of the first `count` tokens, each piece on its own. */
bool scores_collect(const Client *client, const TokenizedText *text, size_t count, TokenScores *scores,
                    Error *error);
