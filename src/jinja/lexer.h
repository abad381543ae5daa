/* Splits a template into text and the tokens inside its tags, applying the rules for white space. */
#pragma once

#include "jinja/value.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_PRINT,     /* {{ */
    TOKEN_STATEMENT, /* {% */
    TOKEN_CLOSE,     /* }} or %} */
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_LITERAL,
} TokenKind;

typedef struct {
    TokenKind kind;
    int line;
    Value value; /* a literal's value; else the token's spelling */
} Token;

/* Set `run` and `source`, and zero the rest. The source has only \n for line ends, and a NUL after it. */
typedef struct {
    Run *run;
    Value source;
    size_t at, counted; /* `newlines` covers the first `counted` bytes */
    int newlines, brackets;
    char closer; /* inside a tag, the first byte of its end; else 0 */
} Lexer;

Token lexer_next(Lexer *lexer);
