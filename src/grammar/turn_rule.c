#include "grammar/turn_rule.h"

#include "chat/conversation.h"

static Rule *few_newlines(void) { return rule_regex("\n{0,2}"); }

static Rule *gap(const CallMarkup *markup) { return *markup->gap ? rule_text(markup->gap) : NULL; }

/* A model that is made to write a mark would often rather spell it in pieces, which it was never taught.
 * Without a tokenizer, any spelling will do. */
static Rule *whole_mark(const Tokenizer *tokenizer, const char *mark) {
    int32_t id = tokenizer ? tokenizer_find(tokenizer, mark) : NO_TOKEN;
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

static Rule *in_text_marks(const CallMarkup *markup, Rule *answer) {
    if (!markup || !markup->text_open) return answer;
    return RULE_SEQUENCE(rule_optional(rule_text(markup->text_open)), answer,
                         rule_optional(rule_text(markup->text_close)));
}

Rule *rule_answer_turn(const ParserOptions *parsing, Rule *answer) {
    return RULE_SEQUENCE(thinking(parsing, false), in_text_marks(parsing->calls, answer));
}

/* What a call is made of. */
typedef struct {
    const ParserOptions *parsing;
    const json_t *named;        /* the only tool, or NULL */
    bool all_strict;            /* otherwise only the tools that say so keep to their schemas */
    const Tokenizer *tokenizer; /* for whole_mark */
} Calling;

/* From the arguments to the end of what depends on the tool, which is never empty. */
static Rule *arguments(const Calling *calling, const json_t *schema, const char *tool) {
    const CallMarkup *markup = calling->parsing->calls;
    Rule *end = markup->style == CALLS_JSON  ? rule_text("}")
                : markup->style == CALLS_XML ? rule_text(XML_NAME_CLOSE)
                                             : whole_mark(calling->tokenizer, markup->close);
    return RULE_SEQUENCE(rule_arguments(schema, markup, tool), end);
}

static Rule *tool_name(const CallMarkup *markup, const json_t *name) {
    Buffer text = {0};
    if (markup->style == CALLS_JSON) {
        json_write_value(&(JsonWriter){.out = &text}, NULL, name);
        buffer_printf(&text, ", \"%s\": ", markup->arguments_key);
    } else {
        buffer_printf(&text, "%s%s%s", json_string_value(name), markup->style == CALLS_XML ? ">" : "",
                      markup->gap);
    }
    Rule *rule = rule_bytes(text.data, text.size);
    buffer_free(&text);
    return rule;
}

/* A tool without a schema takes no arguments. */
static Rule *any_tool(const Calling *calling) {
    const ParserOptions *parsing = calling->parsing;
    json_t *none = json_pack("{s{}}", "properties"), *strict = json_array(), *lax = json_array();
    Rule *anything = arguments(calling, json_true(), "");
    for (size_t i = 0; i < json_array_size(parsing->tools); i++) {
        const json_t *tool = json_array_get(parsing->tools, i), *function = json_object_get(tool, "function");
        if (calling->named && tool != calling->named) continue;
        const json_t *name = json_object_get(function, "name"),
                     *schema = json_object_get(function, "parameters");
        Rule *head = tool_name(parsing->calls, name);
        if (!calling->all_strict && !tool_is_strict(function)) {
            json_array_append_new(lax, head);
            continue;
        }
        Rule *own = arguments(calling, json_object_size(schema) ? schema : none, json_string_value(name));
        json_array_append_new(strict,
                              RULE_SEQUENCE(head, rule_deferred(own, anything, json_string_value(name))));
    }
    if (json_array_size(lax))
        json_array_append_new(strict, RULE_SEQUENCE(rule_any_of(json_incref(lax)),
                                                    rule_deferred(json_incref(anything), anything, "")));
    json_decref(anything);
    json_decref(lax);
    json_decref(none);
    return rule_any_of(strict);
}

static Rule *one_call(const Calling *calling) {
    const CallMarkup *markup = calling->parsing->calls;
    Rule *tool = any_tool(calling);
    if (markup->style == CALLS_TAGGED)
        return RULE_SEQUENCE(whole_mark(calling->tokenizer, markup->open), tool);
    if (markup->style == CALLS_XML) {
        tool = RULE_SEQUENCE(rule_text(XML_NAME_OPEN), tool);
    } else {
        Rule *id = markup->listed ? rule_regex("\"tool_call_id\": \"[0-9]{1,4}\", ") : NULL;
        tool = RULE_SEQUENCE(rule_text("{"), id, rule_text("\""), rule_text(markup->name_key),
                             rule_text("\": "), tool);
    }
    if (markup->listed) return RULE_SEQUENCE(rule_text("\n    "), tool);
    if (markup->bare) return tool;
    return RULE_SEQUENCE(whole_mark(calling->tokenizer, markup->open), gap(markup), tool, gap(markup),
                         whole_mark(calling->tokenizer, markup->close));
}

static Rule *calls(const Calling *calling) {
    const CallMarkup *markup = calling->parsing->calls;
    Rule *rule = one_call(calling);
    if (!calling->named && !calling->parsing->single_call && !markup->bare)
        rule = rule_list(rule, markup->listed ? "," : markup->gap);
    if (!markup->listed) return rule;
    return RULE_SEQUENCE(whole_mark(calling->tokenizer, markup->open), rule_text("["), rule, rule_text("\n]"),
                         whole_mark(calling->tokenizer, markup->close));
}

static Rule *calling_turn(const Calling *calling) {
    return RULE_SEQUENCE(thinking(calling->parsing, !calling->parsing->calls->bare), few_newlines(),
                         calls(calling));
}

Rule *rule_calling_turn(const ParserOptions *parsing, const json_t *named, const Tokenizer *tokenizer) {
    return calling_turn(&(Calling){parsing, named, true, tokenizer});
}

/* Models put line breaks after their thinking. If only a call could follow those, they would never answer. */
Rule *rule_calls_or_answer_turn(const ParserOptions *parsing, Rule *answer, const Tokenizer *tokenizer) {
    Rule *answering =
        RULE_SEQUENCE(thinking(parsing, false), few_newlines(), in_text_marks(parsing->calls, answer));
    return rule_any_of(
        json_pack("[oo]", calling_turn(&(Calling){parsing, NULL, false, tokenizer}), answering));
}

/* A call without a mark is an object that starts the answer, and it ends the turn. */
static Rule *free_turn_with_bare_call(const Calling *calling) {
    const ParserOptions *parsing = calling->parsing;
    const char *open = parsing->calls->open;
    json_t *starts = json_pack("[o]", rule_regex("\\s*\\{\\s*\"(name|type|parameters|arguments)\""));
    if (parsing->thinking && parsing->opening == OPENING_UNDECIDED)
        json_array_append_new(starts, RULE_SEQUENCE(rule_regex("\\s*"), rule_text(parsing->thinking->open)));
    Rule *words = rule_not_starting(rule_text_without(open, NULL), rule_any_of(starts));
    Rule *before =
        rule_any_of(json_pack("[oo]", few_newlines(), RULE_SEQUENCE(json_incref(words), rule_text(open))));
    return RULE_SEQUENCE(thinking(parsing, false),
                         rule_any_of(json_pack("[oo]", words, RULE_SEQUENCE(before, calls(calling)))));
}

Rule *rule_free_turn(const ParserOptions *parsing) {
    Calling calling = {parsing, NULL, false, NULL};
    const CallMarkup *markup = parsing->calls;
    if (markup->bare) return free_turn_with_bare_call(&calling);
    Rule *words = rule_text_without(markup->open, NULL);
    Rule *call = markup->listed ? calls(&calling) : one_call(&calling);
    if (parsing->single_call) return RULE_SEQUENCE(words, rule_optional(call));
    return RULE_SEQUENCE(json_incref(words), rule_repeated(RULE_SEQUENCE(call, words)));
}
