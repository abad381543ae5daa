/* Filters, tests, methods and global functions: tables of C functions, and how they receive arguments. */
#pragma once

#include "jinja/value.h"

typedef struct {
    Value positional; /* a list */
    Value named;      /* a dictionary */
} Arguments;

enum { MAX_PARAMETERS = 4 };

typedef struct {
    Value self;               /* what is filtered or tested, or the method's object */
    Value at[MAX_PARAMETERS]; /* by parameter; KIND_ABSENT where none was given */
    Arguments raw;
    int variant;
} Call;

typedef struct {
    const char *name; /* NULL ends a table */
    Value (*function)(Run *run, const Call *call);
    int variant;            /* lets names share a function */
    const char *parameters; /* such as "old new count?", where ? marks the optional; "*" reads Call.raw */
} Builtin;

struct Function {
    const Builtin *builtin;
    Value self;
};

extern const Builtin text_filters[], list_filters[], predicates[], global_functions[];
extern const Builtin string_methods[], list_methods[], dict_methods[], loop_methods[];

/* These return NULL for an unknown name. */
const Builtin *builtin_find(const Builtin *table, Value name);
const Builtin *filter_find(Value name);

Value builtin_call(Run *run, const Builtin *builtin, Value self, Arguments arguments);

static inline Value make_function(Run *run, const Builtin *builtin, Value self) {
    return (Value){.kind = KIND_FUNCTION, .function = RUN_NEW(run, Function, builtin, self)};
}

static inline Value given_or(Value value, Value fallback) {
    return value.kind == KIND_ABSENT ? fallback : value;
}
