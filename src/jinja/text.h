/* Python's string operations, on UTF-8. Offsets count bytes unless they say otherwise. */
#pragma once

#include "base/utf8.h"
#include "jinja/value.h"

typedef enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 } Side;
typedef enum { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZE, CASE_TITLE } Case;

/* Reads the character at `*at` and steps over it. */
static inline uint32_t text_next(Value text, size_t *at) {
    uint32_t code;
    *at += utf8_decode(text.text + *at, text.size - *at, &code);
    return code;
}

static inline Value text_part(Value text, size_t start, size_t end) {
    Value part = with_trust(make_text(text.text + start, end - start), text.trust);
    part.markup = text.markup;
    return part;
}

bool code_is_space(uint32_t code);
bool code_is_letter(uint32_t code);
bool code_is_digit(uint32_t code);
bool code_is_printable(uint32_t code);

size_t text_length(Run *run, Value text);                    /* in characters */
size_t text_offset(Run *run, Value text, size_t characters); /* at most the size */
Value text_characters(Run *run, Value text);
int64_t text_find(Run *run, Value text, Value part, size_t start); /* or -1 */
int64_t text_find_last(Run *run, Value text, Value part);

/* `characters` and `separator` mean white space unless they are given. A negative `limit` is no limit. */
Value text_strip(Run *run, Value text, Value characters, Side side);
Value text_split(Run *run, Value text, Value separator, int64_t limit, Side from);
Value text_lines(Run *run, Value text, bool keep_ends);
Value text_replace(Run *run, Value text, Value old, Value new, int64_t limit);
Value text_change_case(Run *run, Value text, Case to);
bool text_has_case(Run *run, Value text, Case wanted);                      /* islower and isupper */
Value text_pad(Run *run, Value text, int64_t width, Value fill, Side side); /* SIDE_BOTH centres */

/* format.c */
Value text_percent(Run *run, Value format, Value arguments);              /* format % arguments */
Value text_format(Run *run, Value format, Value positional, Value named); /* format.format(...) */
