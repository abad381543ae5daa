/* The Python values that a template handles, and what the language does with them. They are immutable but for
 * namespaces and generators, and point into the run, the template or the caller's JSON. */
#pragma once

#include <string.h>

#include "base/json.h"
#include "jinja/run.h"

/* The order matters: code tests for ranges of kinds, such as those from KIND_LIST to KIND_DICT. */
typedef enum {
    KIND_ABSENT, /* an argument that was not given; templates never see it */
    KIND_UNDEFINED,
    KIND_NONE,
    KIND_BOOL,
    KIND_INT,
    KIND_FLOAT,
    KIND_STRING,
    KIND_LIST,
    KIND_TUPLE,
    KIND_RANGE,
    KIND_VIEW, /* a dictionary's keys(), values() or items() */
    KIND_DICT,
    KIND_GENERATOR,
    KIND_NAMESPACE,
    KIND_LOOP,
    KIND_MACRO,
    KIND_FUNCTION,
} Kind;

typedef enum { VIEW_KEYS, VIEW_VALUES, VIEW_ITEMS } View;

typedef struct Value Value;
typedef struct Loop Loop;
typedef struct Closure Closure;
typedef struct Function Function;

struct Value {
    uint8_t kind;
    union {
        uint8_t view;  /* of KIND_VIEW */
        uint8_t trust; /* of a string: see trust.c */
    };
    bool markup;   /* a string that went through `safe` or `escape` */
    bool growable; /* made by value_concatenate, with room behind it */
    uint32_t size; /* bytes of text, or items, or pairs */
    union {
        int64_t integer; /* booleans too */
        double real;
        const char *text;   /* UTF-8 without a final NUL; for an undefined value, the name that was missing */
        const Value *items; /* a dictionary's are key, value, key, value... */
        Value *cell;        /* a namespace's dictionary, or the list that a generator has left */
        Loop *loop;
        const Closure *closure;
        const Function *function;
    };
};

struct Loop {
    Value items, last_changed;
    uint32_t index, depth;
    const Closure *recursion; /* NULL unless the loop is recursive */
};

/* For "%.*s" in messages. */
#define QUOTED(string) (int)((string).size < 100 ? (string).size : 100), (string).text

static inline Value make_none(void) { return (Value){.kind = KIND_NONE}; }
static inline Value make_bool(bool truth) { return (Value){.kind = KIND_BOOL, .integer = truth}; }
static inline Value make_int(int64_t integer) { return (Value){.kind = KIND_INT, .integer = integer}; }
static inline Value make_float(double real) { return (Value){.kind = KIND_FLOAT, .real = real}; }

static inline Value make_text(const char *text, size_t size) {
    return (Value){.kind = KIND_STRING, .size = (uint32_t)size, .text = text};
}

static inline Value make_string(const char *text) { return make_text(text, strlen(text)); }

static inline Value with_trust(Value text, uint8_t trust) {
    text.trust = trust;
    return text;
}

static inline Value make_undefined(Value name) {
    if (name.kind != KIND_STRING) name = make_string("");
    return (Value){.kind = KIND_UNDEFINED, .size = name.size, .text = name.text};
}

static inline Value make_items(Kind kind, const Value *items, size_t count) {
    return (Value){.kind = kind, .size = (uint32_t)count, .items = items};
}

static inline bool is_integer(Value value) { return value.kind == KIND_BOOL || value.kind == KIND_INT; }
static inline bool is_number(Value value) { return is_integer(value) || value.kind == KIND_FLOAT; }
static inline bool is_indexed(Value value) { return value.kind >= KIND_LIST && value.kind <= KIND_RANGE; }
static inline bool is_given(Value value) { return value.kind != KIND_ABSENT && value.kind != KIND_NONE; }
static inline double as_real(Value number) {
    return number.kind == KIND_FLOAT ? number.real : (double)number.integer;
}

/* Whether the first and the last `part` bytes are the same. With a constant `part`, this calls nothing. */
static inline bool same_ends(Value a, Value b, size_t part) {
    size_t last = a.size - part;
    return memcmp(a.text, b.text, part) == 0 && memcmp(a.text + last, b.text + last, part) == 0;
}

