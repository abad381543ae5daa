#include "grammar/schema/shapes.h"

#include <math.h>

enum {
    MAX_NESTING = 256, /* of schemas that apply to one value */
    MAX_FACTS = 1 << 10,
    MAX_SHAPES = 1 << 12,  /* of one value */
    LOOK_INTO_MEMBERS = 2, /* levels, to tell that two schemas have no value in common */
};

void shapes_append(Shapes *list, Shapes more) {
    if (!more.first) return;
    *(list->first ? &list->last->next : &list->first) = more.first;
    list->last = more.last;
}

Shapes shapes_of(Reading *reading, Shape shape) {
    if (interval_is_empty(shape.numbers)) shape.types &= ~TYPE_NUMBER;
    if (shape.length.min > shape.length.max) shape.types &= ~TYPE_STRING;
    if (shape.items.min > shape.items.max) shape.types &= ~TYPE_ARRAY;
    if (shape.members.min > shape.members.max) shape.types &= ~TYPE_OBJECT;
    if (!shape.types || !terms_charge(reading->terms, sizeof shape + 32)) return (Shapes){0};
    shape.next = NULL;
    Shape *copy = arena_keep(&reading->arena, xmemdup(&shape, sizeof shape));
    return (Shapes){copy, copy};
}

const Link *link_new(Reading *reading, const char *name, const json_t *node, const Link *next) {
    terms_charge(reading->terms, sizeof(Link) + 32);
    return arena_keep(&reading->arena, xmemdup(&(Link){name, node, next}, sizeof(Link)));
}

static Bound read_bound(const json_t *node, const char *name, bool exclusive, long double fallback) {
    const json_t *value = keyword(node, name);
    if (!value) return (Bound){fallback, false};
    return (Bound){exact_value(value), exclusive};
}

Interval node_interval(const json_t *node) {
    Interval closed = {read_bound(node, "minimum", false, -INFINITY),
                       read_bound(node, "maximum", false, INFINITY)};
    Interval open = {read_bound(node, "exclusiveMinimum", true, -INFINITY),
                     read_bound(node, "exclusiveMaximum", true, INFINITY)};
    return interval_shared(closed, open);
}

static void narrow_span(Span *span, const json_t *node, const char *min, const char *max) {
    span->min = MAX(span->min, json_integer_value(keyword(node, min)));
    if (keyword(node, max)) span->max = MIN(span->max, json_integer_value(keyword(node, max)));
}

static Shapes add_fact(Reading *reading, Shape shape, const char *maker, const json_t *node) {
    if (keyword(node, "type")) shape.types &= json_integer_value(keyword(node, "type"));
    if (!shape.types) return (Shapes){0};
    shape.numbers = interval_shared(shape.numbers, node_interval(node));
    narrow_span(&shape.length, node, "minLength", "maxLength");
    narrow_span(&shape.items, node, "minItems", "maxItems");
    narrow_span(&shape.members, node, "minProperties", "maxProperties");
    if (++shape.fact_count > MAX_FACTS)
        terms_fail(reading->terms, "more than %d schemas apply to one value", MAX_FACTS);
    shape.facts = link_new(reading, maker, node, shape.facts);
    return shapes_of(reading, shape);
}

Shapes shape_with_fact(Reading *reading, const Shape *shape, json_t *fact) {
    return add_fact(reading, *shape, "made", reading_keep(reading, fact));
}

Shapes shape_deny(Reading *reading, const Shape *shape, const char *name, const json_t *schema) {
    Shape denying = *shape;
    denying.denied = link_new(reading, name, schema, shape->denied);
    return shapes_of(reading, denying);
}

/* Each of these merges one keyword of a clean node into a shape. `path` has the schemas that led here. */
typedef Shapes Apply(Reading *reading, const Shape *shape, const json_t *value, const Link *path);

static Shapes apply_to_all(Reading *reading, Shapes shapes, Apply *apply, const json_t *value,
                           const Link *path) {
    Shapes result = {0};
    FOR_EACH_SHAPE(reading, shape, shapes.first)
    shapes_append(&result, apply(reading, shape, value, path));
    return result;
}

static Apply merge;

static Shapes merge_all(Reading *reading, const Shape *shape, const json_t *schemas, const Link *path) {
    Shapes shapes = shapes_of(reading, *shape);
    for (size_t i = 0; i < json_array_size(schemas) && shapes.first; i++)
        shapes = apply_to_all(reading, shapes, merge, json_array_get(schemas, i), path);
    return shapes;
}

