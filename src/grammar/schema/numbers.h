/* The texts of JSON numbers within bounds. They stay within them when they are read as doubles. */
#pragma once

#include "grammar/automaton/terms.h"

/* A long double holds both an int64_t and a double exactly. Without a bound, `value` is infinite. */
typedef struct {
    long double value;
    bool exclusive;
} Bound;

typedef struct {
    Bound low, high;
} Interval;

bool interval_is_empty(Interval interval);
Interval interval_shared(Interval a, Interval b);

/* `types` has TYPE_INTEGER, TYPE_FRACTION or both. */
Term number_term(Terms *terms, unsigned types, Interval interval);

/* Validators divide in binary floating point, so they disagree about multiples of 0.1, and about those of any
 * divisor that is not exact there. */
bool number_can_divide(double divisor);
Term number_multiples(Terms *terms, double divisor);
