/* reading_clean. The table lists every keyword that restricts a value in drafts 3 to 2020-12. By the standard
 * all others are annotations. */
#include <math.h>
#include <string.h>

#include "chat/reference.h"
#include "grammar/schema/numbers.h"
#include "grammar/schema/reading.h"
#include "grammar/syntax/regex.h"

typedef struct {
    Reading *reading;
    const json_t *source;
    json_t *clean;
    Error *reason;
} Cleaning;

/* Adds the keyword to the clean node, or gives the reason why it cannot be enforced. */
typedef const char *Take(Cleaning *cleaning, const char *name, json_t *value);

static const char *keep(Cleaning *cleaning, const char *name, json_t *value) {
    json_object_set(cleaning->clean, name, value);
    return NULL;
}

static const char *expect(Cleaning *cleaning, const char *expected, const json_t *found) {
    error_format(cleaning->reason, "expected %s, found %s", expected, json_type_name(found));
    return cleaning->reason->message;
}

static bool is_schema(const json_t *value) { return json_is_object(value) || json_is_boolean(value); }

static bool is_text(const json_t *value) {
    return json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value);
}

static const char *refuse(Cleaning *cleaning, const char *name, json_t *value) {
    (void)cleaning, (void)name, (void)value;
    return "it is not supported";
}

static const char *take_schema(Cleaning *cleaning, const char *name, json_t *value) {
    return is_schema(value) ? keep(cleaning, name, value) : expect(cleaning, "a schema", value);
}

static const char *take_schemas(Cleaning *cleaning, const char *name, json_t *value) {
    if (!json_is_array(value)) return expect(cleaning, "an array of schemas", value);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!is_schema(json_array_get(value, i)))
            return expect(cleaning, "a schema", json_array_get(value, i));
    return keep(cleaning, name, value);
}

/* A member that is no schema is passed over when its own turn comes. */
static const char *take_properties(Cleaning *cleaning, const char *name, json_t *value) {
    return json_is_object(value) ? keep(cleaning, name, value) : expect(cleaning, "an object", value);
}

static const char *check_pattern(Cleaning *cleaning, const char *pattern) {
    Term term;
    RegexOptions options = {SPELL_RAW, .search = true};
    return regex_compile(cleaning->reading->terms, pattern, strlen(pattern), options, &term, cleaning->reason)
               ? NULL
               : cleaning->reason->message;
}

static const char *take_pattern(Cleaning *cleaning, const char *name, json_t *value) {
    const char *reason = is_text(value) ? check_pattern(cleaning, json_string_value(value))
                                        : expect(cleaning, "a string without NUL", value);
    return reason ? reason : keep(cleaning, name, value);
}

static const char *take_patterns(Cleaning *cleaning, const char *name, json_t *value) {
    FOR_EACH_MEMBER(value, pattern, schema) {
        if (check_pattern(cleaning, pattern)) return cleaning->reason->message;
    }
    return take_properties(cleaning, name, value);
}

static const char *take_format(Cleaning *cleaning, const char *name, json_t *value) {
    if (json_is_word(value, "regex")) return "the format \"regex\" is not supported";
    return json_is_string(value) ? keep(cleaning, name, value) : NULL;
}

static const char *take_type(Cleaning *cleaning, const char *name, json_t *value) {
    unsigned types = 0;
    for (size_t i = 0; i < (json_is_array(value) ? json_array_size(value) : 1); i++) {
        const json_t *one = json_is_array(value) ? json_array_get(value, i) : value;
        types |= argument_type_named(one);
        if (argument_type_named(one)) continue;
        if (!json_is_string(one)) return expect(cleaning, "the name of a type", one);
        error_format(cleaning->reason, "there is no type \"%.100s\"", json_string_value(one));
        return cleaning->reason->message;
    }
    json_object_set_new(cleaning->clean, name, json_integer(types));
    return NULL;
}