static Shapes merge_any(Reading *reading, const Shape *shape, const json_t *schemas, const Link *path) {
    Shapes shapes = {0};
    for (size_t i = 0; i < json_array_size(schemas); i++)
        shapes_append(&shapes, merge(reading, shape, json_array_get(schemas, i), path));
    return shapes;
}

static bool share_a_key(Reading *reading, const json_t *a, const json_t *b) {
    terms_spend(reading->terms, json_object_size(a));
    FOR_EACH_MEMBER(a, key, value) {
        if (json_object_get(b, key)) return true;
    }
    return false;
}

/* Long lists of constants are usual, so those that cannot match are not even listed as denied. */
static Shapes merge_one(Reading *reading, const Shape *shape, const json_t *schemas, const Link *path) {
    size_t count = json_array_size(schemas);
    const json_t **constants = xcalloc(count + 1, sizeof(json_t *));
    for (size_t i = 0; i < count; i++)
        constants[i] = keyword(reading_clean(reading, json_array_get(schemas, i)), "enum");
    Shapes shapes = {0};
    for (size_t i = 0; i < count && !terms_failed(reading->terms); i++) {
        Shapes branch = merge(reading, shape, json_array_get(schemas, i), path);
        for (Shape *one = branch.first; one; one = one->next)
            for (size_t other = 0; other < count && !terms_failed(reading->terms); other++)
                if (other != i && (!one->values || !constants[other] ||
                                   share_a_key(reading, one->values, constants[other])))
                    one->denied = link_new(reading, "oneOf", json_array_get(schemas, other), one->denied);
        shapes_append(&shapes, branch);
    }
    free(constants);
    return shapes;
}

static Shapes merge_not(Reading *reading, const Shape *shape, const json_t *node, const Link *path) {
    (void)path;
    const char *origin = json_string_value(keyword(node, "origin"));
    return shape_deny(reading, shape, origin ? origin : "not", keyword(node, "not"));
}

static Shapes merge_enum(Reading *reading, const Shape *shape, const json_t *node, const Link *path) {
    Shape scalar = *shape;
    json_t *values = json_object();
    scalar.types = 0;
    FOR_EACH_MEMBER(keyword(node, "enum"), text, value) {
        if (!(shape->types & argument_type_of(value)) ||
            (shape->values && !json_object_get(shape->values, text)))
            continue;
        json_object_set_nocheck(values, text, value);
        scalar.types |= argument_type_of(value);
    }
    terms_spend(reading->terms, json_object_size(keyword(node, "enum")));
    scalar.values = reading_keep(reading, values);
    Shapes shapes = shapes_of(reading, scalar);
    shapes_append(&shapes, merge_any(reading, shape, keyword(node, "shapes"), path));
    return shapes;
}

static Shapes merge_if(Reading *reading, const Shape *shape, const json_t *node, const Link *path) {
    const json_t *then = keyword(node, "then"), *otherwise = keyword(node, "else");
    if (!then && !otherwise) return shapes_of(reading, *shape);
    Shapes holds = merge(reading, shape, keyword(node, "if"), path);
    Shapes fails = shape_deny(reading, shape, "if", keyword(node, "if"));
    if (then) holds = apply_to_all(reading, holds, merge, then, path);
    shapes_append(&holds, otherwise ? apply_to_all(reading, fails, merge, otherwise, path) : fails);
    return holds;
}

static Shapes merge_dependency(Reading *reading, const Shape *shape, const json_t *pair, const Link *path) {
    const char *key = json_string_value(json_array_get(pair, 0));
    Shapes shapes = shape_with_fact(reading, shape, json_pack("{s{sb}}", "properties", key, false));
    Shapes present =
        shape_with_fact(reading, shape, json_pack("{si s[s]}", "type", TYPE_OBJECT, "required", key));
    shapes_append(&shapes, apply_to_all(reading, present, merge, json_array_get(pair, 1), path));
    return shapes;
}

static Shapes merge_dependencies(Reading *reading, const Shape *shape, const json_t *pairs,
                                 const Link *path) {
    Shapes shapes = shapes_of(reading, *shape);
    for (size_t i = 0; i < json_array_size(pairs); i++)
        shapes = apply_to_all(reading, shapes, merge_dependency, json_array_get(pairs, i), path);
    return shapes;
}

