/* The parts of a regex that stand for one character: escapes and classes. */
#pragma once

#include "grammar/automaton/characters.h"
#include "grammar/syntax/scanner.h"

/* After a backslash: the character that the escape stands for. */
uint32_t scan_escape(Scanner *scanner);

/* Adds a character, an escape such as \d, or a class in brackets to the empty set. */
void scan_set(Scanner *scanner, bool ignore_case, CharSet *set);
