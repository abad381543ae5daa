/* The second stage. All keywords that apply to one value hold together, so they are merged into shapes: each
 * is one way to satisfy them, without any choice, reference or negation left at its own level.
 *
 * A clause is a JSON array of schemas that all apply to a value. Clauses are made only of nodes that last as
 * long as the reading, so a schema that refers to itself has finitely many. */
#pragma once

#include "grammar/schema/numbers.h"
#include "grammar/schema/reading.h"

/* A list that shapes share, with its newest entry first. */
typedef struct Link {
    const char *name;
    const json_t *node;
    const struct Link *next;
} Link;

typedef struct {
    int64_t min, max;
} Span;

typedef struct Shape {
    unsigned types; /* of ArgumentType */
    Interval numbers;
    Span length, items, members;
    const json_t *values;  /* the only scalars allowed, as a clean `enum`; or NULL */
    const Link *facts;     /* clean nodes, for their other keywords; those with a name are of our making */
    const Link *excluded;  /* clean `enum`s */
    const Link *unmatched; /* a string does not fit the keyword `name`, whose value is `node` */
    const Link *denied;    /* schemas that it must not fit, by the keyword that says so; none in a result */
    const json_t *keys;    /* an object with the only names that its members may have; or NULL */
    int fact_count;
    struct Shape *next; /* in a list of alternatives */
} Shape;

/* NULL if no value fits. */
const Shape *clause_shapes(Reading *reading, const json_t *clause);

/* A short schema can have very many shapes, so work on each must end with the compile's time or memory. */
#define FOR_EACH_SHAPE(reading, shape, first)                                                                \
    for (__typeof__(*(first)) *shape = (first); (shape) && terms_spend((reading)->terms, 1);                 \
         (shape) = (shape)->next)

/* The caller releases these. */
json_t *shape_member_clause(Reading *reading, const Shape *shape, const char *key);
json_t *shape_item_clause(const Shape *shape, size_t index);
json_t *shape_collect(const Shape *shape, const char *name); /* an array of that keyword's values */
json_t *shape_named_keys(Reading *reading,
                         const Shape *shape); /* in order, each with whether it is required */

/* Whether an object has members that are neither named nor matched by a pattern. The standard allows them
 * unless it is told otherwise, but beside `properties` they would be the model's invention. */
bool shape_takes_any_key(Reading *reading, const Shape *shape);

/* What follows is for negation.c. Lists are consumed, and a single shape is copied. */

typedef struct {
    Shape *first, *last;
} Shapes;

void shapes_append(Shapes *list, Shapes more);
Shapes shapes_of(Reading *reading, Shape shape); /* empty if it is plainly impossible */
const Link *link_new(Reading *reading, const char *name, const json_t *node, const Link *next);

Shapes shape_merge(Reading *reading, const Shape *shape, const json_t *schema);
Shapes shape_deny(Reading *reading, const Shape *shape, const char *name, const json_t *schema);

/* Takes over `fact`, a clean node. */
Shapes shape_with_fact(Reading *reading, const Shape *shape, json_t *fact);

/* The ways in which a value of this shape fails the schema. They may have more to deny. */
Shapes shape_violations(Reading *reading, const Shape *shape, const char *name, const json_t *schema);

Interval node_interval(const json_t *node);
