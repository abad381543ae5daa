#include "grammar/turn_rule.h"

#include "grammar/tagged_rule.h"

static Rule *few_newlines(void) { return rule_regex("\n{0,2}"); }

static Rule *gap(const CallMarkup *markup) { return *markup->gap ? rule_text(markup->gap) : NULL; }

/* A model that is made to write a mark would often rather spell it in pieces, which it was never taught. */
static Rule *whole_mark(const Tokenizer *tokenizer, const char *mark) {
    int32_t id = tokenizer_find(tokenizer, mark);
    return id == NO_TOKEN ? rule_text(mark) : rule_token(id);
}

/* A call's opening mark would end the thinking too, so it is left to the rule that follows.
 * `may_stay_open` lets that rule start without the closing mark. NULL if there is no thinking. */
static Rule *thinking(const ParserOptions *parsing, bool may_stay_open) {
    const ThinkingMarkup *markup = parsing->thinking;
    if (!markup || parsing->opening == OPENING_ANSWER) return NULL;
    Rule *close = rule_text(markup->close);
    Rule *rest = RULE_SEQUENCE(
        rule_text_without(markup->close, parsing->calls && parsing->tools ? parsing->calls->open : NULL),
        may_stay_open ? rule_optional(close) : close);
    if (parsing->opening == OPENING_THINKING) return rest;
    return rule_optional(RULE_SEQUENCE(few_newlines(), rule_text(markup->open), rest));
}

Rule *rule_answer_turn(const ParserOptions *parsing, Rule *answer) {
    const CallMarkup *markup = parsing->calls;
    if (markup && markup->text_open)
        answer = RULE_SEQUENCE(rule_optional(rule_text(markup->text_open)), answer,
                               rule_optional(rule_text(markup->text_close)));
    return RULE_SEQUENCE(thinking(parsing, false), answer);
}

/* Arguments are an object even if the schema does not say so, and an empty one if there is no schema. */
static json_t *arguments_schema(const json_t *parameters) {
    if (!json_object_size(parameters))
        return json_pack("{ss s{} sb}", "type", "object", "properties", "additionalProperties", false);
    json_t *schema = json_copy((json_t *)parameters);
    json_object_set_new(schema, "type", json_string("object"));
    return schema;
}

/* From the name's key to the closing brace. */
static Rule *json_call(const CallMarkup *markup, const json_t *name, const json_t *schema) {
    Buffer head = {0};
    buffer_printf(&head, "\"%s\": ", markup->name_key);
    json_write_value(&(JsonWriter){.out = &head}, NULL, name);
    buffer_printf(&head, ", \"%s\": ", markup->arguments_key);
    Rule *rule =
        RULE_SEQUENCE(rule_bytes(head.data, head.size), rule_json(schema, JSON_SPACES), rule_text("}"));
    buffer_free(&head);
    return rule;
}

/* The part of a call that depends on the tool. */
static Rule *any_tool(const ParserOptions *parsing, const json_t *named) {
    const CallMarkup *markup = parsing->calls;
    json_t *rules = json_array();
    for (size_t i = 0; i < json_array_size(parsing->tools); i++) {
        const json_t *tool = json_array_get(parsing->tools, i), *function = json_object_get(tool, "function");
        if (named && tool != named) continue;
        const json_t *name = json_object_get(function, "name");
        json_t *schema = arguments_schema(json_object_get(function, "parameters"));
        json_array_append_new(rules, markup->style == CALLS_JSON
                                         ? json_call(markup, name, schema)
                                         : RULE_SEQUENCE(rule_text(json_string_value(name)), gap(markup),
                                                         rule_tagged_arguments(schema, markup->gap)));
        json_decref(schema);
    }
    return rule_any_of(rules);
}

static Rule *one_call(const CallMarkup *markup, Rule *tool, const Tokenizer *tokenizer) {
    if (markup->listed) return RULE_SEQUENCE(rule_regex("\n    \\{\"tool_call_id\": \"[0-9]{1,4}\", "), tool);
    if (markup->bare) return RULE_SEQUENCE(rule_text("{"), tool);
    if (markup->style == CALLS_JSON) tool = RULE_SEQUENCE(gap(markup), rule_text("{"), tool, gap(markup));
    return RULE_SEQUENCE(whole_mark(tokenizer, markup->open), tool, whole_mark(tokenizer, markup->close));
}

Rule *rule_calling_turn(const ParserOptions *parsing, const json_t *named, const Tokenizer *tokenizer) {
    const CallMarkup *markup = parsing->calls;
    Rule *calls = one_call(markup, any_tool(parsing, named), tokenizer);
    if (!named && !parsing->single_call && !markup->bare) {
        Rule *next = RULE_SEQUENCE(markup->listed ? rule_text(",") : gap(markup), json_incref(calls));
        calls = RULE_SEQUENCE(calls, rule_repeated(next));
    }
    if (markup->listed)
        calls = RULE_SEQUENCE(whole_mark(tokenizer, markup->open), rule_text("["), calls, rule_text("\n]"),
                              whole_mark(tokenizer, markup->close));
    return RULE_SEQUENCE(thinking(parsing, !markup->bare), few_newlines(), calls);
}
