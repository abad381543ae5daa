/* A number's text is compared with a bound digit by digit, and that is laid over the syntax of a number. */
#include "grammar/schema/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "grammar/schema/reading.h"
#include "grammar/syntax/regex.h"

enum {
    MAX_DIVISOR = 10000,
    MAX_DECIMALS = 3,
    MAX_EXPONENT = 300, /* within which a double neither overflows nor loses digits */
    MAX_TEXT = 700,
};

bool interval_is_empty(Interval interval) {
    return interval.low.value > interval.high.value ||
           (interval.low.value == interval.high.value && (interval.low.exclusive || interval.high.exclusive));
}

Interval interval_shared(Interval a, Interval b) {
    if (b.low.value > a.low.value || (b.low.value == a.low.value && b.low.exclusive)) a.low = b.low;
    if (b.high.value < a.high.value || (b.high.value == a.high.value && b.high.exclusive)) a.high = b.high;
    return a;
}

static Term syntax(Terms *terms, const char *pattern) { return regex_term(terms, pattern, SPELL_RAW); }

static Term digits(Terms *terms, size_t min, size_t max) {
    return term_repeat(terms, term_range(terms, '0', '9'), min, max);
}

/* The unsigned decimals that are at least `bound`, or at most. That has no zeros at the end of a fraction. */
static Term compare(Terms *terms, const char *bound, bool at_least) {
    size_t whole = strcspn(bound, ".");
    Term point = term_text(terms, "."), any_digits = digits(terms, 0, UNBOUNDED);
    Term any_fraction = term_optional(terms, term_concat(terms, point, any_digits));
    Term rest = at_least ? any_digits : term_star(terms, term_text(terms, "0"));
    if (!bound[whole]) rest = term_optional(terms, term_concat(terms, point, rest));
    for (size_t i = strlen(bound); i-- > 0;) {
        rest = term_concat(terms, term_range(terms, bound[i], bound[i]), rest);
        if (i != whole) {
            Term beyond =
                at_least ? term_range(terms, bound[i] + 1, '9') : term_range(terms, '0', bound[i] - 1);
            Term loose = i > whole
                             ? any_digits
                             : term_concat(terms, digits(terms, whole - 1 - i, whole - 1 - i), any_fraction);
            rest = term_or(terms, rest, term_concat(terms, beyond, loose));
        }
        if (i >= whole && !at_least) rest = term_optional(terms, rest);
    }
    Term other_length = at_least ? digits(terms, whole + 1, UNBOUNDED) : digits(terms, 1, whole - 1);
    return term_or(terms, rest, term_concat(terms, other_length, any_fraction));
}

/* Either bound may be NULL. */
static Term between(Terms *terms, Term form, const char *low, const char *high) {
    if (low && strcmp(low, "0") != 0) form = term_and(terms, form, compare(terms, low, true));
    return high ? term_and(terms, form, compare(terms, high, false)) : form;
}

/* The functions for magnitudes take 0 <= low <= high, of which `high` may be infinite. */

static Term whole_magnitudes(Terms *terms, long double low, long double high) {
    char from[MAX_TEXT], to[MAX_TEXT];
    snprintf(from, sizeof from, "%.0Lf", fabsl(low));
    snprintf(to, sizeof to, "%.0Lf", fabsl(high));
    return between(terms, syntax(terms, "0|[1-9]\\d*"), from, isinf(high) ? NULL : to);
}

typedef struct {
    char plain[MAX_TEXT], mantissa[32];
    int exponent;
} Decimal;

/* With the fewest digits that read back as the value. */
static Decimal decimal_of(double value) {
    Decimal decimal = {0};
    value = fabs(value);
    if (isinf(value)) return (Decimal){.exponent = INT32_MAX};
    int precision = 0;
    for (;; precision++) {
        snprintf(decimal.mantissa, sizeof decimal.mantissa, "%.*e", precision, value);
        if (strtod(decimal.mantissa, NULL) == value) break;
    }
    char *mark = strchr(decimal.mantissa, 'e');
    decimal.exponent = value == 0 ? INT32_MIN : (int)strtol(mark + 1, NULL, 10);
    *mark = 0;
    snprintf(decimal.plain, sizeof decimal.plain, "%.*f",
             value == 0 ? 0 : MAX(precision - decimal.exponent, 0), value);
    return decimal;
}

static Term exponents(Terms *terms, int low, int high) {
    low = MAX(low, -MAX_EXPONENT);
    high = MIN(high, MAX_EXPONENT);
    if (low > high) return NOTHING;
    Term up = high < 0 ? NOTHING
                       : term_concat(terms, syntax(terms, "[eE]\\+?0?"),
                                     whole_magnitudes(terms, MAX(low, 0), high));
    Term down =
        low > 0 ? NOTHING
                : term_concat(terms, syntax(terms, "[eE]-0?"), whole_magnitudes(terms, MAX(-high, 0), -low));
    return term_or(terms, up, down);
}

