/* rule_term: the formats of structural tags, and those that rule.h adds for the server's own use. */
#include <string.h>

#include "base/memory.h"
#include "grammar/automaton/characters.h"
#include "grammar/rule.h"
#include "grammar/schema/schema.h"
#include "grammar/syntax/pieces.h"
#include "grammar/syntax/regex.h"

/* A rule, and what the rules around it decide. */
typedef struct {
    const Source *source;
    Terms *terms;
    const json_t *rule;
    Term end_texts, end_tokens; /* of the enclosing tag, at which free output stops */
    bool from_client;
} Place;

static Term compile(const Place *outer, const json_t *rule);

static Term refuse_field(const Place *place, const char *key, const char *expected) {
    return terms_fail(place->terms, "expected %s in the `%s` of a `%.40s`, found %s", expected, key,
                      json_string_value(json_object_get(place->rule, "type")),
                      json_type_name(json_object_get(place->rule, key)));
}

/* Null counts as absent. */
static const json_t *field(const Place *place, const char *key) {
    const json_t *value = json_object_get(place->rule, key);
    return json_is_null(value) ? NULL : value;
}

static const json_t *string_field(const Place *place, const char *key) {
    if (!json_is_string(field(place, key))) refuse_field(place, key, "a string");
    return field(place, key);
}

static const json_t *array_field(const Place *place, const char *key, bool required) {
    if (!json_is_array(field(place, key)) && (required || field(place, key)))
        refuse_field(place, key, "an array");
    return field(place, key);
}

/* -1 stands for no bound. */
static uint32_t count_field(const Place *place, const char *key, uint32_t fallback) {
    const json_t *value = field(place, key);
    if (!value) return fallback;
    json_int_t count = json_integer_value(value);
    if (!json_is_integer(value) || count < (fallback == UNBOUNDED ? -1 : 0))
        return refuse_field(place, key, "a count");
    return count < 0 ? UNBOUNDED : (uint32_t)MIN(count, UNBOUNDED);
}

static Term text_of(const Place *place, const json_t *text) {
    if (!json_is_string(text))
        return terms_fail(place->terms, "expected a string in a structural tag, found %s",
                          json_type_name(text));
    return term_bytes(place->terms, json_string_value(text), json_string_length(text));
}

/* What free output must not hold. */
static Term excluded(const Place *place, bool by_token) {
    Term own = any_mark(place->source, array_field(place, by_token ? "exclude_tokens" : "excludes", false),
                        by_token);
    return term_or(place->terms, own, by_token ? place->end_tokens : place->end_texts);
}

static TermList compile_each(const Place *place, const char *key) {
    const json_t *rules = array_field(place, key, true);
    TermList list = {0};
    for (size_t i = 0; i < json_array_size(rules); i++)
        term_list_push(&list, compile(place, json_array_get(rules, i)));
    return list;
}

static Term content(const Place *place) { return compile(place, field(place, "content")); }
static Term read_constant(const Place *place) { return text_of(place, string_field(place, "value")); }
static Term read_optional(const Place *place) { return term_optional(place->terms, content(place)); }
static Term read_star(const Place *place) { return term_star(place->terms, content(place)); }
static Term read_plus(const Place *place) { return term_repeat(place->terms, content(place), 1, UNBOUNDED); }
static Term read_token(const Place *place) { return token_term(place->source, field(place, "token")); }
static Term read_other_token(const Place *place) {
    return any_token_except(place->source, excluded(place, true));
}

static Term read_repeat(const Place *place) {
    return term_repeat(place->terms, content(place), count_field(place, "min", 0),
                       count_field(place, "max", UNBOUNDED));
}

static Term read_sequence(const Place *place) {
    TermList list = compile_each(place, "elements");
    return term_concat_all(place->terms, &list);
}

static Term read_or(const Place *place) {
    TermList list = compile_each(place, "elements");
    return term_or_all(place->terms, &list);
}

static Term read_regex(const Place *place) {
    const json_t *pattern = string_field(place, "pattern");
    if (!json_is_string(pattern)) return NOTHING;
    return pattern_term(place->source, json_string_value(pattern), json_string_length(pattern), "s");
}

