/* Rules for a whole assistant's turn, in the markup that its parser reads. Thinking is free, and ends only
 * where the parser would end it. */
#pragma once

#include "chat/parser.h"
#include "grammar/rule.h"
#include "text/tokenizer.h"

/* Thinking, then `answer`. */
Rule *rule_answer_turn(const ParserOptions *parsing, Rule *answer);

/* Thinking, then one call to `named`; or, if that is NULL, calls to any of the tools. */
Rule *rule_calling_turn(const ParserOptions *parsing, const json_t *named, const Tokenizer *tokenizer);
