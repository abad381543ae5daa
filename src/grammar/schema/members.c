/* What a shape says of the members of an object and the items of an array. */
#include <string.h>

#include "grammar/automaton/edges.h"
#include "grammar/schema/shapes.h"

/* Facts are listed backwards, and the oldest decides the order of members. */
static void prepend(json_t *list, const json_t *node) {
    if (node) json_array_insert(list, 0, (json_t *)node);
}

json_t *shape_member_clause(Reading *reading, const Shape *shape, const char *key) {
    json_t *clause = json_array();
    for (const Link *fact = shape->facts; fact && terms_spend(reading->terms, 4); fact = fact->next) {
        size_t before = json_array_size(clause);
        FOR_EACH_MEMBER(keyword(fact->node, "patternProperties"), pattern, schema) {
            if (term_matches(reading->terms, reading_pattern(reading, pattern, SPELL_RAW), key, strlen(key)))
                prepend(clause, schema);
        }
        prepend(clause, keyword(keyword(fact->node, "properties"), key));
        if (json_array_size(clause) == before) prepend(clause, keyword(fact->node, "additionalProperties"));
    }
    return clause;
}

json_t *shape_item_clause(const Shape *shape, size_t index) {
    json_t *clause = json_array();
    for (const Link *fact = shape->facts; fact; fact = fact->next) {
        const json_t *own = json_array_get(keyword(fact->node, "prefixItems"), index);
        prepend(clause, own ? own : keyword(fact->node, "items"));
    }
    return clause;
}

json_t *shape_collect(const Shape *shape, const char *name) {
    json_t *values = json_array();
    for (const Link *fact = shape->facts; fact; fact = fact->next) prepend(values, keyword(fact->node, name));
    return values;
}

json_t *shape_named_keys(Reading *reading, const Shape *shape) {
    json_t *keys = json_object();
    json_t *properties = shape_collect(shape, "properties");
    for (size_t i = 0; i < json_array_size(properties); i++) {
        const json_t *members = json_array_get(properties, i);
        if (!terms_spend(reading->terms, json_object_size(members))) break;
        FOR_EACH_MEMBER(members, key, schema)
        json_object_set_new(keys, key, json_false());
    }
    json_t *lists = shape_collect(shape, "required");
    for (size_t i = 0; i < json_array_size(lists); i++) {
        const json_t *names = json_array_get(lists, i);
        if (!terms_spend(reading->terms, json_array_size(names))) break;
        for (size_t n = 0; n < json_array_size(names); n++)
            json_object_set_new(keys, json_string_value(json_array_get(names, n)), json_true());
    }
    json_decref(properties);
    json_decref(lists);
    return keys;
}

bool shape_takes_any_key(Reading *reading, const Shape *shape) {
    bool described = false, invited = false;
    for (const Link *fact = shape->facts; fact; fact = fact->next) {
        const json_t *others = keyword(fact->node, "additionalProperties");
        if (json_is_false(others) && !keyword(fact->node, "patternProperties")) return false;
        invited |= others && !json_is_false(others);
        described |=
            !fact->name && (keyword(fact->node, "properties") || keyword(fact->node, "patternProperties"));
    }
    if (invited || !described) return true;
    json_t *named = shape_named_keys(reading, shape);
    bool too_few = (int64_t)json_object_size(named) < shape->members.min;
    json_decref(named);
    return too_few;
}
