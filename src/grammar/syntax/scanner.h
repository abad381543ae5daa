/* Reads the text of a regex or a grammar. */
#pragma once

#include "grammar/automaton/terms.h"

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
