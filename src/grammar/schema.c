#include "grammar/schema.h"

#include <string.h>

#include "base/memory.h"

/* False stops the walk. */
typedef bool Visit(json_t *schema, Error *error);

static bool walk(json_t *schema, Visit *visit, Error *error) {
    static const char *const nested[] = {
        "items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf"};
    static const char *const named[] = {"properties", "patternProperties", "$defs", "definitions"};
    for (size_t i = 0; i < json_array_size(schema); i++)
        if (!walk(json_array_get(schema, i), visit, error)) return false;
    if (!json_is_object(schema)) return true;
    for (size_t i = 0; i < COUNT_OF(nested); i++)
        if (!walk(json_object_get(schema, nested[i]), visit, error)) return false;
    for (size_t i = 0; i < COUNT_OF(named); i++) {
        json_t *members = json_object_get(schema, named[i]), *member;
        const char *name;
        json_object_foreach(members, name, member) {
            if (!walk(member, visit, error)) return false;
        }
    }
    return visit(schema, error);
}

static bool has(const json_t *schema, const char *keyword) { return json_object_get(schema, keyword); }

static bool lists(const json_t *type, const char *name) {
    for (size_t i = 0; i < json_array_size(type); i++)
        if (json_is_word(json_array_get(type, i), name)) return true;
    return json_is_word(type, name);
}

static bool loosen(json_t *schema, Error *error) {
    (void)error;
    const json_t *type = json_object_get(schema, "type");
    if (lists(type, "array") && !has(schema, "items") && !has(schema, "prefixItems"))
        json_object_set_new(schema, "items", json_true());
    if (!lists(type, "object") || has(schema, "properties") || has(schema, "patternProperties") ||
        has(schema, "additionalProperties"))
        return true;
    json_object_set_new(schema, "additionalProperties", json_true());
    return true;
}

/* xgrammar requires only the members that `properties` names. */
static bool name_required(json_t *schema, Error *error) {
    (void)error;
    const json_t *required = json_object_get(schema, "required");
    for (size_t i = 0; i < json_array_size(required); i++) {
        const char *name = json_string_value(json_array_get(required, i));
        if (!has(schema, "properties")) json_object_set_new(schema, "properties", json_object());
        json_t *properties = json_object_get(schema, "properties");
        if (!name || has(properties, name)) continue;
        const json_t *others = json_object_get(schema, "additionalProperties");
        json_object_set_new(properties, name,
                            json_is_object(others) ? json_copy((json_t *)others) : json_object());
    }
    return true;
}

json_t *schema_loosened(const json_t *schema) {
    json_t *copy = json_deep_copy(schema);
    walk(copy, loosen, NULL);
    walk(copy, name_required, NULL);
    return copy;
}

/* What the schema has that would be passed over, or NULL. */
static const char *find_ignored(const json_t *schema) {
    static const char *const keywords[] = {"not", "if", "contains", "dependentRequired", "dependentSchemas"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (has(schema, keywords[i])) return keywords[i];
    if (json_is_true(json_object_get(schema, "uniqueItems"))) return "uniqueItems";
    if (json_array_size(json_object_get(schema, "allOf")) > 1) return "allOf with several schemas";
    if (has(schema, "multipleOf") && lists(json_object_get(schema, "type"), "number"))
        return "multipleOf on a number that need not be an integer";
    if (has(schema, "pattern") && (has(schema, "minLength") || has(schema, "maxLength")))
        return "a length beside a pattern";
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    if (reference && strcmp(reference, "#") != 0 && strncmp(reference, "#/", 2) != 0)
        return "a $ref that does not start with \"#/\"";
    return NULL;
}

static bool check(json_t *schema, Error *error) {
    const char *ignored = find_ignored(schema);
    return !ignored ||
           error_set(error, "the schema has `%s`, which cannot be enforced; leave it out", ignored);
}

bool schema_check(const json_t *schema, Error *error) { return walk((json_t *)schema, check, error); }
