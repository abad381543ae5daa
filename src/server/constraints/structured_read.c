#include <string.h>

#include "base/memory.h"
#include "grammar/schema.h"
#include "grammar/turn_rule.h"
#include "server/constraints/structured.h"

/* What a field asks for, and what is needed to refuse it. */
typedef struct {
    const json_t *value;
    const char *field;
    int spaces; /* in a row, inside JSON */
    Refusal *refusal;
} Ask;

static Rule *refuse_value(const Ask *ask, const char *expected, const json_t *found) {
    refusal_set_field(ask->refusal, ask->field, "expected %s, found %s", expected, json_type_name(found));
    return NULL;
}

/* A new reference to an object, which may come as JSON in a string; or NULL. */
static json_t *read_object(const Ask *ask, const char *expected) {
    Error error;
    json_t *object = json_is_string(ask->value) ? json_read_text(json_string_value(ask->value),
                                                                 json_string_length(ask->value), &error)
                                                : json_incref((json_t *)ask->value);
    if (json_is_object(object)) return object;
    if (!object && ask->value)
        refusal_set_field(ask->refusal, ask->field, "the string is not JSON: %s", error.message);
    refuse_value(ask, expected, object);
    json_decref(object);
    return NULL;
}

static Rule *read_schema(const Ask *ask) {
    json_t *schema = json_is_true(ask->value) ? json_object() : read_object(ask, "a JSON schema");
    Error error;
    bool ok = schema &&
              (schema_check(schema, &error) || refuse_field(ask->refusal, ask->field, "%s", error.message));
    Rule *rule = ok ? rule_json(schema, ask->spaces) : NULL;
    json_decref(schema);
    return rule;
}

static Rule *any_object(int spaces) {
    json_t *schema = json_pack("{ss}", "type", "object");
    Rule *rule = rule_json(schema, spaces);
    json_decref(schema);
    return rule;
}

static Rule *read_json_object(const Ask *ask) {
    return json_is_true(ask->value) ? any_object(ask->spaces) : refuse_value(ask, "a boolean", ask->value);
}

static Rule *read_source(const Ask *ask, Rule *(*make)(const char *)) {
    const char *text = json_string_value(ask->value);
    if (!text) return refuse_value(ask, "a string", ask->value);
    if (*text && strlen(text) == json_string_length(ask->value)) return make(text);
    refusal_set_field(ask->refusal, ask->field, "expected a string that is not empty and has no NUL");
    return NULL;
}

static Rule *read_regex(const Ask *ask) { return read_source(ask, rule_regex); }
static Rule *read_grammar(const Ask *ask) { return read_source(ask, rule_grammar); }

static Rule *read_choice(const Ask *ask) {
    if (!json_array_size(ask->value)) return refuse_value(ask, "an array of at least one string", ask->value);
    json_t *rules = json_array();
    for (size_t i = 0; i < json_array_size(ask->value); i++) {
        const json_t *choice = json_array_get(ask->value, i);
        if (!json_is_string(choice)) {
            json_decref(rules);
            return refuse_value(ask, "each choice to be a string", choice);
        }
        json_array_append_new(rules, rule_bytes(json_string_value(choice), json_string_length(choice)));
    }
    return rule_any_of(rules);
}

/* The older spelling: {"structures": [{"begin", "schema", "end"}], "triggers"}. NULL if a part is missing. */
static Rule *triggered_tags(const json_t *structures, json_t *triggers, int spaces) {
    json_t *tags = json_array();
    for (size_t i = 0; i < json_array_size(structures); i++) {
        json_t *begin, *schema, *end;
        if (json_unpack(json_array_get(structures, i), "{so so so}", "begin", &begin, "schema", &schema,
                        "end", &end) != 0) {
            json_decref(tags);
            return NULL;
        }
        json_array_append_new(tags, json_pack("{ss sO so sO}", "type", "tag", "begin", begin, "content",
                                              rule_json(schema, spaces), "end", end));
    }
    return json_pack("{ss so sO}", "type", "triggered_tags", "tags", tags, "triggers", triggers);
}

static Rule *read_structural_tag(const Ask *ask) {
    json_t *tag = read_object(ask, "a structural tag"), *format = json_object_get(tag, "format");
    if (!tag) return NULL;
    Rule *rule = json_is_object(format) ? json_incref(format)
                                        : triggered_tags(json_object_get(tag, "structures"),
                                                         json_object_get(tag, "triggers"), ask->spaces);
    if (!rule)
        refusal_set_field(
            ask->refusal, ask->field,
            "expected `format`; or `triggers`, and `structures` with `begin`, `schema` and `end`");
    json_decref(tag);
    return rule;
}