static Term read_grammar(const Place *place) {
    const json_t *text = string_field(place, "grammar"), *syntax = field(place, "syntax");
    bool lark = json_is_word(syntax, "lark");
    if (syntax && !lark && !json_is_word(syntax, "ebnf"))
        return refuse_field(place, "syntax", "\"ebnf\" or \"lark\"");
    if (!json_is_string(text)) return NOTHING;
    return (lark ? lark_term : ebnf_term)(place->source, json_string_value(text), json_string_length(text));
}

static Term white_space(const Place *place) {
    Terms *terms = place->terms;
    Term blank = regex_term(terms, "[ \\t\\r\\n]", SPELL_RAW);
    const json_t *pattern = field(place, "whitespace_pattern");
    if (!json_is_string(pattern))
        return term_repeat(terms, blank, 0, count_field(place, "max_whitespace_cnt", JSON_SPACES));
    Term own = pattern_term(place->source, json_string_value(pattern), json_string_length(pattern), "");
    return term_and(terms, own, term_star(terms, blank));
}

static Term read_schema(const Place *place) {
    const json_t *schema = field(place, "json_schema"), *style = field(place, "style");
    if (!json_is_object(schema) && !json_is_boolean(schema))
        return refuse_field(place, "json_schema", "a schema");
    if (json_array_size(field(place, "excludes")))
        return terms_fail(place->terms, "`excludes` beside a `json_schema` is not supported");
    SchemaOptions options = {white_space(place), CALLS_JSON, "", NULL};
    if (json_is_word(style, "glm_xml"))
        options.style = CALLS_TAGGED;
    else if (json_is_word(style, "qwen_xml"))
        options = (SchemaOptions){options.space, CALLS_XML, "\n", NULL};
    else if (style && !json_is_word(style, "json"))
        return refuse_field(place, "style", "\"json\", \"glm_xml\" or \"qwen_xml\"");
    if (!place->from_client && field(place, "tool")) {
        options.tool = json_string_value(field(place, "tool"));
        options.gap = json_string_value(field(place, "gap"));
    }
    return schema_term(place->terms, schema, &options);
}

static Term read_any_text(const Place *place) {
    Terms *terms = place->terms;
    if (field(place, "max_tokens"))
        return terms_fail(terms,
                          "`max_tokens` in an `any_text` is not supported; use `max_chars` or `any_tokens`");
    Term term = term_text_without(terms, excluded(place, false));
    if (!place->from_client && field(place, "not_starting"))
        term = term_except(terms, term,
                           term_concat(terms, compile(place, field(place, "not_starting")),
                                       term_any_text(terms, SPELL_RAW)));
    uint32_t most = count_field(place, "max_chars", UNBOUNDED);
    return most == UNBOUNDED
               ? term
               : term_and(terms, term, term_repeat(terms, term_any_character(terms, SPELL_RAW), 0, most));
}

static Term read_any_tokens(const Place *place) {
    return term_repeat(place->terms, read_other_token(place), 0, count_field(place, "max_tokens", UNBOUNDED));
}

static Term read_tag(const Place *place) {
    Terms *terms = place->terms;
    const json_t *begin = field(place, "begin"), *end = field(place, "end");
    Place inner = *place;
    TermList ends = {0}, stops = {0};
    inner.end_tokens =
        json_is_object(end) ? token_term(place->source, json_object_get(end, "token")) : NOTHING;
    term_list_push(&ends, inner.end_tokens);
    for (size_t i = 0; !json_is_object(end) && i < (json_is_array(end) ? json_array_size(end) : 1); i++) {
        Term text = text_of(place, json_is_array(end) ? json_array_get(end, i) : end);
        term_list_push(&ends, text);
        if (text != EMPTY) term_list_push(&stops, text);
    }
    inner.end_texts = term_or_all(terms, &stops);
    Term opening = json_is_object(begin) ? token_term(place->source, json_object_get(begin, "token"))
                                         : text_of(place, begin);
    return TERM_CONCAT(terms, opening, content(&inner), term_or_all(terms, &ends));
}

static Term any_tag(const Place *place) {
    TermList tags = compile_each(place, "tags");
    return term_or_all(place->terms, &tags);
}

