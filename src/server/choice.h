/* The output of one sequence: the engine's events in, and text, tokens and logprobs out. All of it is kept,
 * with a mark at what a stream has sent, so that whole and streamed replies are written by the same code. */
#pragma once

#include "chat/thought_filter.h"
#include "server/request.h"
#include "text/detokenizer.h"
#include "text/stop_matcher.h"

typedef struct {
    TokenLogprob *scores;
    TopLogprob *top; /* [count][top_count] */
    int top_count;
    size_t count, capacity, top_capacity;
} ScoreList;

typedef enum { ENDING_NONE, ENDING_EOS, ENDING_STOP_TOKEN, ENDING_STOP_STRING, ENDING_LENGTH } Ending;

/* Set `request`, `prompt` and `index`, and zero the rest. */
typedef struct {
    const Request *request;
    const Prompt *prompt;
    int index;

    Buffer text;          /* as the model wrote it */
    Turn turn;            /* of a chat: the same text, parsed. Its blocks are closed once `ending` is set. */
    int reasoning_tokens; /* of `output` */
    ScoreList prompt_scores; /* from the prompt's second token on */
    ScoreList output;        /* a final stop token too; logprobs are set only if the request asks for them */
    int cached_tokens;
    Ending ending;
    int stop; /* the token of ENDING_STOP_TOKEN, or the index of ENDING_STOP_STRING's string */

    /* A stream has sent all before this. */
    struct {
        bool anything;
        size_t text_bytes, tokens;
        int events;        /* for a format that numbers them */
        TurnCursor turn;   /* the format moves it, with turn_next */
        size_t characters; /* of the tokens' texts: where a completion's `text_offset` goes on */
    } sent;

    Detokenizer detokenizer;
    StopMatcher *stops; /* only while tokens are coming, which bounds their memory by the engine's slots */
    ThoughtFilter *thoughts; /* keeps them from the stop strings, until the answer begins */
    Buffer piece;
    Parser *parser;
} Choice;

/* Takes the next event of a choice that has not ended, except a failure or a cancellation. A stop string
 * ends the choice before its sequence: the caller then cancels that. */
void choice_take(Choice *choice, const Event *event);

/* Whether the model ended its turn with calls, all whole, for the client to run. */
bool choice_wants_tools(const Choice *choice);

/* OpenAI's word for how it ended, or NULL if it has not. */
const char *choice_finish_reason(const Choice *choice);

/* In tokens. A prompt counts once, however many samples it has. */
typedef struct {
    int64_t prompt, cached, output, reasoning;
} Usage;

Usage choices_usage(const Choice *choices, int count);

void choice_mark_sent(Choice *choice);
void choice_free(Choice *choice);
