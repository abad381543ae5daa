/* shape_violations: a value fails a schema if it fails any one of its keywords. */
#include <math.h>
#include <string.h>

#include "grammar/automaton/edges.h"
#include "grammar/schema/formats.h"
#include "grammar/schema/shapes.h"

typedef struct {
    Reading *reading;
    const Shape *shape;
    const char *name; /* of the keyword that denies the schema */
    const json_t *node;
    Shapes ways;
} Negation;

static void add(Negation *negation, Shapes ways) { shapes_append(&negation->ways, ways); }

static void add_fact(Negation *negation, json_t *fact) {
    add(negation, shape_with_fact(negation->reading, negation->shape, fact));
}

/* The shape, for values of these types only. */
static Shape narrowed(const Negation *negation, unsigned types) {
    Shape shape = *negation->shape;
    shape.types &= types;
    return shape;
}

/* Where this is passed over, every such value counts as failing, which narrows nothing. */
static void give_up(Negation *negation, unsigned types, const char *inner) {
    if (!(negation->shape->types & types)) return;
    Error reason;
    error_format(&reason, "it depends on a value failing `%s`", inner);
    reading_pass_over(negation->reading, negation->name, reason.message);
    add(negation, shapes_of(negation->reading, narrowed(negation, types)));
}

static Shapes deny_in_all(const Negation *negation, Shapes shapes, const json_t *schema) {
    FOR_EACH_SHAPE(negation->reading, shape, shapes.first)
    shape->denied = link_new(negation->reading, negation->name, schema, shape->denied);
    return shapes;
}

static Shapes denying(const Negation *negation, const json_t *schema) {
    return shape_deny(negation->reading, negation->shape, negation->name, schema);
}

static Shapes deny_each(const Negation *negation, Shape shape, const json_t *schemas) {
    Shapes shapes = shapes_of(negation->reading, shape);
    for (size_t i = 0; i < json_array_size(schemas); i++)
        deny_in_all(negation, shapes, json_array_get(schemas, i));
    return shapes;
}

static void fail_counts(Negation *negation) {
    static const struct {
        int type;
        const char *min, *max;
    } counts[] = {{TYPE_STRING, "minLength", "maxLength"},
                  {TYPE_ARRAY, "minItems", "maxItems"},
                  {TYPE_OBJECT, "minProperties", "maxProperties"}};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const json_t *min = keyword(negation->node, counts[i].min),
                     *max = keyword(negation->node, counts[i].max);
        if (min)
            add_fact(negation, json_pack("{si sI}", "type", counts[i].type, counts[i].max,
                                         json_integer_value(min) - 1));
        if (max)
            add_fact(negation, json_pack("{si sI}", "type", counts[i].type, counts[i].min,
                                         json_integer_value(max) + 1));
    }
}

static void fail_numbers(Negation *negation) {
    Interval inside = node_interval(negation->node), all = node_interval(NULL);
    Interval outside[] = {{all.low, {inside.low.value, !inside.low.exclusive}},
                          {{inside.high.value, !inside.high.exclusive}, all.high}};
    for (size_t i = 0; i < COUNT_OF(outside); i++) {
        Shape shape = narrowed(negation, TYPE_NUMBER);
        shape.numbers = interval_shared(shape.numbers, outside[i]);
        add(negation, shapes_of(negation->reading, shape));
    }
    if (keyword(negation->node, "multipleOf")) give_up(negation, TYPE_NUMBER, "multipleOf");
}

static void fail_string(Negation *negation, const char *name) {
    const json_t *value = keyword(negation->node, name);
    if (!value || (strcmp(name, "format") == 0 && !format_pattern(json_string_value(value)))) return;
    Shape shape = narrowed(negation, TYPE_STRING);
    shape.unmatched = link_new(negation->reading, name, value, shape.unmatched);
    add(negation, shapes_of(negation->reading, shape));
}

static void fail_enum(Negation *negation) {
    const json_t *values = keyword(negation->node, "enum");
    if (!values) return;
    Shape shape = *negation->shape;
    bool any_left = !shape.values;
    FOR_EACH_MEMBER(shape.values, text, value) any_left |= !json_object_get(values, text);
    shape.excluded = link_new(negation->reading, NULL, values, shape.excluded);
    if (any_left) add(negation, deny_each(negation, shape, keyword(negation->node, "shapes")));
}

static void fail_items(Negation *negation) {
    Reading *reading = negation->reading;
    const json_t *prefix = keyword(negation->node, "prefixItems"), *rest = keyword(negation->node, "items");
    json_int_t count = (json_int_t)json_array_size(prefix);
    for (json_int_t i = 0; i < count && !terms_failed(reading->terms); i++) {
        json_t *items = json_array();
        for (json_int_t before = 0; before < i; before++) json_array_append_new(items, json_true());
        json_array_append(items,
                          (json_t *)reading_negation(reading, negation->name, json_array_get(prefix, i)));
        terms_charge(reading->terms, 2 * i * sizeof(json_t *));
        add_fact(negation,
                 json_pack("{si sI so}", "type", TYPE_ARRAY, "minItems", i + 1, "prefixItems", items));
    }
    if (json_is_false(rest))
        add_fact(negation, json_pack("{si sI}", "type", TYPE_ARRAY, "minItems", count + 1));
    else if (rest && !count)
        add_fact(negation, json_pack("{si sO}", "type", TYPE_ARRAY, "contains",
                                     reading_negation(reading, negation->name, rest)));
    else if (rest && !json_is_true(rest) && negation->shape->items.max > count)
        give_up(negation, TYPE_ARRAY, "items");
    const json_t *contained = keyword(negation->node, "contains");
    if (contained)
        add_fact(negation, json_pack("{si sO}", "type", TYPE_ARRAY, "items",
                                     reading_negation(reading, negation->name, contained)));
}

