/* The last stage: shapes become terms. */
#pragma once

#include "grammar/schema/shapes.h"

/* The rule for a JSON value. It is defined later, so that a long chain of references needs no recursion. This
 * takes over the clause. */
Term value_rule(Reading *reading, json_t *clause);

/* The JSON of those values of a shape that have one of these types. */
Term shape_term(Reading *reading, const Shape *shape, unsigned types);

/* The inside of a string, which has no rules in it. */
Term string_content(Reading *reading, const Shape *shape, Spelling spelling);
Term scalar_term(Reading *reading, const Shape *shape, unsigned types); /* of numbers, booleans and null */
Term array_term(Reading *reading, const Shape *shape);

/* How an object's members are written. */
typedef struct {
    Spelling spelling; /* of names */
    Term any_name;     /* that the markup can hold */
    Term separator;

    /* `name` is spelled already, and `example` is one of its values. This takes over the clause. */
    Term (*member)(Reading *reading, Term name, const char *example, json_t *clause);
} Layout;

Term members_term(Reading *reading, const Shape *shape, const Layout *layout);

/* The members of a call in tags. */
Term tagged_members(Reading *reading, const json_t *clause);
