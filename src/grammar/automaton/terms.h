/* Terms: the one form that every regex, schema and grammar takes. A term stands for a set of strings of
 * symbols, and a symbol is a byte or a whole token. Equal terms are stored once, so they compare by number.
 *
 * A store belongs to one thread at a time. Its first failure sticks: from then on each function returns
 * NOTHING at once, so callers need to look at terms_failed only in long loops and at the end. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct Terms Terms;
typedef uint32_t Term;

enum {
    NOTHING = 0, /* no string at all */
    EMPTY = 1,   /* the empty string */
};

enum {
    FIRST_TOKEN = 256, /* the symbol of token 0 */
    UNBOUNDED = INT32_MAX,
    MAX_TERMS_BYTES = 256 << 20,
};

typedef struct {
    Term *items;
    size_t count, capacity;
} TermList;

void term_list_push(TermList *list, Term term);

Terms *terms_open(void);
void terms_close(Terms *terms);

/* Work fails once this thread has spent `seconds` more of processor time, or `*abandoned` is set. */
void terms_limit(Terms *terms, double seconds, const atomic_bool *abandoned);

/* Count work and memory that are spent outside the store. A unit of work is some tens of nanoseconds. Both
 * are false after a failure. */
bool terms_spend(Terms *terms, size_t work);
bool terms_charge(Terms *terms, size_t bytes);
size_t terms_bytes(const Terms *terms);

Term terms_fail(Terms *terms, const char *format, ...) PRINTF_LIKE(2); /* NOTHING */
const char *terms_failed(const Terms *terms);                          /* the message, or NULL */
bool terms_ran_out_of_time(const Terms *terms);

Term term_range(Terms *terms, uint32_t low, uint32_t high); /* one symbol; NOTHING if low > high */
Term term_bytes(Terms *terms, const char *bytes, size_t size);
Term term_text(Terms *terms, const char *text);
Term term_concat(Terms *terms, Term head, Term tail); /* takes time for the length of `head` */
Term term_or(Terms *terms, Term a, Term b);
Term term_optional(Terms *terms, Term term);
Term term_repeat(Terms *terms, Term term, uint32_t min, uint32_t max); /* `max` may be UNBOUNDED */
Term term_star(Terms *terms, Term term);

/* These two free the list. */
Term term_concat_all(Terms *terms, TermList *list);
Term term_or_all(Terms *terms, TermList *list);

#define TERM_CONCAT(terms, ...)                                                                              \
    term_concat_array(terms, (Term[]){__VA_ARGS__}, sizeof((Term[]){__VA_ARGS__}) / sizeof(Term))
Term term_concat_array(Terms *terms, const Term *parts, size_t count);

/* The next three take no term that has a rule in it. The result is NOTHING if it has no string. The first two
 * are in dead_ends.c. */
Term term_and(Terms *terms, Term a, Term b);
Term term_except(Terms *terms, Term kept, Term removed);
Term term_shortest(Terms *terms, Term term); /* those strings that do not start with another of them */

/* Decimal digits that are a multiple of `divisor`. Points among them are skipped. */
Term term_multiple(Terms *terms, uint32_t divisor);

/* A term that can be used before it is defined, and so inside its own body. */
Term term_rule(Terms *terms);
void term_define(Terms *terms, Term rule, Term body);

/* A term that `resolve` makes when it is first followed. That must have strings, but not the empty one. */
typedef Term Resolve(void *context, Terms *terms, uint32_t index);
Term term_deferred(Terms *terms, uint32_t index);
void terms_resolve_with(Terms *terms, Resolve *resolve, void *context);

/* Of a term with rules in it, this is known only in a copy. */
bool term_allows_empty(const Terms *terms, Term term);

/* Once all rules are defined, works out which of them can end. Terms with rules need this before a copy. */
void terms_settle(Terms *terms, Term root);

/* Copies a term without the parts that can never end. So the copy, and whatever follows from it, is either
 * NOTHING or can be completed. Any number of threads may copy from one store. */
Term term_copy(Terms *to, const Terms *from, Term root);
