/* Strings, numbers, booleans and null. */
#include <math.h>
#include <string.h>

#include "grammar/automaton/edges.h"
#include "grammar/schema/formats.h"
#include "grammar/schema/values.h"
#include "grammar/syntax/regex.h"

static bool is_excluded(const Shape *shape, const char *text) {
    for (const Link *link = shape->excluded; link; link = link->next)
        if (json_object_get(link->node, text)) return true;
    return false;
}

/* A long schema names the same format many times. */
static Term format_term(Reading *reading, const char *pattern, Spelling spelling) {
    MemoKey key = {(char)('x' + spelling), (const json_t *)(const void *)pattern, false};
    const json_t *known = memo_find(reading, key);
    if (!known) known = memo_add(reading, key, json_integer(regex_term(reading->terms, pattern, spelling)));
    return (Term)json_integer_value(known);
}

static Term keyword_term(Reading *reading, const char *name, const json_t *value, Spelling spelling) {
    const char *text = json_string_value(value);
    if (strcmp(name, "pattern") == 0) return reading_pattern(reading, text, spelling);
    return format_term(reading, format_pattern(text) ? format_pattern(text) : ".*", spelling);
}

/* Lengths come last: the other keywords have few states, so what they rule out is found quickly. */
static Term described_strings(Reading *reading, const Shape *shape, Spelling spelling) {
    static const char *const names[] = {"pattern", "format"};
    Terms *terms = reading->terms;
    Term character = format_term(reading, ".", spelling);
    Term any = term_star(terms, character), term = any;
    for (const Link *fact = shape->facts; fact; fact = fact->next) {
        for (size_t i = 0; i < COUNT_OF(names); i++) {
            const json_t *value = keyword(fact->node, names[i]);
            Term own = value ? keyword_term(reading, names[i], value, spelling) : any;
            if (own != any) term = term == any ? own : term_and(terms, term, own);
        }
    }
    for (const Link *link = shape->unmatched; link; link = link->next)
        term =
            term_except(terms, term, keyword_term(reading, link->name, link->node, spelled_fully(spelling)));
    Term length = term_repeat(terms, character, shape->length.min, shape->length.max);
    if (length == any) return term;
    return term == any ? length : term_and(terms, term, length);
}

static Term listed_strings(Reading *reading, const Shape *shape, Spelling spelling) {
    Term described = described_strings(reading, shape, SPELL_RAW);
    TermList list = {0};
    FOR_EACH_MEMBER(shape->values, text, value) {
        const char *raw = json_string_value(value);
        size_t size = json_string_length(value);
        if (!raw || is_excluded(shape, text) || !term_matches(reading->terms, described, raw, size)) continue;
        term_list_push(&list, spelling == SPELL_RAW ? term_bytes(reading->terms, raw, size)
                                                    : term_bytes(reading->terms, text + 1, strlen(text) - 2));
    }
    return term_or_all(reading->terms, &list);
}

Term string_content(Reading *reading, const Shape *shape, Spelling spelling) {
    if (!(shape->types & TYPE_STRING)) return NOTHING;
    if (shape->values) return listed_strings(reading, shape, spelling);
    Terms *terms = reading->terms;
    TermList excluded = {0};
    for (const Link *link = shape->excluded; link; link = link->next) {
        FOR_EACH_MEMBER(link->node, text, value) {
            if (json_is_string(value))
                term_list_push(&excluded, term_spelled(terms, json_string_value(value),
                                                       json_string_length(value), spelling));
        }
    }
    Term removed = term_or_all(terms, &excluded);
    return term_except(terms, described_strings(reading, shape, spelling), removed);
}

static bool number_fits(const Shape *shape, const json_t *number) {
    Bound point = {exact_value(number), false};
    for (const Link *fact = shape->facts; fact; fact = fact->next) {
        const json_t *divisor = keyword(fact->node, "multipleOf");
        if (divisor && fmodl(point.value, exact_value(divisor)) != 0) return false;
    }
    return !interval_is_empty(interval_shared(shape->numbers, (Interval){point, point}));
}

/* A whole number that the schema writes as 1.0 may be written either way. */
static Term listed_scalars(Reading *reading, const Shape *shape, unsigned types) {
    TermList list = {0};
    FOR_EACH_MEMBER(shape->values, text, value) {
        if (!(argument_type_of(value) & types) || is_excluded(shape, text)) continue;
        if (json_is_number(value) && !number_fits(shape, value)) continue;
        term_list_push(&list, term_text(reading->terms, text));
        if (!json_is_real(value)) continue;
        Buffer own = {0};
        json_format_double(&own, json_real_value(value));
        term_list_push(&list, term_bytes(reading->terms, own.data, own.size));
        buffer_free(&own);
    }
    return term_or_all(reading->terms, &list);
}

static int compare_points(const void *a, const void *b) {
    return (*(const long double *)a > *(const long double *)b) -
           (*(const long double *)a < *(const long double *)b);
}

/* The intervals between the excluded numbers. */
static Term numbers_around(Reading *reading, const Shape *shape, unsigned types) {
    long double *points = NULL;
    size_t count = 0, capacity = 0;
    for (const Link *link = shape->excluded; link; link = link->next) {
        FOR_EACH_MEMBER(link->node, text, value) {
            RESERVE(points, capacity, count + 1);
            if (json_is_number(value)) points[count++] = exact_value(value);
        }
    }
    if (count) qsort(points, count, sizeof *points, compare_points);
    TermList list = {0};
    for (size_t i = 0; i <= count && !terms_failed(reading->terms); i++) {
        Interval gap = {{i ? points[i - 1] : -INFINITY, true}, {i < count ? points[i] : INFINITY, true}};
        term_list_push(&list, number_term(reading->terms, types, interval_shared(shape->numbers, gap)));
    }
    free(points);
    return term_or_all(reading->terms, &list);
}

static Term described_numbers(Reading *reading, const Shape *shape, unsigned types) {
    Term term = numbers_around(reading, shape, types);
    for (const Link *fact = shape->facts; fact; fact = fact->next) {
        const json_t *divisor = keyword(fact->node, "multipleOf");
        if (divisor)
            term =
                term_and(reading->terms, term, number_multiples(reading->terms, json_number_value(divisor)));
    }
    return term;
}

Term scalar_term(Reading *reading, const Shape *shape, unsigned types) {
    static const struct {
        const char *text;
        unsigned type;
    } words[] = {{"true", TYPE_BOOLEAN}, {"false", TYPE_BOOLEAN}, {"null", TYPE_NULL}};
    types &= shape->types & (TYPE_NUMBER | TYPE_BOOLEAN | TYPE_NULL);
    if (!types) return NOTHING;
    if (shape->values) return listed_scalars(reading, shape, types);
    Term term = types & TYPE_NUMBER ? described_numbers(reading, shape, types & TYPE_NUMBER) : NOTHING;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (types & words[i].type && !is_excluded(shape, words[i].text))
            term = term_or(reading->terms, term, term_text(reading->terms, words[i].text));
    return term;
}
