#include "grammar/automaton/characters.h"

#include "base/memory.h"
#include "base/utf8.h"

void char_set_add(CharSet *set, uint32_t low, uint32_t high) {
    if (low > high) return;
    RESERVE(set->ranges, set->capacity, set->count + 1);
    set->ranges[set->count++] = (CharRange){low, high};
}

static int compare_ranges(const void *a, const void *b) {
    uint32_t x = ((const CharRange *)a)->low, y = ((const CharRange *)b)->low;
    return (x > y) - (x < y);
}

static void merge_ranges(CharSet *set) {
    if (set->count < 2) return;
    qsort(set->ranges, set->count, sizeof *set->ranges, compare_ranges);
    CharRange *last = set->ranges;
    for (size_t i = 1; i < set->count; i++) {
        if (set->ranges[i].low <= last->high + 1)
            last->high = MAX(last->high, set->ranges[i].high);
        else
            *++last = set->ranges[i];
    }
    set->count = last + 1 - set->ranges;
}

void char_set_invert(CharSet *set) {
    merge_ranges(set);
    CharSet gaps = {0};
    uint32_t next = 0;
    for (size_t i = 0; i < set->count; i++) {
        if (set->ranges[i].low) char_set_add(&gaps, next, set->ranges[i].low - 1);
        next = set->ranges[i].high + 1;
    }
    char_set_add(&gaps, next, LAST_CHARACTER);
    free(set->ranges);
    *set = gaps;
}

/* UTF-8, hexadecimal numbers and surrogate pairs all write a number as digits of some bits each. */
typedef struct {
    int bits;
    Term (*digit)(Terms *terms, uint32_t low, uint32_t high);
    uint32_t lead, later; /* added to the first digit, and to each of the others */
} Radix;

/* The numbers from `low` to `high`, with `rest` digits after the first. */
static Term span(Terms *terms, Radix radix, uint32_t low, uint32_t high, int rest) {
    if (!rest) return radix.digit(terms, radix.lead + low, radix.lead + high);
    int shift = radix.bits * rest;
    uint32_t mask = (1U << shift) - 1;
    Radix later = radix;
    later.lead = radix.later;
    Term term = NOTHING;
    while (low <= high) {
        /* A run has one first digit, or else all possible digits after it. */
        bool whole = !(low & mask) && high - low >= mask;
        uint32_t end = whole ? ((high + 1) & ~mask) - 1 : MIN(high, low | mask);
        Term first = radix.digit(terms, radix.lead + (low >> shift), radix.lead + (end >> shift));
        term = term_or(terms, term,
                       term_concat(terms, first, span(terms, later, low & mask, end & mask, rest - 1)));
        low = end + 1;
    }
    return term;
}

static Term hex_digit(Terms *terms, uint32_t low, uint32_t high) {
    Term decimal = term_range(terms, '0' + low, '0' + MIN(high, 9));
    if (high < 10) return decimal;
    low = MAX(low, 10) - 10;
    high -= 10;
    Term letter =
        term_or(terms, term_range(terms, 'a' + low, 'a' + high), term_range(terms, 'A' + low, 'A' + high));
    return term_or(terms, decimal, letter);
}

static Term u_escape(Terms *terms, uint32_t low, uint32_t high) {
    return term_concat(terms, term_text(terms, "\\u"),
                       span(terms, (Radix){4, hex_digit, 0, 0}, low, high, 3));
}

static void add_utf8(Terms *terms, TermList *list, uint32_t low, uint32_t high) {
    static const struct {
        uint32_t low, high, lead;
        int rest;
    } forms[] = {{0, 0x7F, 0, 0},
                 {0x80, 0x7FF, 0xC0, 1},
                 {0x800, 0xD7FF, 0xE0, 2},
                 {0xE000, 0xFFFF, 0xE0, 2},
                 {0x10000, LAST_CHARACTER, 0xF0, 3}};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        uint32_t from = MAX(low, forms[i].low), to = MIN(high, forms[i].high);
        Radix radix = {6, term_range, forms[i].lead, 0x80};
        if (from <= to) term_list_push(list, span(terms, radix, from, to, forms[i].rest));
    }
}

