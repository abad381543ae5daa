#include <string.h>

#include "base/memory.h"
#include "chat/conversation.h"
#include "grammar/turn_rule.h"
#include "server/constraints/structured.h"

/* What a field asks for, and what is needed to refuse it. */
typedef struct {
    const json_t *value;
    const char *field;
    Spacing spacing;
    Refusal *refusal;
} Ask;

static Rule *refuse_value(const Ask *ask, const char *expected, const json_t *found) {
    refusal_set_field(ask->refusal, ask->field, "expected %s, found %s", expected, json_type_name(found));
    return NULL;
}

/* A new reference to an object, which may come as JSON in a string; or NULL. */
static json_t *read_object(const Ask *ask, const char *expected) {
    const char *text = json_string_value(ask->value);
    size_t size = json_string_length(ask->value);
    if (json_count_values(text, size) > MAX_RULE_BYTES) {
        refusal_set_field(ask->refusal, ask->field, "it takes %zu bytes; expected at most %d", size,
                          MAX_RULE_BYTES);
        return NULL;
    }
    Error error;
    json_t *object = text ? json_read_text(text, size, &error) : json_incref((json_t *)ask->value);
    if (json_is_object(object)) return object;
    if (!object && ask->value)
        refusal_set_field(ask->refusal, ask->field, "the string is not JSON: %s", error.message);
    refuse_value(ask, expected, object);
    json_decref(object);
    return NULL;
}

static Rule *read_schema(const Ask *ask) {
    json_t *schema = json_is_true(ask->value) ? json_object() : read_object(ask, "a JSON schema");
    Rule *rule = schema ? rule_json(schema, ask->spacing) : NULL;
    json_decref(schema);
    return rule;
}

static Rule *any_object(Spacing spacing) {
    json_t *schema = json_pack("{ss}", "type", "object");
    Rule *rule = rule_json(schema, spacing);
    json_decref(schema);
    return rule;
}

static Rule *read_json_object(const Ask *ask) {
    return json_is_true(ask->value) ? any_object(ask->spacing) : refuse_value(ask, "a boolean", ask->value);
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
static Rule *triggered_tags(const json_t *structures, json_t *triggers, Spacing spacing) {
    json_t *tags = json_array();
    for (size_t i = 0; i < json_array_size(structures); i++) {
        json_t *begin, *schema, *end;
        if (json_unpack(json_array_get(structures, i), "{so so so}", "begin", &begin, "schema", &schema,
                        "end", &end) != 0) {
            json_decref(tags);
            return NULL;
        }
        json_array_append_new(tags, json_pack("{ss sO so sO}", "type", "tag", "begin", begin, "content",
                                              rule_json(schema, spacing), "end", end));
    }
    return json_pack("{ss so sO}", "type", "triggered_tags", "tags", tags, "triggers", triggers);
}

static Rule *read_structural_tag(const Ask *ask) {
    json_t *tag = read_object(ask, "a structural tag"), *format = json_object_get(tag, "format");
    if (!tag) return NULL;
    Rule *rule = json_is_object(format) ? json_incref(format)
                                        : triggered_tags(json_object_get(tag, "structures"),
                                                         json_object_get(tag, "triggers"), ask->spacing);
    if (!rule)
        refusal_set_field(
            ask->refusal, ask->field,
            "expected `format`; or `triggers`, and `structures` with `begin`, `schema` and `end`");
    json_decref(tag);
    return rule ? rule_of_client(rule) : NULL;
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
    bool is_json; /* which leaves room for calls */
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
        *found = (Found){read(&ask), ask.field, read == read_schema || read == read_json_object};
}

static void find_in_vllm_fields(Found *found, const Fields *fields, const Fields *outputs, Spacing spacing) {
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        take(found, (Ask){field_value(outputs, kinds[i].key), kinds[i].path, spacing, fields->refusal},
             kinds[i].read);
        take(found, (Ask){field_value(fields, kinds[i].older), kinds[i].older, spacing, fields->refusal},
             kinds[i].read);
    }
}