/* A schema that leads back to itself without entering a member adds no value. */
static Shapes merge(Reading *reading, const Shape *shape, const json_t *schema, const Link *path) {
    static const struct {
        const char *name;
        Apply *apply;
        bool takes_node; /* and not only the keyword's value */
    } steps[] = {
        {"$ref", merge, false},   {"allOf", merge_all, false}, {"enum", merge_enum, true},
        {"also", merge, false},   {"anyOf", merge_any, false}, {"oneOf", merge_one, false},
        {"not", merge_not, true}, {"if", merge_if, true},      {"dependent", merge_dependencies, false}};
    int depth = 0;
    for (const Link *link = path; link; link = link->next, depth++)
        if (link->node == schema) return (Shapes){0};
    if (depth == MAX_NESTING)
        terms_fail(reading->terms, "the schema's `$ref`s are nested more than %d deep", MAX_NESTING);
    if (!terms_spend(reading->terms, 16)) return (Shapes){0};

    const json_t *node = reading_clean(reading, schema);
    Shapes shapes = add_fact(reading, *shape, NULL, node);
    Link here = {NULL, schema, path};
    for (size_t i = 0; i < COUNT_OF(steps) && shapes.first; i++) {
        const json_t *value = keyword(node, steps[i].name);
        if (value)
            shapes = apply_to_all(reading, shapes, steps[i].apply, steps[i].takes_node ? node : value, &here);
    }
    return shapes;
}

Shapes shape_merge(Reading *reading, const Shape *shape, const json_t *schema) {
    return merge(reading, shape, schema, NULL);
}

static Shapes merge_clause(Reading *reading, const json_t *clause) {
    Span any = {0, UNBOUNDED};
    Shape shape = {TYPE_ANY, node_interval(NULL), any, any, any, .values = NULL};
    return merge_all(reading, &shape, clause, NULL);
}

/* The next three may say true of what is impossible, but never the other way round. */
static bool any_is_possible(Reading *reading, Shapes shapes, int levels);

static bool member_is_possible(Reading *reading, const Shape *shape, const char *key, int levels) {
    if (shape->keys && !json_object_get(shape->keys, key)) return false;
    json_t *clause = shape_member_clause(reading, shape, key);
    MemoKey memo = {(char)('A' + levels), clause, true};
    const json_t *known = memo_find(reading, memo);
    if (!known)
        known = memo_add(reading, memo,
                         json_boolean(any_is_possible(reading, merge_clause(reading, clause), levels - 1)));
    json_decref(clause);
    return json_is_true(known);
}

static bool is_possible(Reading *reading, const Shape *shape, int levels) {
    if (shape->types != TYPE_OBJECT || !levels) return true;
    for (const Link *fact = shape->facts; fact; fact = fact->next) {
        const json_t *names = keyword(fact->node, "required");
        for (size_t i = 0; i < json_array_size(names); i++)
            if (!member_is_possible(reading, shape, json_string_value(json_array_get(names, i)), levels))
                return false;
    }
    return true;
}

static bool any_is_possible(Reading *reading, Shapes shapes, int levels) {
    FOR_EACH_SHAPE(reading, shape, shapes.first)
    if (is_possible(reading, shape, levels)) return true;
    return false;
}

/* Knowing all names that an object can have rules out most ways to fail a schema. */
static void fix_keys(Reading *reading, Shape *shape) {
    if (!shape->denied || !(shape->types & TYPE_OBJECT) || shape_takes_any_key(reading, shape)) return;
    for (const Link *fact = shape->facts; fact; fact = fact->next)
        if (keyword(fact->node, "patternProperties")) return;
    shape->keys = reading_keep(reading, shape_named_keys(reading, shape));
}

/* Takes one denial after another, and replaces the shape by its ways to fail that schema. */
static Shapes resolve_denials(Reading *reading, Shapes open) {
    Shapes done = {0};
    for (size_t count = 0; open.first && terms_spend(reading->terms, 1);) {
        Shape *shape = open.first;
        open.first = shape->next;
        shape->next = NULL;
        const Link *denial = shape->denied;
        for (; denial; denial = denial->next) {
            shape->denied = denial->next;
            if (any_is_possible(reading, shape_merge(reading, shape, denial->node), LOOK_INTO_MEMBERS)) break;
        }
        if (!denial) {
            shapes_append(&done, (Shapes){shape, shape});
        } else {
            for (const Shape *way = shape_violations(reading, shape, denial->name, denial->node).first; way;
                 way = way->next)
                if (is_possible(reading, way, LOOK_INTO_MEMBERS))
                    shapes_append(&open, shapes_of(reading, *way));
        }
        if (denial && ++count > MAX_SHAPES)
            terms_fail(reading->terms, "the schema's `%s` cannot be enforced: it leaves too many cases",
                       denial->name);
    }
    return done;
}

const Shape *clause_shapes(Reading *reading, const json_t *clause) {
    Shapes shapes = merge_clause(reading, clause);
    FOR_EACH_SHAPE(reading, shape, shapes.first) fix_keys(reading, shape);
    return resolve_denials(reading, shapes).first;
}