static void add_u_escapes(Terms *terms, TermList *list, uint32_t low, uint32_t high) {
    if (low <= MIN(high, 0xD7FF)) term_list_push(list, u_escape(terms, low, MIN(high, 0xD7FF)));
    if (MAX(low, 0xE000) <= MIN(high, 0xFFFF))
        term_list_push(list, u_escape(terms, MAX(low, 0xE000), MIN(high, 0xFFFF)));
    if (high < 0x10000) return;
    Radix pair = {10, u_escape, 0xD800, 0xDC00};
    term_list_push(list, span(terms, pair, MAX(low, 0x10000) - 0x10000, high - 0x10000, 1));
}

static void add_json(Terms *terms, TermList *list, CharRange range, bool fully) {
    static const char escaped[] = "\"\\/\b\f\n\r\t", letters[] = "\"\\/bfnrt";
    add_utf8(terms, list, MAX(range.low, ' '), MIN(range.high, '"' - 1));
    add_utf8(terms, list, MAX(range.low, '"' + 1), MIN(range.high, '\\' - 1));
    add_utf8(terms, list, MAX(range.low, '\\' + 1), range.high);
    for (size_t i = 0; escaped[i]; i++)
        if (range.low <= (uint32_t)escaped[i] && (uint32_t)escaped[i] <= range.high)
            term_list_push(list, term_bytes(terms, (char[]){'\\', letters[i]}, 2));
    add_u_escapes(terms, list, range.low, fully ? range.high : MIN(range.high, ' ' - 1));
    if (!fully && range.high == 0x7F) add_u_escapes(terms, list, 0x7F, 0x7F);
}

Term term_of_set(Terms *terms, CharSet *set, Spelling spelling) {
    merge_ranges(set);
    bool fully = spelling == SPELL_JSON_FULLY || (set->count && set->ranges[set->count - 1].high > 0x7F);
    TermList list = {0};
    for (size_t i = 0; i < set->count && !terms_failed(terms); i++) {
        CharRange range = {set->ranges[i].low, MIN(set->ranges[i].high, LAST_CHARACTER)};
        if (range.low > range.high) continue;
        if (spelling == SPELL_RAW)
            add_utf8(terms, &list, range.low, range.high);
        else
            add_json(terms, &list, range, fully);
    }
    free(set->ranges);
    *set = (CharSet){0};
    return term_or_all(terms, &list);
}

Term term_of_characters(Terms *terms, uint32_t low, uint32_t high, Spelling spelling) {
    CharSet set = {0};
    char_set_add(&set, low, high);
    return term_of_set(terms, &set, spelling);
}

Term term_any_character(Terms *terms, Spelling spelling) {
    return term_of_characters(terms, 0, LAST_CHARACTER, spelling);
}

Term term_any_text(Terms *terms, Spelling spelling) {
    return term_star(terms, term_any_character(terms, spelling));
}

Term term_spelled(Terms *terms, const char *text, size_t size, Spelling spelling) {
    TermList list = {0};
    for (size_t at = 0; at < size && !terms_failed(terms);) {
        uint32_t code;
        at += utf8_decode(text + at, size - at, &code);
        term_list_push(&list, term_of_characters(terms, code, code, spelled_fully(spelling)));
    }
    return term_concat_all(terms, &list);
}

/* After the first occurrence no other is tracked. */
Term term_containing(Terms *terms, Term term, Spelling spelling) {
    Term any = term_any_text(terms, spelling);
    return term_concat(terms, term_shortest(terms, term_concat(terms, any, term)), any);
}

Term term_text_without(Terms *terms, Term term) {
    return term_except(terms, term_any_text(terms, SPELL_RAW), term_containing(terms, term, SPELL_RAW));
}