static const char *take_count(Cleaning *cleaning, const char *name, json_t *value) {
    double count = json_number_value(value);
    if (!json_is_number(value) || count < 0 || count != floor(count))
        return expect(cleaning, "a whole number that is not negative", value);
    json_object_set_new(cleaning->clean, name, json_integer((json_int_t)fmin(count, UNBOUNDED)));
    return NULL;
}

/* In draft 4, `exclusiveMinimum` is a switch on `minimum`. */
static const char *take_bound(Cleaning *cleaning, const char *name, json_t *value) {
    if (json_is_number(value)) return keep(cleaning, name, value);
    if (!json_is_boolean(value) || *name != 'e') return expect(cleaning, "a number", value);
    json_t *bound = json_object_get(cleaning->source, strstr(name, "Min") ? "minimum" : "maximum");
    return json_is_true(value) && json_is_number(bound) ? keep(cleaning, name, bound) : NULL;
}

static const char *take_multiple(Cleaning *cleaning, const char *name, json_t *value) {
    if (!json_is_number(value)) return expect(cleaning, "a number", value);
    return number_can_divide(json_number_value(value))
               ? keep(cleaning, name, value)
               : "expected a whole number up to 10000, or a small number of halves, quarters or eighths";
}

static const char *check_names(Cleaning *cleaning, const json_t *names) {
    if (!json_is_array(names)) return expect(cleaning, "an array of names", names);
    for (size_t i = 0; i < json_array_size(names); i++)
        if (!is_text(json_array_get(names, i))) return expect(cleaning, "a name", json_array_get(names, i));
    return NULL;
}

/* Draft 3's `required: true` on a property has meant nothing since draft 4. */
static const char *take_required(Cleaning *cleaning, const char *name, json_t *value) {
    if (json_is_boolean(value)) return NULL;
    return check_names(cleaning, value) ? cleaning->reason->message : keep(cleaning, name, value);
}

/* The array under `name` in the clean node. */
static json_t *list_of(Cleaning *cleaning, const char *name) {
    if (!json_object_get(cleaning->clean, name)) json_object_set_new(cleaning->clean, name, json_array());
    return json_object_get(cleaning->clean, name);
}

static const char *take_dependencies(Cleaning *cleaning, const char *name, json_t *value) {
    (void)name;
    if (!json_is_object(value)) return expect(cleaning, "an object", value);
    FOR_EACH_MEMBER(value, key, need) {
        if (!is_schema(need) && check_names(cleaning, need)) return cleaning->reason->message;
        json_t *schema = is_schema(need) ? json_incref(need) : json_pack("{sO}", "required", need);
        json_array_append_new(list_of(cleaning, "dependent"), json_pack("[so]", key, schema));
    }
    return NULL;
}

static const char *take_items(Cleaning *cleaning, const char *name, json_t *value) {
    return json_is_array(value) ? take_schemas(cleaning, "prefixItems", value)
                                : take_schema(cleaning, name, value);
}

static const char *take_additional_items(Cleaning *cleaning, const char *name, json_t *value) {
    (void)name;
    return json_is_array(keyword(cleaning->source, "items")) ? take_schema(cleaning, "items", value) : NULL;
}

/* In a node that has no other schemas applied to it, these mean `additionalProperties` and `items`. */
static const char *take_unevaluated(Cleaning *cleaning, const char *name, json_t *value) {
    static const char *const applied[] = {"$ref", "allOf",    "anyOf",        "oneOf",
                                          "if",   "contains", "dependencies", "dependentSchemas"};
    const char *plain = strstr(name, "Items") ? "items" : "additionalProperties";
    if (json_is_true(value) || is_schema(keyword(cleaning->source, plain))) return NULL;
    if (*plain == 'i' && keyword(cleaning->source, "additionalItems"))
        return "it stands beside `additionalItems`";
    for (size_t i = 0; i < COUNT_OF(applied); i++) {
        if (!keyword(cleaning->source, applied[i])) continue;
        error_format(cleaning->reason, "it stands beside `%s`", applied[i]);
        return cleaning->reason->message;
    }
    return take_schema(cleaning, plain, value);
}