static void find_in_response_format(Found *found, const Fields *fields, Spacing spacing) {
    Fields format = field_object(fields, "response_format");
    const char *type = field_string(&format, "type");
    if (!format.object || (type && strcmp(type, "text") == 0)) return;
    Ask ask = {format.object, "response_format", spacing, fields->refusal};
    if (type && strcmp(type, "structural_tag") == 0) {
        take(found, ask, read_structural_tag);
    } else if (type && strcmp(type, "json_object") == 0) {
        ask.value = json_true();
        take(found, ask, read_json_object);
    } else if (type && strcmp(type, "json_schema") == 0) {
        Fields wrapper = field_object(&format, "json_schema");
        ask.value = field_value(&wrapper, "schema");
        if (!ask.value) refuse_value(&ask, "a JSON schema in `schema`", NULL);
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

/* A misspelt key would leave the output free. vLLM's own state starts with an underscore, and our objects
 * have no additional properties anyway. */
static void check_keys(const Fields *outputs) {
    static const char *const options[] = {"disable_any_whitespace", "whitespace_pattern",
                                          "disable_additional_properties"};
    const char *key;
    json_t *value;
    json_object_foreach(outputs->object, key, value) {
        bool known = *key == '_' || json_is_null(value);
        for (size_t i = 0; i < COUNT_OF(kinds); i++) known |= strcmp(key, kinds[i].key) == 0;
        for (size_t i = 0; i < COUNT_OF(options); i++) known |= strcmp(key, options[i]) == 0;
        if (!known)
            refusal_set_field(outputs->refusal, "structured_outputs",
                              "the key `%.100s` is unknown; expected json, json_object, regex, choice, "
                              "grammar or structural_tag",
                              key);
    }
}

static Found find_constraint(const Request *request, const Fields *fields) {
    Fields outputs = field_object(fields, "structured_outputs");
    check_keys(&outputs);
    bool compact = field_bool(&outputs, "disable_any_whitespace", request->server->compact_json);
    Spacing spacing = {compact ? 1 : JSON_SPACES, field_string(&outputs, "whitespace_pattern")};
    Found found = {0};
    find_in_vllm_fields(&found, fields, &outputs, spacing);
    if (forces_calls(request) && found.field) (void)refuse_both(fields->refusal, "tool_choice", found.field);
    find_in_response_format(&found, fields, spacing);
    return found;
}

static bool may_call(const Request *request) {
    return request->parsing.calls && json_array_size(request->parsing.tools);
}

static bool restricts_calls(const Request *request) {
    const json_t *tools = request->parsing.tools;
    bool restricts = forces_calls(request) || request->only_listed_tools;
    for (size_t i = 0; i < json_array_size(tools); i++)
        restricts |= tool_is_strict(json_object_get(json_array_get(tools, i), "function"));
    return restricts && may_call(request);
}

static void check_limits(const Request *request, const Fields *fields, const Found *found) {
    const ServerOptions *server = request->server;
    if (!server->tokenizer || !server->eos_count)
        refusal_set_field(fields->refusal, found->field,
                          "constrained output needs a model with a tokenizer and an end-of-sequence token");
    if (field_value(fields, "allowed_token_ids"))
        (void)refuse_both(fields->refusal, "allowed_token_ids", found->field);
    Error error;
    if (found->rule && !rule_check(found->rule, &error))
        refusal_set_field(fields->refusal, found->field, "%s", error.message);
    const json_t *tools = restricts_calls(request) ? request->parsing.tools : NULL;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        const json_t *schema = json_object_get(function, "parameters");
        if (schema && !rule_check(schema, &error))
            refusal_set_field(fields->refusal, "tools", "'%.100s': %s",
                              json_string_value(json_object_get(function, "name")), error.message);
    }
}

/* Takes over the rule for the answer, if there is one. */
static Rule *whole_turn(Request *request, const Found *found) {
    const ServerOptions *server = request->server;
    if (forces_calls(request)) {
        /* Agents send response_format on every turn. A turn of calls has no text for it to shape. */
        json_decref(found->rule);
        request->parsing.forced = true;
        return rule_calling_turn(&request->parsing, request->named_tool, server->tokenizer);
    }
    if (!found->rule) return rule_free_turn(&request->parsing);
    ParserOptions parsing = request->parsing;
    if (server->constrain_thinking) parsing.thinking = NULL;
    if (!found->is_json || !may_call(request))
        return server->constrain_thinking ? found->rule : rule_answer_turn(&parsing, found->rule);
    request->parsing.formatted = true;
    return rule_calls_or_answer_turn(&parsing, found->rule, server->tokenizer);
}

bool structured_read(Request *request, const Fields *fields) {
    Found found = find_constraint(request, fields);
    if (forces_calls(request) || (!found.field && restricts_calls(request))) found.field = "tools";
    if (!found.field) return fields_ok(fields);
    check_limits(request, fields, &found);
    if (!fields_ok(fields)) {
        json_decref(found.rule);
        return false;
    }
    request->structure = (Structure){.field = found.field, .text = rule_write(whole_turn(request, &found))};
    return true;
}
