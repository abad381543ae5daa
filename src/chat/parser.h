/* Splits a model's output into reasoning, text and tool calls as it is generated (docs/tools.md).
 *
 * The result does not depend on how the output is cut into pieces, the time is linear in its length, and no
 * output is an error. One parser per output, one thread at a time. */
#pragma once

#include "base/json.h"
#include "chat/markup.h"
#include "chat/turn.h"

/* Where the prompt leaves the model. */
typedef enum {
    OPENING_UNDECIDED, /* it thinks only if its first text that is not white space is the opening mark */
    OPENING_THINKING,  /* it thinks until the closing mark, or until it calls a declared tool */
    OPENING_ANSWER,    /* thinking is over, or off */
} Opening;

/* Zeroed, all output is text. */
typedef struct {
    const ThinkingMarkup *thinking; /* NULL leaves thinking in the text */
    const CallMarkup *calls;        /* NULL leaves calls in the text */
    json_t *tools;                  /* a Conversation's; NULL, too, leaves calls in the text */
    Opening opening;
    bool continues;      /* the output goes on from the middle of a message: its first white space counts */
    bool single_call;    /* calls after the first are dropped */
    bool drop_reasoning; /* so is the thinking */
    bool forced;         /* a grammar shapes the calls, so a JSON value does not end before it is whole */
    bool formatted; /* a grammar shapes the answer: calls from its start, or a text in which no mark counts */
} ParserOptions;

/* Reads the end of the rendered prompt. If that stops inside a message, `continued` is the message's text;
 * otherwise it is NULL. */
Opening parser_opening(const ThinkingMarkup *thinking, const char *prompt, size_t size,
                       const char *continued);

/* Whether this is one of the marks that the parser reads. Its token must not be skipped as special. */
bool parser_reads_mark(const ParserOptions *options, const char *text, size_t size);

typedef struct Parser Parser;

/* `options` and the empty `turn` are borrowed. The calls' ids are as random as `id_seed`. */
Parser *parser_open(const ParserOptions *options, uint64_t id_seed, Turn *turn);
void parser_close(Parser *parser);

/* Adds to the turn whatever these bytes settle. If they are whole characters, so is what it adds. */
void parser_push(Parser *parser, const char *text, size_t size);

/* Ends the output: releases what was held back and closes the last block. `cut` says that something other
 * than the model ended it, so a call in progress is left unfinished. */
void parser_finish(Parser *parser, bool cut);

bool parser_is_thinking(const Parser *parser);

/* How many bytes at the output's start are known to be thinking or its marks, and whether that is all. */
size_t parser_thought_size(const Parser *parser, bool *is_over);