/* Templates mostly compare keys and roles, which are shorter than a call of memcmp is worth. */
static inline bool same_text(Value a, Value b) {
    if (a.size != b.size) return false;
    if (a.size < 2 || a.size > 16) return memcmp(a.text, b.text, a.size) == 0;
    return a.size >= 8 ? same_ends(a, b, 8) : a.size >= 4 ? same_ends(a, b, 4) : same_ends(a, b, 2);
}

static inline bool is_text(Value value, const char *text) {
    return value.kind == KIND_STRING && same_text(value, make_string(text));
}

/* A list under construction; zeroed, it is empty. */
typedef struct {
    Value *items;
    size_t count, capacity;
} List;

void list_add(Run *run, List *list, Value item);
static inline Value list_value(const List *list) { return make_items(KIND_LIST, list->items, list->count); }

/* A dictionary is built as a List of keys and values. */
void dict_put(Run *run, List *pairs, Value key, Value value);
static inline Value dict_value(const List *pairs) {
    return make_items(KIND_DICT, pairs->items, pairs->count / 2);
}
const Value *dict_find(Run *run, Value dict, Value key); /* or NULL */
Value dict_view(Run *run, Value dict, View view);

Value make_pair(Run *run, Value first, Value second);
Value make_cell(Run *run, Kind kind, Value content);
Value value_from_json(Run *run, const json_t *json);

const char *value_type_name(Value value); /* as Python names it */
bool value_truth(Value value);
bool value_equal(Run *run, Value a, Value b);
bool value_less(Run *run, Value a, Value b);
bool value_contains(Run *run, Value container, Value item);
size_t value_length(Run *run, Value value);
Value value_iterate(Run *run, Value value); /* the items as a list; a generator is used up */

/* Sorts `count` pairs of a key and an item by their keys, keeping the order of equals. */
void sort_pairs(Run *run, Value *pairs, size_t count, bool reverse);

/* These fail unless the value is what they name. */
Value need_defined(Run *run, Value value);
Value need_string(Run *run, Value value);
int64_t need_int(Run *run, Value value);
__attribute__((noreturn)) void fail_type(Run *run, const char *expected, Value found);

/* trust.c */

/* Writes a string with its trust; and takes what was written since run->out->size was `mark` off the output.
 */
void run_put_text(Run *run, Value text);
Value text_since(Run *run, size_t mark);

bool trust_is_same(Value a, Value b); /* all bytes of both strings have one trust */
Trust trust_least(Value text);
void trust_copy(uint8_t *to, Value text); /* a byte for each of the string's */
uint8_t trust_power(size_t bytes);        /* Value.trust for up to this many bytes with a trust each */
void trust_sort(TrustedString *strings, size_t count);
Trust trust_of_string(const Run *run, const json_t *string);
void trust_catch_up(Run *run, size_t more); /* makes run->trust cover the output, with room for more */

/* print.c */

void value_print(Run *run, Value value); /* str() */
void value_print_repr(Run *run, Value value);
void value_print_json(Run *run, Value value, JsonStyle style);
Value value_to_string(Run *run, Value value);
Value value_escape(Run *run, Value value); /* for HTML, as markup */

/* operators.c */

typedef enum {
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_MODULO,
    OP_POWER,
    OP_JOIN, /* ~ */
    OP_EQUAL,
    OP_NOT_EQUAL,
    OP_LESS,
    OP_LESS_EQUAL,
    OP_GREATER,
    OP_GREATER_EQUAL,
    OP_IN,
    OP_NOT_IN,
} Operator;

Value value_operate(Run *run, Operator op, Value a, Value b);
Value value_negate(Run *run, Value value);
Value value_concatenate(Run *run, Value a, Value b); /* two strings, lists or tuples */

/* access.c */

Value value_attribute(Run *run, Value object, Value name); /* a.b: a method first, then an item */
Value dict_attribute(Run *run, Value dict, Value name);    /* the same, for a name that is no method's */
Value value_item(Run *run, Value object, Value key);       /* a[b]: an item first, then a method */
Value value_slice(Run *run, Value object, Value start, Value stop, Value step);
