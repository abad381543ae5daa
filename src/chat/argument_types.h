/* Which JSON types a tool's schema allows for one argument. GLM writes the string "3" and the number 3 alike,
 * so only the schema can tell them apart. */
#pragma once

#include "base/json.h"

typedef enum {
    TYPE_STRING = 1,
    TYPE_INTEGER = 2,
    TYPE_FRACTION = 4, /* a number that is not whole */
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_BOOLEAN = 8,
    TYPE_NULL = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
} ArgumentType;

/* A set of ArgumentType, never empty: what a missing or broken schema does not rule out is allowed. Given a
 * `candidate`, `enum` and `const` allow a type other than string only for that very value. The work is
 * bounded, however the schema refers to itself. */
unsigned argument_types(const json_t *parameters, const char *key, const json_t *candidate);

/* Whether the key is among the schema's `properties`, wherever the schema keeps them. */
bool argument_is_declared(const json_t *parameters, const char *key, size_t size);

ArgumentType argument_type_of(const json_t *value);

/* The types that a name in a schema's `type` stands for; 0 if it is unknown. */
unsigned argument_type_named(const json_t *name);
