/* Jinja's tests, as in `x is defined`. */
#include "jinja/builtins.h"
#include "jinja/text.h"

#define BIT(kind) (1 << KIND_##kind)

enum {
    NUMBERS = BIT(BOOL) | BIT(INT) | BIT(FLOAT),
    SEQUENCES = BIT(UNDEFINED) | BIT(STRING) | BIT(LIST) | BIT(TUPLE) | BIT(RANGE) | BIT(DICT),
    ITERABLES = SEQUENCES | BIT(VIEW) | BIT(GENERATOR) | BIT(LOOP),
    CALLABLES = BIT(UNDEFINED) | BIT(LOOP) | BIT(MACRO) | BIT(FUNCTION),
};

static Value is_of_kind(Run *run, const Call *call) {
    (void)run;
    return make_bool(call->variant >> call->self.kind & 1);
}

static Value is_boolean(Run *run, const Call *call) {
    (void)run;
    return make_bool(call->self.kind == KIND_BOOL && call->self.integer == call->variant);
}

static Value is_escaped(Run *run, const Call *call) {
    (void)run;
    return make_bool(call->self.markup);
}

static Value compare(Run *run, const Call *call) {
    return value_operate(run, call->variant, call->self, call->at[0]);
}

static Value has_remainder(Run *run, const Call *call) {
    Value rest = value_operate(run, OP_MODULO, call->self, given_or(call->at[0], make_int(2)));
    return make_bool(value_equal(run, rest, make_int(call->variant)));
}

static Value has_case(Run *run, const Call *call) {
    return make_bool(text_has_case(run, value_to_string(run, call->self), call->variant));
}

static Value is_same(Run *run, const Call *call) {
    Value a = call->self, b = call->at[0];
    if (a.kind != b.kind || a.kind == KIND_UNDEFINED) return make_bool(false);
    return make_bool(a.kind <= KIND_STRING ? value_equal(run, a, b) : a.items == b.items && a.size == b.size);
}

static Value is_filter(Run *run, const Call *call) {
    (void)run;
    return make_bool(call->self.kind == KIND_STRING && filter_find(call->self));
}

static Value is_test(Run *run, const Call *call) {
    (void)run;
    return make_bool(call->self.kind == KIND_STRING && builtin_find(predicates, call->self));
}

const Builtin predicates[] = {
    {"!=", compare, OP_NOT_EQUAL, "other"},
    {"<", compare, OP_LESS, "other"},
    {"<=", compare, OP_LESS_EQUAL, "other"},
    {"==", compare, OP_EQUAL, "other"},
    {">", compare, OP_GREATER, "other"},
    {">=", compare, OP_GREATER_EQUAL, "other"},
    {"boolean", is_of_kind, BIT(BOOL), ""},
    {"callable", is_of_kind, CALLABLES, ""},
    {"defined", is_of_kind, ~BIT(UNDEFINED), ""},
    {"divisibleby", has_remainder, 0, "num"},
    {"eq", compare, OP_EQUAL, "other"},
    {"equalto", compare, OP_EQUAL, "other"},
    {"escaped", is_escaped, 0, ""},
    {"even", has_remainder, 0, ""},
    {"false", is_boolean, false, ""},
    {"filter", is_filter, 0, ""},
    {"float", is_of_kind, BIT(FLOAT), ""},
    {"ge", compare, OP_GREATER_EQUAL, "other"},
    {"greaterthan", compare, OP_GREATER, "other"},
    {"gt", compare, OP_GREATER, "other"},
    {"in", compare, OP_IN, "seq"},
    {"integer", is_of_kind, BIT(INT), ""},
    {"iterable", is_of_kind, ITERABLES, ""},
    {"le", compare, OP_LESS_EQUAL, "other"},
    {"lessthan", compare, OP_LESS, "other"},
    {"lower", has_case, CASE_LOWER, ""},
    {"lt", compare, OP_LESS, "other"},
    {"mapping", is_of_kind, BIT(DICT), ""},
    {"ne", compare, OP_NOT_EQUAL, "other"},
    {"none", is_of_kind, BIT(NONE), ""},
    {"number", is_of_kind, NUMBERS, ""},
    {"odd", has_remainder, 1, ""},
    {"sameas", is_same, 0, "other"},
    {"sequence", is_of_kind, SEQUENCES, ""},
    {"string", is_of_kind, BIT(STRING), ""},
    {"test", is_test, 0, ""},
    {"true", is_boolean, true, ""},
    {"undefined", is_of_kind, BIT(UNDEFINED), ""},
    {"upper", has_case, CASE_UPPER, ""},
    {0},
};
