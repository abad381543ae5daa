/* What the tests of the reply parser share. A parse is spelled as "R[reasoning]", "T[text]" and
 * "name[arguments]", with "..." after a call that was cut. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>

#include "chat/parser.h"
#include "support/quoted_json.h"

#include <cmocka.h>

typedef enum { ENDED, CUT, STILL_RUNNING } End;

/* Parsers by name, or NULL for none. The caller releases `tools`: clock, `two words`, edit and scan. */
ParserOptions options_for(const char *thinking, const char *calls, Opening opening);

/* Parses a first piece of `first` bytes, and then pieces of `step`. The caller frees the result. */
char *spell(const ParserOptions *options, const char *output, size_t first, size_t step, End end);

/* Parses the output whole, cut in two at every byte, and in pieces of 1 to 4 bytes. */
void check_cuts(const ParserOptions *options, const char *output, End end, const char *wanted);

/* Both have ' for ". */
typedef struct {
    const char *output, *parse;
} Case;

/* Calls check_cuts for each, up to one without an output, and releases options.tools. */
void check_cases(ParserOptions options, End end, const Case *cases);

#define CHECK_CASES(options, end, ...) check_cases(options, end, (const Case[]){__VA_ARGS__, {NULL, NULL}})
#define GLM_THINKING options_for("glm45", "glm47", OPENING_THINKING)
#define GLM_ANSWER options_for("glm45", "glm47", OPENING_ANSWER)
#define CALL(inside) "<tool_call>" inside "</tool_call>"
#define ARG(key, value) "<arg_key>" key "</arg_key><arg_value>" value "</arg_value>"
