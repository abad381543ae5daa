/* Arguments in GLM's and Qwen's tags. A string is bare there, so its text must not hold the closing tag, and
 * must not look like a value of another type that the parser would take it for. */
#include "grammar/schema/values.h"
#include "grammar/syntax/regex.h"

#define NUMBER "-?(0|[1-9]\\d*)(\\.\\d+)?([eE][-+]?\\d+)?"
#define SPACE "[ \\t\\r\\n]*"
#define TOKENS "([\\][{}:, \\t\\r\\n]|true|false|null|" NUMBER "|\"([^\"\\\\]|\\\\.)*\")*"

static const char *value_close(const SchemaOptions *options) {
    return options->style == CALLS_XML ? XML_VALUE_CLOSE : GLM_VALUE_CLOSE;
}

/* For arrays and objects this is a little more than JSON. */
static Term lookalikes(Terms *terms, unsigned types) {
    static const struct {
        unsigned types;
        const char *pattern;
    } forms[] = {{TYPE_NUMBER, NUMBER},
                 {TYPE_BOOLEAN, "true|false"},
                 {TYPE_NULL, "null"},
                 {TYPE_ARRAY, "\\[" TOKENS "\\]"},
                 {TYPE_OBJECT, "\\{" TOKENS "\\}"}};
    Term term = NOTHING;
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (types & forms[i].types)
            term = term_or(terms, term, regex_term(terms, forms[i].pattern, SPELL_RAW));
    Term space = regex_term(terms, SPACE, SPELL_RAW);
    return TERM_CONCAT(terms, space, term, space);
}

/* The types of which the shape allows every value, as far as that is plain to see. */
static unsigned free_types(const Shape *shape) {
    for (const Link *fact = shape->facts; fact; fact = fact->next)
        if (json_object_size(fact->node) >
            (keyword(fact->node, "type") != NULL) + (size_t)(keyword(fact->node, "anyOf") != NULL))
            return 0;
    return shape->types & (shape->types & TYPE_FRACTION ? TYPE_ANY : ~TYPE_INTEGER);
}

/* Those strings of an `enum` that the parser would read as another type. */
static Term misread_values(Reading *reading, const char *key, unsigned readable, const json_t *values) {
    TermList list = {0};
    FOR_EACH_MEMBER(readable == TYPE_STRING ? NULL : values, text, value) {
        const char *raw = json_string_value(value);
        Error error;
        json_t *read = raw ? json_read_text(raw, json_string_length(value), &error) : NULL;
        if (!read) continue;
        bool by_value = readable & TYPE_STRING && !json_is_array(read) && !json_is_object(read);
        unsigned types = by_value ? argument_types(reading->root, key, read) : readable;
        if (types & argument_type_of(read) & ~TYPE_STRING)
            term_list_push(&list, term_bytes(reading->terms, raw, json_string_length(value)));
        json_decref(read);
        terms_spend(reading->terms, 1000);
    }
    return term_or_all(reading->terms, &list);
}

static Term value_term(Reading *reading, const char *key, const json_t *clause) {
    Terms *terms = reading->terms;
    unsigned readable = argument_types(reading->root, key, NULL), risky = readable;
    TermList forms = {0}, texts = {0};
    const Shape *shapes = clause_shapes(reading, clause);
    FOR_EACH_SHAPE(reading, shape, shapes) risky &= ~free_types(shape);
    Term mistaken = risky & ~TYPE_STRING ? lookalikes(terms, risky) : NOTHING;
    FOR_EACH_SHAPE(reading, shape, shapes) {
        term_list_push(&forms, shape_term(reading, shape, readable & ~TYPE_STRING));
        Term text = string_content(reading, shape, SPELL_RAW);
        Term misread = shape->values ? misread_values(reading, key, readable, shape->values) : mistaken;
        term_list_push(&texts, term_except(terms, text, misread));
    }
    Term text = term_or_all(terms, &texts);
    if (text != NOTHING) {
        Term closed = term_text_without(terms, term_text(terms, value_close(reading->options)));
        term_list_push(&forms,
                       text == term_any_text(terms, SPELL_RAW) ? closed : term_and(terms, closed, text));
    }
    return term_or_all(terms, &forms);
}

static Term member(Reading *reading, Term name, const char *example, json_t *clause) {
    Terms *terms = reading->terms;
    Term value = value_term(reading, example, clause);
    json_decref(clause);
    Term gap = term_text(terms, reading->options->gap),
         close = term_text(terms, value_close(reading->options));
    if (reading->options->style == CALLS_XML)
        return TERM_CONCAT(terms, term_text(terms, XML_KEY_OPEN), name, term_text(terms, ">"), gap, value,
                           gap, close, gap);
    return TERM_CONCAT(terms, term_text(terms, GLM_KEY_OPEN), name, term_text(terms, GLM_KEY_CLOSE), gap,
                       term_text(terms, GLM_VALUE_OPEN), value, close, gap);
}

Term tagged_members(Reading *reading, const json_t *clause) {
    Terms *terms = reading->terms;
    /* The parser trims a name, and ends it at a tag. */
    Layout layout = {SPELL_RAW, regex_term(terms, "[^<>\\0- ]([^<>\\0-\\x1F]*[^<>\\0- ])?", SPELL_RAW), EMPTY,
                     member};
    TermList list = {0};
    FOR_EACH_SHAPE(reading, shape, clause_shapes(reading, clause))
    if (shape->types & TYPE_OBJECT) term_list_push(&list, members_term(reading, shape, &layout));
    return term_or_all(terms, &list);
}
