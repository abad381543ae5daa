/* Arguments in GLM's and Qwen's tags. A string is bare there, so its text must not hold the closing tag, and
 * must not look like a value of another type that the parser would take it for. */
#include "grammar/schema/values.h"
#include "grammar/syntax/regex.h"

#define NUMBER "-?(0|[1-9]\\d*)(\\.\\d+)?([eE][-+]?\\d+)?"
#define SPACE "[ \\t\\r\\n]*"
#define TOKENS "([\\][{}:, \\t\\r\\n]|true|false|null|" NUMBER "|\"([^\"\\\\]|\\\\.)*\")*"

static const char *value_close(const SchemaOptions *options) {
    return options->style == CALLS_XML ? XML_VALUE_CLOSE : "</arg_value>";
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

static Term value_term(Reading *reading, const char *key, const json_t *clause) {
    Terms *terms = reading->terms;
    unsigned readable = argument_types(reading->root, key, NULL), risky = readable;
    TermList forms = {0}, texts = {0};
    const Shape *shapes = clause_shapes(reading, clause);
    for (const Shape *shape = shapes; shape; shape = shape->next) risky &= ~free_types(shape);
    Term mistaken = risky & ~TYPE_STRING ? lookalikes(terms, risky) : NOTHING;
    for (const Shape *shape = shapes; shape; shape = shape->next) {
        term_list_push(&forms, shape_term(reading, shape, readable & ~TYPE_STRING));
        Term text = string_content(reading, shape, SPELL_RAW);
        term_list_push(&texts, shape->values ? text : term_except(terms, text, mistaken));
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
    return TERM_CONCAT(terms, term_text(terms, "<arg_key>"), name, term_text(terms, "</arg_key>"), gap,
                       term_text(terms, "<arg_value>"), value, close, gap);
}

Term tagged_members(Reading *reading, const json_t *clause) {
    Terms *terms = reading->terms;
    /* The parser trims a name, and ends it at a tag. */
    Layout layout = {SPELL_RAW, regex_term(terms, "[^<>\\0- ]([^<>\\0-\\x1F]*[^<>\\0- ])?", SPELL_RAW), EMPTY,
                     member};
    TermList list = {0};
    for (const Shape *shape = clause_shapes(reading, clause); shape; shape = shape->next)
        if (shape->types & TYPE_OBJECT) term_list_push(&list, members_term(reading, shape, &layout));
    return term_or_all(terms, &list);
}
