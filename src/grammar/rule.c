#include "grammar/rule.h"

#include <stdlib.h>
#include <string.h>

static Rule *rule_of(const char *type, const char *key, json_t *value) {
    Rule *rule = json_pack("{ss so}", "type", type, key, value);
    CHECK(rule);
    return rule;
}

Rule *rule_text(const char *text) { return rule_bytes(text, strlen(text)); }

Rule *rule_bytes(const char *text, size_t size) {
    return rule_of("const_string", "value", json_stringn_nocheck(text, size));
}

Rule *rule_token(int32_t id) { return rule_of("token", "token", json_integer(id)); }

Rule *rule_regex(const char *pattern) { return rule_of("regex", "pattern", json_string_nocheck(pattern)); }

Rule *rule_grammar(const char *source) {
    Rule *rule = rule_of("grammar", "grammar", json_string_nocheck(source));
    if (!strstr(source, "::=")) json_object_set_new(rule, "syntax", json_string("lark"));
    return rule;
}

Rule *rule_json(const json_t *schema, Spacing spacing) {
    Rule *rule = rule_of("json_schema", "json_schema", json_incref((json_t *)schema));
    json_object_set_new(rule, "max_whitespace_cnt", json_integer(spacing.most));
    if (spacing.pattern)
        json_object_set_new(rule, "whitespace_pattern", json_string_nocheck(spacing.pattern));
    return rule;
}

Rule *rule_of_client(Rule *format) { return rule_of("client", "content", format); }

Rule *rule_arguments(const json_t *schema, const CallMarkup *markup, const char *tool) {
    static const char *const styles[] = {
        [CALLS_TAGGED] = "glm_xml", [CALLS_XML] = "qwen_xml", [CALLS_JSON] = "json"};
    Rule *rule = rule_json(schema, (Spacing){JSON_SPACES, NULL});
    json_object_set_new(rule, "style", json_string(styles[markup->style]));
    json_object_set_new(rule, "gap", json_string(markup->gap));
    json_object_set_new(rule, "tool", json_string_nocheck(tool));
    return rule;
}

static json_t *written(const Rule *rule) {
    char *text = rule_write(json_incref((Rule *)rule));
    json_t *string = json_string_nocheck(text);
    free(text);
    return string;
}

Rule *rule_deferred(Rule *rule, const Rule *fallback, const char *tool) {
    Rule *deferred = rule_of("deferred", "text", written(rule));
    json_object_set_new(deferred, "fallback", written(fallback));
    json_object_set_new(deferred, "tool", json_string_nocheck(tool));
    json_decref(rule);
    return deferred;
}

Rule *rule_not_starting(Rule *text, Rule *start) {
    json_object_set_new(text, "not_starting", start);
    return text;
}

Rule *rule_text_without(const char *mark, const char *other) {
    return rule_of("any_text", "excludes", json_pack("[ss*]", mark, other));
}

Rule *rule_sequence(json_t *rules) { return rule_of("sequence", "elements", rules); }
Rule *rule_any_of(json_t *rules) { return rule_of("or", "elements", rules); }
Rule *rule_optional(Rule *rule) { return rule_of("optional", "content", rule); }
Rule *rule_repeated(Rule *rule) { return rule_of("star", "content", rule); }

Rule *rule_list(Rule *rule, const char *separator) {
    Rule *list = rule_of("tags_with_separator", "tags", json_pack("[o]", rule));
    json_object_set_new(list, "separator", json_string(separator));
    json_object_set_new(list, "at_least_one", json_true());
    return list;
}

Rule *rule_sequence_of(Rule *const *rules, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        if (rules[i]) json_array_append_new(list, rules[i]);
    return rule_sequence(list);
}

static bool is_deeper(json_t *value, int depth) {
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) {
        if (!depth || is_deeper(member, depth - 1)) return true;
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!depth || is_deeper(json_array_get(value, i), depth - 1)) return true;
    return false;
}

bool rule_check(const Rule *rule, Error *error) {
    if (is_deeper((Rule *)rule, MAX_RULE_DEPTH))
        return error_set(error, "its grammar is nested more than %d levels deep", MAX_RULE_DEPTH);
    char *text = rule_write(json_incref((Rule *)rule));
    size_t size = strlen(text);
    free(text);
    return size <= MAX_RULE_BYTES ||
           error_set(error, "its grammar takes %zu bytes; expected at most %d", size, MAX_RULE_BYTES);
}

char *rule_write(Rule *rule) {
    Buffer text = {0};
    json_write_value(&(JsonWriter){.out = &text}, NULL, rule);
    json_decref(rule);
    return buffer_take(&text);
}