static const char *take_unique(Cleaning *cleaning, const char *name, json_t *value) {
    const json_t *most = keyword(cleaning->source, "maxItems");
    return json_is_false(value) || (json_is_number(most) && json_number_value(most) < 2)
               ? NULL
               : refuse(cleaning, name, value);
}

static const char *take_contains(Cleaning *cleaning, const char *name, json_t *value) {
    const json_t *least = keyword(cleaning->source, "minContains");
    return json_is_number(least) && json_number_value(least) == 0 ? NULL : take_schema(cleaning, name, value);
}

static const char *take_contains_count(Cleaning *cleaning, const char *name, json_t *value) {
    bool usual = strcmp(name, "minContains") == 0 && json_is_number(value) && json_number_value(value) <= 1;
    return usual || !keyword(cleaning->source, "contains") ? NULL : refuse(cleaning, name, value);
}

static const char *take_reference(Cleaning *cleaning, const char *name, json_t *value) {
    const json_t *target = follow_reference(cleaning->reading->root, json_string_value(value));
    if (is_schema(target)) return keep(cleaning, name, (json_t *)target);
    if (!json_is_string(value)) return expect(cleaning, "a string", value);
    error_format(cleaning->reason,
                 "\"%.200s\" is not the path of a schema in this document, such as \"#/$defs/name\"",
                 json_string_value(value));
    return cleaning->reason->message;
}

/* The schema that only this array or object fits. */
static json_t *schema_of(json_t *value) {
    json_t *parts = json_array();
    if (json_is_array(value)) {
        json_int_t count = (json_int_t)json_array_size(value);
        for (json_int_t i = 0; i < count; i++)
            json_array_append_new(parts, json_pack("{sO}", "const", json_array_get(value, i)));
        return json_pack("{ss so sI sI}", "type", "array", "prefixItems", parts, "minItems", count,
                         "maxItems", count);
    }
    json_t *members = json_object();
    FOR_EACH_MEMBER(value, key, member) {
        json_object_set_new(members, key, json_pack("{sO}", "const", member));
        json_array_append_new(parts, json_string(key));
    }
    return json_pack("{ss so so sb}", "type", "object", "properties", members, "required", parts,
                     "additionalProperties", false);
}

/* 1 and 1.0 are the same value, and so get the same text. */
static void add_value(Cleaning *cleaning, json_t *value) {
    terms_charge(cleaning->reading->terms,
                 200 * (1 + 3 * (json_array_size(value) + json_object_size(value))));
    if (json_is_array(value) || json_is_object(value)) {
        json_array_append_new(list_of(cleaning, "shapes"), schema_of(value));
        return;
    }
    Buffer text = {0};
    if (json_is_real(value) && argument_type_of(value) == TYPE_INTEGER)
        buffer_printf(&text, "%.0f", json_real_value(value) + 0.0);
    else
        json_write_value(&(JsonWriter){.out = &text}, NULL, value);
    json_object_set_nocheck(json_object_get(cleaning->clean, "enum"), text.data, value);
    buffer_free(&text);
}

static const char *take_enum(Cleaning *cleaning, const char *name, json_t *value) {
    if (!json_is_array(value)) return expect(cleaning, "an array", value);
    json_object_set_new(cleaning->clean, name, json_object());
    for (size_t i = 0; i < json_array_size(value); i++) add_value(cleaning, json_array_get(value, i));
    return NULL;
}

static const char *take_const(Cleaning *cleaning, const char *name, json_t *value) {
    if (json_is_array(keyword(cleaning->source, "enum"))) {
        json_object_set_new(cleaning->clean, "also", json_pack("{sO}", name, value));
        return NULL;
    }
    json_object_set_new(cleaning->clean, "enum", json_object());
    add_value(cleaning, value);
    return NULL;
}

