/* Sets of Unicode characters, and the terms for the bytes that spell them. */
#pragma once

#include "grammar/automaton/terms.h"

enum { LAST_CHARACTER = 0x10FFFF };

typedef struct {
    uint32_t low, high;
} CharRange;

/* Zeroed, it is empty. Ranges may overlap. The owner frees `ranges`. */
typedef struct {
    CharRange *ranges;
    size_t count, capacity;
} CharSet;

void char_set_add(CharSet *set, uint32_t low, uint32_t high);
void char_set_invert(CharSet *set);

typedef enum {
    SPELL_RAW, /* UTF-8 */
    /* Inside a JSON string. A set within ASCII, such as the digits, gets \u escapes only for control
     * characters, so that a model has no odd way to write a date. */
    SPELL_JSON,
    SPELL_JSON_FULLY, /* with every escape; what is to be excluded needs this */
} Spelling;

static inline Spelling spelled_fully(Spelling spelling) {
    return spelling == SPELL_RAW ? SPELL_RAW : SPELL_JSON_FULLY;
}

/* One character of the set, which this frees. Surrogates are no characters. */
Term term_of_set(Terms *terms, CharSet *set, Spelling spelling);
Term term_of_characters(Terms *terms, uint32_t low, uint32_t high, Spelling spelling);
Term term_any_character(Terms *terms, Spelling spelling);
Term term_any_text(Terms *terms, Spelling spelling);

/* Every spelling of a UTF-8 text. */
Term term_spelled(Terms *terms, const char *text, size_t size, Spelling spelling);

/* The texts in which a string of `term` occurs, and the raw ones in which none does. */
Term term_containing(Terms *terms, Term term, Spelling spelling);
Term term_text_without(Terms *terms, Term term);
