/* An object's named members come in the schema's order, and any others after them. */
#include <string.h>

#include "grammar/automaton/edges.h"
#include "grammar/schema/values.h"

enum { MAX_PATTERNS = 64 };

typedef struct {
    Reading *reading;
    const Shape *shape;
    const Layout *layout;
    json_t *named;    /* from shape_named_keys */
    json_t *patterns; /* an array of all those in `patternProperties` */
    bool matched[MAX_PATTERNS];
} Object;

/* The same set of names, as they are and as they are written. */
typedef struct {
    Term raw, spelled;
} Names;

static Term allowed_names(const Object *object, Spelling spelling) {
    json_t *clause = shape_collect(object->shape, "propertyNames");
    TermList list = {0};
    FOR_EACH_SHAPE(object->reading, shape, clause_shapes(object->reading, clause))
    term_list_push(&list, string_content(object->reading, shape, spelling));
    json_decref(clause);
    return term_or_all(object->reading->terms, &list);
}

static Term usual_spelling(Terms *terms, const char *key, Spelling spelling) {
    if (spelling == SPELL_RAW) return term_text(terms, key);
    Buffer text = {0};
    json_write_string(&(JsonWriter){.out = &text}, NULL, key);
    Term term = term_bytes(terms, text.data + 1, text.size - 2);
    buffer_free(&text);
    return term;
}

static Term without_named(const Object *object, Term names, Spelling spelling) {
    Terms *terms = object->reading->terms;
    TermList taken = {0};
    FOR_EACH_MEMBER(object->named, key, required)
    term_list_push(&taken, term_spelled(terms, key, strlen(key), spelling));
    return term_except(terms, names, term_or_all(terms, &taken));
}

static bool is_matched(const Object *object, const char *pattern) {
    for (size_t i = 0; i < json_array_size(object->patterns); i++)
        if (object->matched[i] && json_is_word(json_array_get(object->patterns, i), pattern)) return true;
    return false;
}

static Term unnamed_member(const Object *object, Names names) {
    json_t *clause = json_array();
    bool any_matched = false;
    for (const Link *fact = object->shape->facts; fact; fact = fact->next) {
        size_t before = json_array_size(clause);
        FOR_EACH_MEMBER(keyword(fact->node, "patternProperties"), pattern, schema) {
            if (is_matched(object, pattern)) json_array_insert(clause, 0, schema);
        }
        json_t *others = json_object_get(fact->node, "additionalProperties");
        if (json_array_size(clause) > before)
            any_matched = true;
        else if (others)
            json_array_insert(clause, 0, others);
    }
    if (!any_matched && !shape_takes_any_key(object->reading, object->shape)) {
        json_decref(clause);
        return NOTHING;
    }
    Buffer example = {0};
    term_example(object->reading->terms, names.raw, &example);
    Term member = object->layout->member(object->reading, names.spelled, buffer_text(&example), clause);
    buffer_free(&example);
    return member;
}

/* Divides the names by whether each pattern from `index` on matches them, since that decides their schemas.
 */
static Term divide_names(Object *object, Names names, size_t index) {
    Reading *reading = object->reading;
    Terms *terms = reading->terms;
    if (names.raw == NOTHING) return NOTHING;
    if (index == json_array_size(object->patterns)) return unnamed_member(object, names);
    const char *pattern = json_string_value(json_array_get(object->patterns, index));
    Term raw = reading_pattern(reading, pattern, SPELL_RAW);
    Term spelled = reading_pattern(reading, pattern, spelled_fully(object->layout->spelling));
    object->matched[index] = true;
    Term inside = divide_names(
        object, (Names){term_and(terms, names.raw, raw), term_and(terms, names.spelled, spelled)}, index + 1);
    object->matched[index] = false;
    Names others = {term_except(terms, names.raw, raw), term_except(terms, names.spelled, spelled)};
    return term_or(terms, inside, divide_names(object, others, index + 1));
}

