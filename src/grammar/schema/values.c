#include "grammar/schema/values.h"

/* Without `true` and repeats, which would make equal clauses look different. */
static json_t *simplify(json_t *clause) {
    json_t *distinct = json_array();
    for (size_t i = 0; i < json_array_size(clause); i++) {
        json_t *schema = json_array_get(clause, i);
        size_t seen = 0;
        while (seen < json_array_size(distinct) && json_array_get(distinct, seen) != schema) seen++;
        if (seen == json_array_size(distinct) && !json_is_true(schema)) json_array_append(distinct, schema);
    }
    json_decref(clause);
    return distinct;
}

Term value_rule(Reading *reading, json_t *clause) {
    clause = simplify(clause);
    MemoKey key = {'v', clause, true};
    json_t *rule = memo_find(reading, key);
    if (!rule) {
        rule = memo_add(reading, key, json_integer(term_rule(reading->terms)));
        json_array_append_new(reading->unbuilt, json_pack("[OO]", rule, clause));
    }
    json_decref(clause);
    return (Term)json_integer_value(rule);
}

static Term json_member(Reading *reading, Term name, const char *example, json_t *clause) {
    (void)example;
    Terms *terms = reading->terms;
    Term quote = term_text(terms, "\""), space = reading->space;
    return TERM_CONCAT(terms, quote, name, quote, space, term_text(terms, ":"), space,
                       value_rule(reading, clause), space);
}

static Term object_term(Reading *reading, const Shape *shape) {
    Terms *terms = reading->terms;
    Layout layout = {SPELL_JSON, term_any_text(terms, SPELL_RAW),
                     term_concat(terms, term_text(terms, ","), reading->space), json_member};
    return TERM_CONCAT(terms, term_text(terms, "{"), reading->space, members_term(reading, shape, &layout),
                       term_text(terms, "}"));
}

Term shape_term(Reading *reading, const Shape *shape, unsigned types) {
    Terms *terms = reading->terms;
    types &= shape->types;
    TermList list = {0};
    term_list_push(&list, scalar_term(reading, shape, types));
    Term quote = term_text(terms, "\"");
    if (types & TYPE_STRING)
        term_list_push(&list, TERM_CONCAT(terms, quote, string_content(reading, shape, SPELL_JSON), quote));
    if (types & TYPE_ARRAY) term_list_push(&list, array_term(reading, shape));
    if (types & TYPE_OBJECT) term_list_push(&list, object_term(reading, shape));
    return term_or_all(terms, &list);
}

static void define_rules(Reading *reading) {
    Terms *terms = reading->terms;
    for (size_t i = 0; i < json_array_size(reading->unbuilt) && !terms_failed(terms); i++) {
        const json_t *pair = json_array_get(reading->unbuilt, i);
        TermList list = {0};
        FOR_EACH_SHAPE(reading, shape, clause_shapes(reading, json_array_get(pair, 1)))
        term_list_push(&list, shape_term(reading, shape, TYPE_ANY));
        term_define(terms, (Term)json_integer_value(json_array_get(pair, 0)), term_or_all(terms, &list));
    }
}

Term schema_term(Terms *terms, const json_t *schema, const SchemaOptions *options) {
    Reading reading = {terms,        schema,        options,      {0},
                       json_array(), json_object(), json_array(), options->space};
    json_t *clause = reading_keep(&reading, json_pack("[O]", schema));
    if (options->tool) json_array_append_new(clause, json_pack("{ss}", "type", "object"));
    Term term = options->style == CALLS_JSON ? value_rule(&reading, json_incref(clause))
                                             : tagged_members(&reading, clause);
    define_rules(&reading);
    arena_free(&reading.arena);
    json_decref(reading.kept);
    json_decref(reading.memo);
    json_decref(reading.unbuilt);
    return term;
}