/* Each kind has a key in `structured_outputs`, and an older field of its own. */
static const struct {
    const char *key, *path, *older;
    Rule *(*read)(const Ask *ask);
} kinds[] = {
    {"json", "structured_outputs.json", "guided_json", read_schema},
    {"regex", "structured_outputs.regex", "guided_regex", read_regex},
    {"choice", "structured_outputs.choice", "guided_choice", read_choice},
    {"grammar", "structured_outputs.grammar", "guided_grammar", read_grammar},
    {"json_object", "structured_outputs.json_object", "guided_json_object", read_json_object},
    {"structural_tag", "structured_outputs.structural_tag", "structural_tag", read_structural_tag},
};

/* The one constraint of a request. */
typedef struct {
    Rule *rule;
    const char *field;
} Found;

static bool refuse_both(Refusal *refusal, const char *field, const char *other) {
    return refuse_field(refusal, field, "a request takes one kind of constraint, and this one also has `%s`",
                        other);
}

static void take(Found *found, Ask ask, Rule *(*read)(const Ask *ask)) {
    if (!ask.value || (read == read_json_object && json_is_false(ask.value))) return;
    if (found->field)
        (void)refuse_both(ask.refusal, ask.field, found->field);
    else
        *found = (Found){read(&ask), ask.field};
}

static void find_in_vllm_fields(Found *found, const Fields *fields, const Fields *outputs, int spaces) {
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        take(found, (Ask){field_value(outputs, kinds[i].key), kinds[i].path, spaces, fields->refusal},
             kinds[i].read);
        take(found, (Ask){field_value(fields, kinds[i].older), kinds[i].older, spaces, fields->refusal},
             kinds[i].read);
    }
}

static void find_in_response_format(Found *found, const Fields *fields, int spaces) {
    Fields format = field_object(fields, "response_format");
    const char *type = field_string(&format, "type");
    if (!format.object || (type && strcmp(type, "text") == 0)) return;
    Ask ask = {format.object, "response_format", spaces, fields->refusal};
    if (type && strcmp(type, "structural_tag") == 0) {
        take(found, ask, read_structural_tag);
    } else if (type && strcmp(type, "json_object") == 0) {
        ask.value = json_true();
        take(found, ask, read_json_object);
    } else if (type && strcmp(type, "json_schema") == 0) {
        Fields wrapper = field_object(&format, "json_schema");
        ask.value = field_value(&wrapper, "schema");
        if (!ask.value) refuse_value(&ask, "a JSON schema in `json_schema.schema`", NULL);
        take(found, ask, read_schema);
    } else {
        refusal_set_field(
            fields->refusal, "response_format",
            "expected the type \"text\", \"json_object\", \"json_schema\" or \"structural_tag\"");
    }
}

static bool forces_calls(const Request *request) {
    return request->tool_choice == TOOL_CHOICE_REQUIRED || request->tool_choice == TOOL_CHOICE_NAMED;
}

/* The rule for the whole output, if there is one and nothing was refused. */
static Found read_rule(const Request *request, const Fields *fields) {
    const ServerOptions *server = request->server;
    Fields outputs = field_object(fields, "structured_outputs");
    int spaces = field_bool(&outputs, "disable_any_whitespace", server->compact_json) ? 1 : JSON_SPACES;
    Found found = {0};
    find_in_vllm_fields(&found, fields, &outputs, spaces);
    bool calls = forces_calls(request);
    if (calls && found.field) (void)refuse_both(fields->refusal, "tool_choice", found.field);
    find_in_response_format(&found, fields, spaces);
    if (!calls && !found.field) return found;

    const char *field = calls ? "tools" : found.field;
    if (!server->tokenizer || !server->eos_count)
        refusal_set_field(fields->refusal, field,
                          "constrained output needs a model with a tokenizer and an "
                          "end-of-sequence token");
    if (field_value(fields, "allowed_token_ids"))
        (void)refuse_both(fields->refusal, "allowed_token_ids", field);
    if (!fields_ok(fields)) {
        json_decref(found.rule);
        return (Found){0};
    }
    if (!calls)
        return server->constrain_thinking ? found
                                          : (Found){rule_answer_turn(&request->parsing, found.rule), field};

    /* Agents send response_format on every turn. A turn of calls has no text for it to shape. */
    json_decref(found.rule);
    return (Found){rule_calling_turn(&request->parsing, request->named_tool, server->tokenizer), field};
}

bool structured_read(Request *request, const Fields *fields) {
    Found found = read_rule(request, fields);
    if (!found.rule) return fields_ok(fields);
    Error error;
    request->parsing.forced = forces_calls(request);
    request->structure = (Structure){.field = found.field, .text = rule_write(found.rule, &error)};
    return request->structure.text || refuse_field(fields->refusal, found.field, "%s", error.message);
}