static void fail_member(Negation *negation, const char *key, const json_t *schema) {
    const json_t *keys = negation->shape->keys;
    if (keys && !json_object_get(keys, key)) return;
    add_fact(negation, json_pack("{si s[s] s{sO}}", "type", TYPE_OBJECT, "required", key, "properties", key,
                                 reading_negation(negation->reading, negation->name, schema)));
}

/* Of the keywords that speak of members without naming them. */
static void fail_other_members(Negation *negation) {
    static const char *const names[] = {"additionalProperties", "patternProperties"};
    Reading *reading = negation->reading;
    const json_t *keys = negation->shape->keys;
    for (size_t i = 0; !keys && i < COUNT_OF(names); i++)
        if (keyword(negation->node, names[i]) && !json_is_true(keyword(negation->node, names[i])))
            give_up(negation, TYPE_OBJECT, names[i]);
    if (keyword(negation->node, "propertyNames")) give_up(negation, TYPE_OBJECT, "propertyNames");

    Link fact = {NULL, negation->node, NULL};
    FOR_EACH_MEMBER(keys, key, required) {
        json_t *clause = shape_member_clause(reading, &(Shape){.facts = &fact}, key);
        const json_t *named = keyword(keyword(negation->node, "properties"), key);
        for (size_t i = 0; i < json_array_size(clause); i++)
            if (json_array_get(clause, i) != named) fail_member(negation, key, json_array_get(clause, i));
        json_decref(clause);
    }
}

static void fail_members(Negation *negation) {
    if (!(negation->shape->types & TYPE_OBJECT)) return;
    const json_t *required = keyword(negation->node, "required"),
                 *pairs = keyword(negation->node, "dependent");
    for (size_t i = 0; i < json_array_size(required); i++)
        add_fact(negation, json_pack("{si s{sb}}", "type", TYPE_OBJECT, "properties",
                                     json_string_value(json_array_get(required, i)), false));
    FOR_EACH_MEMBER(keyword(negation->node, "properties"), key, schema) fail_member(negation, key, schema);
    fail_other_members(negation);
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        json_t *present = json_pack("{si s[O]}", "type", TYPE_OBJECT, "required", json_array_get(pair, 0));
        add(negation, deny_in_all(negation, shape_with_fact(negation->reading, negation->shape, present),
                                  json_array_get(pair, 1)));
    }
}

/* It fits none of the schemas, or two. */
static void fail_one_of(Negation *negation, const json_t *schemas) {
    Reading *reading = negation->reading;
    add(negation, deny_each(negation, *negation->shape, schemas));
    for (size_t i = 0; i < json_array_size(schemas); i++)
        for (const Shape *one = shape_merge(reading, negation->shape, json_array_get(schemas, i)).first; one;
             one = one->next)
            for (size_t other = 0; other < i && !terms_failed(reading->terms); other++)
                add(negation, shape_merge(reading, one, json_array_get(schemas, other)));
}

static void fail_applied(Negation *negation) {
    Reading *reading = negation->reading;
    const json_t *node = negation->node, *all = keyword(node, "allOf"), *condition = keyword(node, "if");
    if (keyword(node, "$ref")) add(negation, denying(negation, keyword(node, "$ref")));
    if (keyword(node, "also")) add(negation, denying(negation, keyword(node, "also")));
    for (size_t i = 0; i < json_array_size(all); i++)
        add(negation, denying(negation, json_array_get(all, i)));
    if (keyword(node, "anyOf")) add(negation, deny_each(negation, *negation->shape, keyword(node, "anyOf")));
    if (keyword(node, "oneOf")) fail_one_of(negation, keyword(node, "oneOf"));
    if (keyword(node, "not")) add(negation, shape_merge(reading, negation->shape, keyword(node, "not")));
    if (condition && keyword(node, "then"))
        add(negation,
            deny_in_all(negation, shape_merge(reading, negation->shape, condition), keyword(node, "then")));
    if (condition && keyword(node, "else"))
        add(negation, deny_in_all(negation, denying(negation, condition), keyword(node, "else")));
}

Shapes shape_violations(Reading *reading, const Shape *shape, const char *name, const json_t *schema) {
    Negation negation = {reading, shape, name, reading_clean(reading, schema), {0}};
    if (keyword(negation.node, "inexact")) return shapes_of(reading, *shape);

    /* Values of other types have failed already, so the remaining keywords need not cover them. */
    const json_t *type = keyword(negation.node, "type");
    unsigned types = type ? (unsigned)json_integer_value(type) : TYPE_ANY;
    add(&negation, shapes_of(reading, narrowed(&negation, ~types)));
    Shape typed = narrowed(&negation, types);
    negation.shape = &typed;
    fail_enum(&negation);
    fail_counts(&negation);
    fail_numbers(&negation);
    fail_string(&negation, "pattern");
    fail_string(&negation, "format");
    fail_items(&negation);
    fail_members(&negation);
    fail_applied(&negation);
    return negation.ways;
}