static Term scientific(Terms *terms, const Decimal *low, const Decimal *high) {
    Term mantissa = syntax(terms, "[1-9](\\.\\d+)?");
    if (high->exponent < -MAX_EXPONENT || low->exponent > MAX_EXPONENT) return NOTHING;
    if (low->exponent == high->exponent)
        return term_concat(terms, between(terms, mantissa, low->mantissa, high->mantissa),
                           exponents(terms, low->exponent, low->exponent));
    Term term = term_concat(terms, mantissa, exponents(terms, low->exponent + 1, high->exponent - 1));
    if (low->exponent >= -MAX_EXPONENT)
        term = term_or(terms, term,
                       term_concat(terms, between(terms, mantissa, low->mantissa, NULL),
                                   exponents(terms, low->exponent, low->exponent)));
    if (high->exponent <= MAX_EXPONENT)
        term = term_or(terms, term,
                       term_concat(terms, between(terms, mantissa, NULL, high->mantissa),
                                   exponents(terms, high->exponent, high->exponent)));
    return term;
}

static Term plain_magnitudes(Terms *terms, const char *pattern, const Decimal *low, const Decimal *high) {
    return between(terms, syntax(terms, pattern), low->plain, *high->plain ? high->plain : NULL);
}

static Term real_magnitudes(Terms *terms, long double low, long double high) {
    Decimal from = decimal_of((double)low), to = decimal_of((double)high);
    return term_or(terms, plain_magnitudes(terms, "(0|[1-9]\\d*)(\\.\\d+)?", &from, &to),
                   scientific(terms, &from, &to));
}

/* With so few digits that none rounds to a whole number. */
static Term fractional_magnitudes(Terms *terms, long double low, long double high) {
    Decimal from = decimal_of((double)low), to = decimal_of((double)high);
    return plain_magnitudes(terms, "(0|[1-9]\\d{0,6})\\.\\d{0,7}[1-9]", &from, &to);
}

/* The nearest value inside a bound. `inward` is 1 for a lower bound, and -1 for an upper one. */
static long double innermost(Bound bound, int inward, bool whole) {
    if (isinf(bound.value)) return bound.value;
    long double value = whole ? roundl(bound.value) : (double)bound.value;
    bool outside = (value - bound.value) * inward < 0 || (value == bound.value && bound.exclusive);
    if (!outside) return value;
    return whole && value + inward != value ? value + inward : nextafter((double)value, inward * DBL_MAX);
}

Term number_term(Terms *terms, unsigned types, Interval interval) {
    bool whole = !(types & TYPE_FRACTION);
    if (types == TYPE_NUMBER && isinf(interval.low.value) && isinf(interval.high.value))
        return syntax(terms, "-?(0|[1-9]\\d*)(\\.\\d+)?([eE][-+]?[0-2]?\\d?\\d)?");
    Term (*magnitudes)(Terms *, long double, long double) = whole                  ? whole_magnitudes
                                                            : types & TYPE_INTEGER ? real_magnitudes
                                                                                   : fractional_magnitudes;
    long double low = innermost(interval.low, 1, whole), high = innermost(interval.high, -1, whole);
    if (low > high) return NOTHING;
    Term term = high >= 0 ? magnitudes(terms, fmaxl(low, 0), high) : NOTHING;
    if (low >= 0) return term;
    return term_or(terms, term,
                   term_concat(terms, term_text(terms, "-"), magnitudes(terms, fmaxl(-high, whole), -low)));
}

/* How many decimals the divisor has, or -1 if it is not exact with a few. */
static int count_decimals(double divisor) {
    for (int count = 0; count <= MAX_DECIMALS; count++)
        if (ldexp(divisor, count) == floor(ldexp(divisor, count))) return count;
    return -1;
}

bool number_can_divide(double divisor) {
    return divisor > 0 && count_decimals(divisor) >= 0 &&
           divisor * pow(10, count_decimals(divisor)) <= MAX_DIVISOR;
}

/* Without its point, a number with all the divisor's decimals is a whole multiple of the divisor without its
 * point. Each decimal fewer supplies a factor of ten. */
Term number_multiples(Terms *terms, double divisor) {
    int decimals = count_decimals(divisor);
    uint32_t scaled = (uint32_t)lround(divisor * pow(10, decimals));
    Term whole = syntax(terms, decimals ? "0|[1-9]\\d{0,11}" : "0|[1-9]\\d{0,14}"), term = NOTHING;
    for (; decimals >= 0; decimals--) {
        Term form = decimals
                        ? TERM_CONCAT(terms, whole, term_text(terms, "."), digits(terms, decimals, decimals))
                        : whole;
        Term multiple = term_and(terms, form, term_multiple(terms, scaled));
        term =
            term_or(terms, term, term_concat(terms, multiple, syntax(terms, decimals ? "0*" : "(\\.0+)?")));
        scaled /= (scaled % 2 ? 1 : 2) * (scaled % 5 ? 1 : 5);
    }
    return term_concat(terms, syntax(terms, "-?"), term);
}
