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

/* All that the parser could take for the start of a call inside thinking, after the opening mark. */
static Rule *call_start(const ParserOptions *parsing) {
    if (parsing->calls->style != CALLS_TAGGED) return rule_regex("\\s*[<{\\[]");
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(parsing->tools); i++) {
        const json_t *function = json_object_get(json_array_get(parsing->tools, i), "function");
        json_array_append_new(names, rule_text(json_string_value(json_object_get(function, "name"))));
    }
    return RULE_SEQUENCE(rule_regex("\\s*"), rule_any_of(names));
}

/* The text of thinking. A call's opening mark would end it too, so that is left to the rule that follows. */
static Rule *thought(const ParserOptions *parsing) {
    return rule_text_without(parsing->thinking->close,
                             parsing->calls && parsing->tools ? parsing->calls->open : NULL);
}

/* Where the model chooses whether to call, it may also talk about the mark. A word right after the mark is
 * meant as a tool's name, so it must be one. */
static Rule *thought_with_mentions(const ParserOptions *parsing) {
    Rule *starts = rule_any_of(json_pack("[oo]", rule_regex("\\w"), call_start(parsing)));
    Rule *mention =
        RULE_SEQUENCE(rule_text(parsing->calls->open), rule_not_starting(thought(parsing), starts));
    return RULE_SEQUENCE(thought(parsing), rule_repeated(mention));
}

typedef Rule *Thought(const ParserOptions *parsing);

static bool may_think(const ParserOptions *parsing) {
    return parsing->thinking && parsing->opening != OPENING_ANSWER;
}

/* Thinking's opening mark, or NULL if the prompt has it. */
static Rule *thinking_open(const ParserOptions *parsing) {
    if (parsing->opening == OPENING_THINKING) return NULL;
    return RULE_SEQUENCE(few_newlines(), rule_text(parsing->thinking->open));
}

/* `may_stay_open` lets the rule that follows start without the closing mark. NULL if there is no thinking. */
static Rule *thinking(const ParserOptions *parsing, Thought *text, bool may_stay_open) {
    if (!may_think(parsing)) return NULL;
    Rule *close = rule_text(parsing->thinking->close);
    Rule *rule =
        RULE_SEQUENCE(thinking_open(parsing), text(parsing), may_stay_open ? rule_optional(close) : close);
    return parsing->opening == OPENING_THINKING ? rule : rule_optional(rule);
}

static Rule *in_text_marks(const CallMarkup *markup, Rule *answer) {
    if (!markup || !markup->text_open) return answer;
    return RULE_SEQUENCE(rule_optional(rule_text(markup->text_open)), answer,
                         rule_optional(rule_text(markup->text_close)));
}

Rule *rule_answer_turn(const ParserOptions *parsing, Rule *answer) {
    return RULE_SEQUENCE(thinking(parsing, thought, false), in_text_marks(parsing->calls, answer));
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

static Rule *calling_turn(const Calling *calling, Thought *text) {
    return RULE_SEQUENCE(thinking(calling->parsing, text, !calling->parsing->calls->bare), few_newlines(),
                         calls(calling));
}

Rule *rule_calling_turn(const ParserOptions *parsing, const json_t *named, const Tokenizer *tokenizer) {
    return calling_turn(&(Calling){parsing, named, true, tokenizer}, thought);
}

/* Models put line breaks after their thinking. If only a call could follow those, they would never answer. */
Rule *rule_calls_or_answer_turn(const ParserOptions *parsing, Rule *answer, const Tokenizer *tokenizer) {
    Rule *answering = RULE_SEQUENCE(thinking(parsing, thought_with_mentions, false), few_newlines(),
                                    in_text_marks(parsing->calls, answer));
    return rule_any_of(json_pack(
        "[oo]", calling_turn(&(Calling){parsing, NULL, false, tokenizer}, thought_with_mentions), answering));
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
    return RULE_SEQUENCE(thinking(parsing, thought, false),
                         rule_any_of(json_pack("[oo]", words, RULE_SEQUENCE(before, calls(calling)))));
}

/* All of a free turn up to its first call. */
static Rule *before_calls(const ParserOptions *parsing) {
    Rule *words = rule_text_without(parsing->calls->open, NULL);
    if (!may_think(parsing)) return words;
    Rule *answer = RULE_SEQUENCE(rule_text(parsing->thinking->close), json_incref(words));
    Rule *rule = RULE_SEQUENCE(thinking_open(parsing), thought_with_mentions(parsing), rule_optional(answer));
    if (parsing->opening == OPENING_UNDECIDED) return rule_any_of(json_pack("[oo]", words, rule));
    json_decref(words);
    return rule;
}

Rule *rule_free_turn(const ParserOptions *parsing) {
    Calling calling = {parsing, NULL, false, NULL};
    const CallMarkup *markup = parsing->calls;
    if (markup->bare) return free_turn_with_bare_call(&calling);
    Rule *call = markup->listed ? calls(&calling) : one_call(&calling);
    if (parsing->single_call) return RULE_SEQUENCE(before_calls(parsing), rule_optional(call));
    Rule *words = rule_text_without(markup->open, NULL);
    return RULE_SEQUENCE(before_calls(parsing), rule_repeated(RULE_SEQUENCE(call, words)));
}
