#include "grammar/rule.h"

#include <string.h>

#include "grammar/schema.h"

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

/* xgrammar wants the line breaks of a character class escaped. */
Rule *rule_regex(const char *pattern) {
    Buffer text = {0};
    for (bool escaped = false; *pattern; pattern++) {
        if (*pattern == '\n' || *pattern == '\r')
            buffer_printf(&text, "%s%c", escaped ? "" : "\\", *pattern == '\n' ? 'n' : 'r');
        else
            buffer_putc(&text, *pattern);
        escaped = !escaped && *pattern == '\\';
    }
    Rule *rule = rule_of("regex", "pattern", json_string_nocheck(buffer_text(&text)));
    buffer_free(&text);
    return rule;
}

Rule *rule_grammar(const char *source) {
    Rule *rule = rule_of("grammar", "grammar", json_string_nocheck(source));
    if (!strstr(source, "::=")) json_object_set_new(rule, "syntax", json_string("lark"));
    return rule;
}

Rule *rule_json(const json_t *schema, int spaces) {
    Rule *rule = rule_of("json_schema", "json_schema", schema_loosened(schema));
    json_object_set_new(rule, "max_whitespace_cnt", json_integer(spaces));
    return rule;
}

Rule *rule_text_without(const char *mark, const char *other) {
    return rule_of("any_text", "excludes", json_pack("[ss*]", mark, other));
}

Rule *rule_sequence(json_t *rules) { return rule_of("sequence", "elements", rules); }
Rule *rule_any_of(json_t *rules) { return rule_of("or", "elements", rules); }
Rule *rule_optional(Rule *rule) { return rule_of("optional", "content", rule); }
Rule *rule_repeated(Rule *rule) { return rule_of("star", "content", rule); }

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

char *rule_write(Rule *rule, Error *error) {
    if (is_deeper(rule, MAX_RULE_DEPTH)) {
        error_format(error, "its grammar is nested more than %d levels deep", MAX_RULE_DEPTH);
        json_decref(rule);
        return NULL;
    }
    json_t *tag = rule_of("structural_tag", "format", rule);
    Buffer text = {0};
    json_write_value(&(JsonWriter){.out = &text}, NULL, tag);
    json_decref(tag);
    if (text.size <= MAX_RULE_BYTES) return buffer_take(&text);
    error_format(error, "its grammar takes %zu bytes; expected at most %d", text.size, MAX_RULE_BYTES);
    buffer_free(&text);
    return NULL;
}