static Term unnamed_members(Object *object, Term allowed) {
    Terms *terms = object->reading->terms;
    for (const Link *fact = object->shape->facts; fact; fact = fact->next) {
        FOR_EACH_MEMBER(keyword(fact->node, "patternProperties"), pattern, schema)
        json_array_append_new(object->patterns, json_string(pattern));
    }
    size_t count = json_array_size(object->patterns);
    if (object->shape->keys || (!count && !shape_takes_any_key(object->reading, object->shape)))
        return NOTHING;
    if (count > MAX_PATTERNS)
        return terms_fail(terms, "the schema's `patternProperties` has more than %d patterns", MAX_PATTERNS);
    Spelling spelling = object->layout->spelling;
    Names names = {term_and(terms, without_named(object, allowed, SPELL_RAW), object->layout->any_name),
                   NOTHING};
    names.spelled =
        spelling == SPELL_RAW ? names.raw : without_named(object, allowed_names(object, spelling), spelling);
    return divide_names(object, names, 0);
}

typedef struct {
    Term term;
    bool required;
} Member;

/* With n members written, `next[n]` is one more member and all after it, and `rest[n]` is whatever may still
 * come. Counts past `last` make no difference. Both are worked out from the last member back. */
static Term arrange(Terms *terms, const Member *members, size_t count, Term unnamed, Span span,
                    Term separator) {
    bool bounded = span.max != UNBOUNDED && (unnamed != NOTHING || span.max < (int64_t)count);
    int64_t last = MIN(bounded ? span.max : span.min, (int64_t)count);
    Term *next = xcalloc(last + 1, sizeof *next), *rest = xcalloc(last + 1, sizeof *rest);
    for (int64_t n = 0; n <= last; n++) {
        Term more = term_repeat(terms, term_concat(terms, separator, unnamed), 0,
                                bounded ? MAX(span.max - n - 1, 0) : UNBOUNDED);
        next[n] = n + 1 >= span.min && n < span.max ? term_concat(terms, unnamed, more) : NOTHING;
    }
    bool may_end = true;
    for (size_t i = count; i-- > 0 && terms_spend(terms, last + 1);) {
        for (int64_t n = 0; n <= last; n++)
            rest[n] = term_or(terms, may_end && n >= span.min ? EMPTY : NOTHING,
                              term_concat(terms, separator, next[n]));
        for (int64_t n = 0; n <= last; n++) {
            Term written = bounded && n >= span.max
                               ? NOTHING
                               : term_concat(terms, members[i].term, rest[MIN(n + 1, last)]);
            next[n] = members[i].required ? written : term_or(terms, written, next[n]);
        }
        may_end &= !members[i].required;
    }
    Term term = term_or(terms, may_end && !span.min ? EMPTY : NOTHING, next[0]);
    free(next);
    free(rest);
    return term;
}

Term members_term(Reading *reading, const Shape *shape, const Layout *layout) {
    Terms *terms = reading->terms;
    Object object = {reading, shape, layout, shape_named_keys(reading, shape), json_array(), {false}};
    Term allowed = allowed_names(&object, SPELL_RAW);
    Member *members = xcalloc(json_object_size(object.named) + 1, sizeof *members);
    size_t count = 0;
    int64_t required_count = 0;
    FOR_EACH_MEMBER(object.named, key, required) {
        Member *member = &members[count++];
        member->required = json_is_true(required);
        required_count += member->required;
        if (term_matches(terms, allowed, key, strlen(key)) &&
            (!shape->keys || json_object_get(shape->keys, key)))
            member->term = layout->member(reading, usual_spelling(terms, key, layout->spelling), key,
                                          shape_member_clause(reading, shape, key));
    }
    Term unnamed = unnamed_members(&object, allowed);
    Span span = shape->members;
    if (span.min <= required_count) span.min = 0;
    if (unnamed != NOTHING && span.min > required_count + 1) {
        reading_pass_over(reading, "minProperties", "members whose names are free might repeat a name");
        span.min = 0;
    }
    Term term = arrange(terms, members, count, unnamed, span, layout->separator);
    free(members);
    json_decref(object.named);
    json_decref(object.patterns);
    return term;
}
