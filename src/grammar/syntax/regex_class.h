/* The parts of a regex that stand for one character: escapes and classes. */
#pragma once

#include "grammar/automaton/characters.h"

/* A place in a source text. Its first fault sticks, and moves it to the end. */
typedef struct {
    const char *start, *at, *end;
    const char *fault; /* a constant, or NULL */
    size_t fault_offset;
} Scanner;

static inline Scanner scanner_of(const char *text, size_t size) {
    return (Scanner){text, text, text + size, NULL, 0};
}

void scan_fail(Scanner *scanner, const char *fault);
int scan_peek(const Scanner *scanner);              /* the next byte, or -1 */
bool scan_take(Scanner *scanner, const char *text); /* if that comes next */
uint32_t scan_character(Scanner *scanner);
bool scan_number(Scanner *scanner, uint32_t *number); /* false without digits; at most UNBOUNDED */

/* A count in braces, such as {2}, {2,} or {,5}. False, and without a move, if none comes next. */
bool scan_counts(Scanner *scanner, uint32_t *min, uint32_t *max);

/* After a backslash: the character that the escape stands for. */
uint32_t scan_escape(Scanner *scanner);

/* Adds a character, an escape such as \d, or a class in brackets to the empty set. */
void scan_set(Scanner *scanner, bool ignore_case, CharSet *set);
