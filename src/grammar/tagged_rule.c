/* xgrammar has this format, but lets white space surround a value and lets a string of bounded length run
 * over its closing tag. Here a value's white space is part of it, so either would break the schema. Members
 * are therefore spelled out, and xgrammar's rule is kept for objects whose members have no fixed names. */
#include "grammar/tagged_rule.h"

#include <string.h>

#include "base/memory.h"
#include "chat/reference.h"

/* Bounds the work on a schema whose alternatives refer to each other. */
enum { MAX_VISITS = 256 };

static const char value_close[] = "</arg_value>";

static const char *local_reference(const json_t *schema) {
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    return reference && *reference == '#' ? reference + 1 : NULL;
}

/* Points references at a copy of the root under "$defs". Returns whether there were any. */
static bool move_references(json_t *value) {
    const char *pointer = local_reference(value), *key;
    bool found = pointer != NULL;
    if (found) json_object_set_new(value, "$ref", json_sprintf("#/$defs/root%s", pointer));
    json_t *member;
    json_object_foreach(value, key, member) found |= move_references(member);
    for (size_t i = 0; i < json_array_size(value); i++) found |= move_references(json_array_get(value, i));
    return found;
}

static Rule *json_value(const json_t *schema, const json_t *root) {
    json_t *alone = json_deep_copy(schema);
    if (move_references(alone)) {
        json_t *moved = json_deep_copy(root);
        move_references(moved);
        json_object_set_new(alone, "$defs", json_pack("{so}", "root", moved));
    }
    Rule *rule = rule_json(alone, JSON_SPACES);
    json_decref(alone);
    return rule;
}

static Rule *xgrammar_tagged(const json_t *schema) {
    Rule *rule = rule_json(schema, 1);
    json_object_set_new(rule, "style", json_string("glm_xml"));
    return rule;
}

static Rule *bare_string(const json_t *schema) {
    const char *format = json_string_value(json_object_get(schema, "format"));
    static const char *const formats[] = {"date",     "time", "date-time", "duration", "email",
                                          "hostname", "ipv4", "ipv6",      "uri",      "uuid"};
    for (size_t i = 0; format && i < COUNT_OF(formats); i++)
        if (strcmp(format, formats[i]) == 0) return xgrammar_tagged(schema);
    if (json_object_get(schema, "pattern")) return xgrammar_tagged(schema);

    const json_t *limit = json_object_get(schema, "maxLength");
    json_int_t least = json_integer_value(json_object_get(schema, "minLength"));
    Rule *rest = rule_text_without(value_close, NULL);
    if (json_is_integer(limit) && json_integer_value(limit) <= INT32_MAX)
        json_object_set_new(rest, "max_chars", json_integer(json_integer_value(limit) - MAX(least, 0)));
    if (least <= 0) return rest;
    /* The characters that must be there cannot start the closing tag. */
    char *pattern = xasprintf("%s{%lld}", limit ? "[^<]" : "([^<]|<[^/<])", (long long)least);
    Rule *rule = RULE_SEQUENCE(rule_regex(pattern), rest);
    free(pattern);
    return rule;
}

static Rule *constant(const json_t *value) {
    if (json_is_string(value)) return rule_bytes(json_string_value(value), json_string_length(value));
    Buffer text = {0};
    json_write_value(&(JsonWriter){.out = &text, .style = {", ", ": "}}, NULL, value);
    Rule *rule = rule_bytes(text.data, text.size);
    buffer_free(&text);
    return rule;
}

static const json_t *branches_of(const json_t *schema) {
    const json_t *all = json_object_get(schema, "allOf"), *any = json_object_get(schema, "anyOf");
    if (json_array_size(all) == 1) return all;
    return any ? any : json_object_get(schema, "oneOf");
}

/* Appends a rule for each form that the value may take. */
static void add_values(json_t *rules, const json_t *schema, const json_t *root, int *visits) {
    if (++*visits > MAX_VISITS) return;
    const json_t *target = follow_reference(root, json_string_value(json_object_get(schema, "$ref"))),
                 *branches = branches_of(schema);
    const json_t *only = json_object_get(schema, "const"), *listed = json_object_get(schema, "enum");
    const json_t *type = json_object_get(schema, "type");
    if (target) {
        add_values(rules, target, root, visits);
    } else if (only) {
        json_array_append_new(rules, constant(only));
    } else if (json_array_size(listed)) {
        for (size_t i = 0; i < json_array_size(listed); i++)
            json_array_append_new(rules, constant(json_array_get(listed, i)));
    } else if (json_array_size(branches) && !json_is_string(type)) {
        for (size_t i = 0; i < json_array_size(branches); i++)
            add_values(rules, json_array_get(branches, i), root, visits);
    } else if (json_array_size(type)) {
        json_t *narrowed = json_copy((json_t *)schema);
        for (size_t i = 0; i < json_array_size(type); i++) {
            json_object_set(narrowed, "type", json_array_get(type, i));
            add_values(rules, narrowed, root, visits);
        }
        json_decref(narrowed);
    } else {
        bool is_json = type || local_reference(schema) || json_object_get(schema, "properties") ||
                       json_object_get(schema, "items") || json_object_get(schema, "allOf");
        json_array_append_new(rules, is_json && !json_is_word(type, "string") ? json_value(schema, root)
                                                                              : bare_string(schema));
    }
}

static Rule *member(const char *key, const json_t *schema, const json_t *root, const char *gap) {
    json_t *values = json_array();
    add_values(values, schema, root, &(int){0});
    char *head = xasprintf("<arg_key>%s</arg_key>%s<arg_value>", key, gap);
    char *tail = xasprintf("%s%s", value_close, gap);
    Rule *rule = RULE_SEQUENCE(rule_text(head), rule_any_of(values), rule_text(tail));
    free(head);
    free(tail);
    return rule;
}

static bool is_required(const json_t *schema, const char *key) {
    const json_t *required = json_object_get(schema, "required");
    for (size_t i = 0; i < json_array_size(required); i++)
        if (json_is_word(json_array_get(required, i), key)) return true;
    return false;
}

Rule *rule_tagged_arguments(const json_t *schema, const char *gap) {
    const char *pointer = local_reference(schema), *key;
    const json_t *object =
        pointer ? follow_reference(schema, json_string_value(json_object_get(schema, "$ref"))) : schema;
    json_t *properties = json_object_get(object, "properties"), *property;
    const json_t *others = json_object_get(object, "additionalProperties");
    if (!properties || (!json_object_size(properties) && others && !json_is_false(others)))
        return xgrammar_tagged(schema);

    json_t *members = json_pack("[o]", rule_text(""));
    json_object_foreach(properties, key, property) {
        if (json_is_false(property)) continue;
        Rule *rule = member(key, property, schema, gap);
        json_array_append_new(members, is_required(object, key) ? rule : rule_optional(rule));
    }
    return rule_sequence(members);
}