static Term read_separated(const Place *place) {
    Terms *terms = place->terms;
    Term tag = any_tag(place), term = tag;
    if (!json_is_true(field(place, "stop_after_first")))
        term = term_concat(
            terms, tag,
            term_star(terms, term_concat(terms, text_of(place, string_field(place, "separator")), tag)));
    return json_is_true(field(place, "at_least_one")) ? term : term_optional(terms, term);
}

static bool is_by_token(const Place *place) {
    return strncmp(json_string_value(field(place, "type")), "token_", 6) == 0;
}

static Term read_triggered(const Place *place) {
    bool by_token = is_by_token(place);
    Term triggers =
        any_mark(place->source, array_field(place, by_token ? "trigger_tokens" : "triggers", true), by_token);
    Dispatch dispatch = {by_token,
                         triggers,
                         any_tag(place),
                         excluded(place, by_token),
                         json_is_true(field(place, "at_least_one")),
                         json_is_true(field(place, "stop_after_first"))};
    return dispatch_term(place->source, dispatch);
}

static Term read_dispatch(const Place *place) {
    Terms *terms = place->terms;
    bool by_token = is_by_token(place);
    const json_t *pairs = array_field(place, "rules", true);
    TermList triggers = {0}, bodies = {0};
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        const json_t *pair = json_array_get(pairs, i);
        Term trigger = mark_term(place->source, json_array_get(pair, 0), by_token);
        term_list_push(&triggers, trigger);
        term_list_push(&bodies, term_concat(terms, trigger, compile(place, json_array_get(pair, 1))));
    }
    Dispatch dispatch = {by_token, term_or_all(terms, &triggers), term_or_all(terms, &bodies),
                         excluded(place, by_token), .once = json_is_false(field(place, "loop"))};
    return dispatch_term(place->source, dispatch);
}

static Term read_client(const Place *place) {
    Place inner = *place;
    inner.from_client = true;
    return content(&inner);
}

static Term read_deferred(const Place *place) {
    json_t *deferred = place->source->deferred;
    json_array_append(deferred, (json_t *)place->rule);
    return term_deferred(place->terms, json_array_size(deferred) - 1);
}

static const struct {
    const char *type;
    Term (*read)(const Place *place);
    bool internal;
} TYPES[] = {
    {"const_string", read_constant, false},
    {"sequence", read_sequence, false},
    {"or", read_or, false},
    {"optional", read_optional, false},
    {"star", read_star, false},
    {"plus", read_plus, false},
    {"repeat", read_repeat, false},
    {"regex", read_regex, false},
    {"grammar", read_grammar, false},
    {"json_schema", read_schema, false},
    {"any_text", read_any_text, false},
    {"token", read_token, false},
    {"exclude_token", read_other_token, false},
    {"any_tokens", read_any_tokens, false},
    {"tag", read_tag, false},
    {"tags_with_separator", read_separated, false},
    {"triggered_tags", read_triggered, false},
    {"token_triggered_tags", read_triggered, false},
    {"dispatch", read_dispatch, false},
    {"token_dispatch", read_dispatch, false},
    {"client", read_client, true},
    {"deferred", read_deferred, true},
};

static Term compile(const Place *outer, const json_t *rule) {
    Place place = *outer;
    place.rule = rule;
    if (terms_failed(place.terms)) return NOTHING;
    const json_t *type = json_object_get(rule, "type");
    for (size_t i = 0; i < COUNT_OF(TYPES); i++)
        if (json_is_word(type, TYPES[i].type) && !(TYPES[i].internal && place.from_client))
            return TYPES[i].read(&place);
    if (json_is_string(type))
        return terms_fail(place.terms, "a structural tag has no format \"%.100s\"", json_string_value(type));
    if (type || !json_object_get(rule, "begin"))
        return terms_fail(place.terms, "expected a format with a `type` in a structural tag, found %s",
                          json_type_name(rule));
    return read_tag(&place);
}

Term rule_term(const Source *source, const json_t *rule) {
    return compile(&(Place){source, source->terms, NULL, NOTHING, NOTHING, false}, rule);
}
