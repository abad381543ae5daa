/* Rules for a whole assistant's turn, in the markup that its parser reads. Thinking is free, and ends only
 * where the parser would end it. A tool's arguments are compiled only once the model has named the tool. */
#pragma once

#include "chat/parser.h"
#include "grammar/rule.h"
#include "text/tokenizer.h"

/* Thinking, then `answer`. */
Rule *rule_answer_turn(const ParserOptions *parsing, Rule *answer);

/* Thinking, then one call to `named`; or, if that is NULL, calls to any of the tools. All fit their schemas.
 */
Rule *rule_calling_turn(const ParserOptions *parsing, const json_t *named, const Tokenizer *tokenizer);

/* In the other two the model chooses whether to call. Calls name a declared tool, and those of strict tools
 * fit their schemas. */

/* Thinking, then either calls or `answer`. */
Rule *rule_calls_or_answer_turn(const ParserOptions *parsing, Rule *answer, const Tokenizer *tokenizer);

/* Any text, with calls in it. */
Rule *rule_free_turn(const ParserOptions *parsing);
