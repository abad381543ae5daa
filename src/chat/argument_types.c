#include "chat/argument_types.h"

#include <math.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/memory.h"
#include "chat/reference.h"

/* This runs between the tokens of every stream, on a client's schema. */
enum { MAX_STEPS = 4096, MAX_DEPTH = 32, MAX_PATTERN_BYTES = 256, PATTERN_STEPS = 128 };

typedef struct {
    const json_t *root, *candidate;
    const char *key;
    int steps, depth;
} Walk;

/* The types that one schema allows, or 0 if it says nothing. */
typedef unsigned Rule(Walk *walk, const json_t *schema);

ArgumentType argument_type_of(const json_t *value) {
    double number = json_number_value(value);
    switch (json_typeof(value)) {
    case JSON_STRING: return TYPE_STRING;
    case JSON_INTEGER:
    case JSON_REAL: return number == floor(number) ? TYPE_INTEGER : TYPE_FRACTION;
    case JSON_NULL: return TYPE_NULL;
    case JSON_ARRAY: return TYPE_ARRAY;
    case JSON_OBJECT: return TYPE_OBJECT;
    default: return TYPE_BOOLEAN;
    }
}

static unsigned both(unsigned a, unsigned b) { return a & b ? a & b : a | b; }

static bool take_step(Walk *walk) { return walk->steps++ < MAX_STEPS; }

/* Each byte of the reference is a step. */
static const json_t *follow(Walk *walk, const char *reference) {
    if (reference) walk->steps += (int)strnlen(reference, MAX_STEPS);
    return walk->steps < MAX_STEPS ? follow_reference(walk->root, reference) : NULL;
}

/* Applies a rule to a schema and to those it is composed of. `silent` stands for an alternative that says
 * nothing. */
static unsigned apply(Walk *walk, const json_t *schema, Rule *rule, unsigned silent) {
    static const char *const alternatives[] = {"anyOf", "oneOf"};
    if (!json_is_object(schema) || walk->depth == MAX_DEPTH || !take_step(walk)) return 0;
    walk->depth++;
    const json_t *target = follow(walk, json_string_value(json_object_get(schema, "$ref")));
    unsigned types = rule(walk, schema);
    types = both(types, apply(walk, target, rule, silent));
    const json_t *list = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(list) && take_step(walk); i++)
        types = both(types, apply(walk, json_array_get(list, i), rule, silent));
    for (size_t kind = 0; kind < COUNT_OF(alternatives); kind++) {
        unsigned any = 0;
        list = json_object_get(schema, alternatives[kind]);
        for (size_t i = 0; i < json_array_size(list) && take_step(walk); i++) {
            unsigned one = apply(walk, json_array_get(list, i), rule, silent);
            any |= one ? one : silent;
        }
        types = both(types, any);
    }
    walk->depth--;
    return types && json_is_true(json_object_get(schema, "nullable")) ? types | TYPE_NULL : types;
}

/* Schemas made for other APIs spell these in capitals. */
unsigned argument_type_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"string", TYPE_STRING},   {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
                 {"boolean", TYPE_BOOLEAN}, {"null", TYPE_NULL},       {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(names); i++)
        if (strcasecmp(json_string_value(name), names[i].name) == 0) return names[i].types;
    return 0;
}

static unsigned listed_type(const Walk *walk, const json_t *value) {
    if (!value) return 0;
    const json_t *candidate = walk->candidate;
    bool equal = json_is_number(value) && json_is_number(candidate)
                     ? json_number_value(value) == json_number_value(candidate)
                     : json_equal(value, candidate);
    return !candidate || equal ? argument_type_of(value) : TYPE_STRING;
}

static unsigned value_rule(Walk *walk, const json_t *schema) {
    const json_t *type = json_object_get(schema, "type"), *values = json_object_get(schema, "enum");
    unsigned named = argument_type_named(type), listed = listed_type(walk, json_object_get(schema, "const"));
    for (size_t i = 0; i < json_array_size(type) && take_step(walk); i++)
        named |= argument_type_named(json_array_get(type, i));
    for (size_t i = 0; i < json_array_size(values) && take_step(walk); i++)
        listed |= listed_type(walk, json_array_get(values, i));
    if (named || listed) return both(named, listed);
    bool is_text = json_object_get(schema, "pattern") || json_object_get(schema, "minLength") ||
                   json_object_get(schema, "maxLength");
    return is_text ? TYPE_STRING : 0;
}

static bool matches(const char *pattern, const char *key) {
    if (strnlen(pattern, MAX_PATTERN_BYTES) == MAX_PATTERN_BYTES) return false;
    int fault;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &fault, &offset, NULL);
    if (!code) return false;
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    CHECK(limits && match);
    pcre2_set_match_limit(limits, MAX_STEPS);
    int found = pcre2_match(code, (PCRE2_SPTR)key, strnlen(key, MAX_PATTERN_BYTES), 0, 0, match, limits);
    pcre2_match_data_free(match);
    pcre2_match_context_free(limits);
    pcre2_code_free(code);
    return found >= 0;
}

static unsigned member_rule(Walk *walk, const json_t *schema) {
    const json_t *member = json_object_get(json_object_get(schema, "properties"), walk->key);
    const char *pattern;
    json_t *patterns = json_object_get(schema, "patternProperties"), *value;
    json_object_foreach(patterns, pattern, value) {
        if (member || walk->steps >= MAX_STEPS) break;
        walk->steps += PATTERN_STEPS;
        if (matches(pattern, walk->key)) member = value;
    }
    return apply(walk, member ? member : json_object_get(schema, "additionalProperties"), value_rule,
                 TYPE_ANY);
}

unsigned argument_types(const json_t *parameters, const char *key, const json_t *candidate) {
    Walk walk = {.root = parameters, .candidate = candidate, .key = key};
    unsigned types = apply(&walk, parameters, member_rule, 0);
    return types ? types : TYPE_ANY;
}

static unsigned declared_rule(Walk *walk, const json_t *schema) {
    return json_object_get(json_object_get(schema, "properties"), walk->key) ? TYPE_ANY : 0;
}

bool argument_is_declared(const json_t *parameters, const char *key, size_t size) {
    Buffer copy = {0};
    buffer_append(&copy, key, size);
    Walk walk = {.root = parameters, .key = buffer_text(&copy)};
    bool declared = apply(&walk, parameters, declared_rule, 0);
    buffer_free(&copy);
    return declared;
}
