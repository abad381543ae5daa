/* An array is built from its end. The state between two items is the position, and the set of `contains`
 * schemas that no item has yet been chosen to fit. */
#include "grammar/schema/values.h"

enum { MAX_CONTAINED = 3, SETS = 1 << MAX_CONTAINED };

typedef struct {
    Reading *reading;
    const Shape *shape;
    json_t *contained;
    Term comma;
} Array;

/* With the comma before it. It also fits the schemas of `contained` that are in `set`. */
static Term item(const Array *array, int64_t position, unsigned set) {
    Reading *reading = array->reading;
    json_t *clause = shape_item_clause(array->shape, position);
    for (unsigned i = 0; i < MAX_CONTAINED; i++)
        if (set >> i & 1) json_array_append(clause, json_array_get(array->contained, i));
    return TERM_CONCAT(reading->terms, position ? array->comma : EMPTY, value_rule(reading, clause),
                       reading->space);
}

/* One item that takes at least `least`, 0 or 1, of the `owed` schemas on itself, and then the rest. */
static Term next_item(const Array *array, int64_t position, unsigned owed, unsigned least, const Term *rest) {
    Terms *terms = array->reading->terms;
    Term term = NOTHING;
    for (unsigned set = least; set <= owed; set++)
        if (!(set & ~owed) && rest[owed & ~set] != NOTHING)
            term = term_or(terms, term, term_concat(terms, item(array, position, set), rest[owed & ~set]));
    return term;
}

/* The position from which all items are alike, and need not be counted one by one. */
static int64_t find_tail(const Array *array) {
    Span items = array->shape->items;
    int64_t tail = 1;
    for (const Link *fact = array->shape->facts; fact; fact = fact->next)
        tail = MAX(tail, (int64_t)json_array_size(keyword(fact->node, "prefixItems")));
    if (json_array_size(array->contained)) tail = items.max == UNBOUNDED ? MAX(tail, items.min) : items.max;
    return MIN(tail, items.max);
}

Term array_term(Reading *reading, const Shape *shape) {
    Terms *terms = reading->terms;
    Array array = {reading, shape, shape_collect(shape, "contains"),
                   term_concat(terms, term_text(terms, ","), reading->space)};
    if (json_array_size(array.contained) > MAX_CONTAINED)
        reading_pass_over(reading, "contains",
                          "an array has to contain too many things, perhaps through `oneOf` or `not`");
    unsigned all = (1U << MIN(json_array_size(array.contained), MAX_CONTAINED)) - 1;

    Span items = shape->items;
    int64_t tail = find_tail(&array);
    Term rest[SETS] = {EMPTY};
    if (tail < items.max) {
        Term plain = item(&array, tail, 0);
        rest[0] = term_repeat(terms, plain, MAX(items.min - tail, 0),
                              items.max == UNBOUNDED ? UNBOUNDED : items.max - tail);
        for (unsigned owed = 1; owed <= all; owed++)
            rest[owed] = term_concat(terms, term_star(terms, plain), next_item(&array, tail, owed, 1, rest));
    }
    for (int64_t position = tail - 1; position >= 0 && !terms_failed(terms); position--) {
        for (unsigned owed = all + 1; owed-- > 0;) rest[owed] = next_item(&array, position, owed, 0, rest);
        if (position >= items.min) rest[0] = term_optional(terms, rest[0]);
    }
    json_decref(array.contained);
    return TERM_CONCAT(terms, term_text(terms, "["), reading->space, rest[all], term_text(terms, "]"));
}