static const struct {
    const char *name;
    Take *take;
} KEYWORDS[] = {
    {"type", take_type},
    {"properties", take_properties},
    {"required", take_required},
    {"enum", take_enum},
    {"const", take_const},
    {"$ref", take_reference},
    {"allOf", take_schemas},
    {"anyOf", take_schemas},
    {"oneOf", take_schemas},
    {"not", take_schema},
    {"if", take_schema},
    {"then", take_schema},
    {"else", take_schema},
    {"minimum", take_bound},
    {"maximum", take_bound},
    {"exclusiveMinimum", take_bound},
    {"exclusiveMaximum", take_bound},
    {"multipleOf", take_multiple},
    {"minLength", take_count},
    {"maxLength", take_count},
    {"pattern", take_pattern},
    {"format", take_format},
    {"items", take_items},
    {"prefixItems", take_schemas},
    {"additionalItems", take_additional_items},
    {"unevaluatedItems", take_unevaluated},
    {"minItems", take_count},
    {"maxItems", take_count},
    {"uniqueItems", take_unique},
    {"contains", take_contains},
    {"minContains", take_contains_count},
    {"maxContains", take_contains_count},
    {"patternProperties", take_patterns},
    {"additionalProperties", take_schema},
    {"unevaluatedProperties", take_unevaluated},
    {"propertyNames", take_schema},
    {"minProperties", take_count},
    {"maxProperties", take_count},
    {"dependencies", take_dependencies},
    {"dependentRequired", take_dependencies},
    {"dependentSchemas", take_dependencies},
    {"$dynamicRef", refuse},
    {"$recursiveRef", refuse},
    {"divisibleBy", refuse},
    {"disallow", refuse},
    {"extends", refuse},
};

static void pass_over(Cleaning *cleaning, const char *name, const char *reason) {
    reading_pass_over(cleaning->reading, name, reason);
    json_object_set_new(cleaning->clean, "inexact", json_true());
}

/* These speak of what another keyword leaves, so without that one they would narrow the schema. */
static void drop_orphans(Cleaning *cleaning) {
    static const char *const pairs[][2] = {{"patternProperties", "additionalProperties"},
                                           {"properties", "additionalProperties"},
                                           {"prefixItems", "items"}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        const json_t *given = keyword(cleaning->source, pairs[i][0]);
        if (given && !json_is_null(given) && !keyword(cleaning->clean, pairs[i][0]))
            json_object_set_new(cleaning->clean, pairs[i][1], json_true());
    }
}

/* Some clients write null for a keyword that they do not use. */
static void clean_keywords(Cleaning *cleaning) {
    FOR_EACH_MEMBER(cleaning->source, name, value) {
        size_t i = 0;
        while (i < COUNT_OF(KEYWORDS) && strcmp(name, KEYWORDS[i].name) != 0) i++;
        if (i == COUNT_OF(KEYWORDS) || (json_is_null(value) && KEYWORDS[i].take != take_const)) continue;
        const char *reason = KEYWORDS[i].take(cleaning, name, value);
        if (reason) pass_over(cleaning, name, reason);
    }
    drop_orphans(cleaning);
}

const json_t *reading_clean(Reading *reading, const json_t *schema) {
    MemoKey key = {'c', schema, false};
    const json_t *known = memo_find(reading, key);
    if (known) return known;
    Error reason;
    Cleaning cleaning = {reading, schema, json_object(), &reason};
    if (json_is_false(schema)) json_object_set_new(cleaning.clean, "type", json_integer(0));
    if (!is_schema(schema)) pass_over(&cleaning, "properties", expect(&cleaning, "a schema", schema));
    clean_keywords(&cleaning);
    return memo_add(reading, key, cleaning.clean);
}
