#include "grammar/schema/reading.h"

#include <string.h>

#include "base/log.h"
#include "grammar/syntax/regex.h"

/* About what jansson takes for a small value and its place in a container. */
enum { JSON_BYTES = 160, MAX_LOGGED = 16 };

static size_t estimate_bytes(const json_t *value) {
    return JSON_BYTES * (1 + json_object_size(value)) + 2 * sizeof(json_t *) * json_array_size(value);
}

json_t *reading_keep(Reading *reading, json_t *value) {
    terms_charge(reading->terms, 2 * estimate_bytes(value));
    json_array_append_new(reading->kept, value);
    return value;
}

static int compare_addresses(const void *a, const void *b) { return memcmp(a, b, sizeof(uintptr_t)); }

/* The order of a list does not count, or a recursive schema would be translated once for each. */
static Buffer spell_key(MemoKey key) {
    Buffer text = {0};
    size_t count = key.listed ? json_array_size(key.key) : 1;
    for (size_t i = 0; i < count; i++) {
        uintptr_t address = (uintptr_t)(key.listed ? json_array_get(key.key, i) : key.key);
        buffer_append(&text, &address, sizeof address);
    }
    buffer_putc(&text, key.kind);
    qsort(text.data, count, sizeof(uintptr_t), compare_addresses);
    return text;
}

json_t *memo_find(Reading *reading, MemoKey key) {
    Buffer text = spell_key(key);
    terms_spend(reading->terms, text.size);
    json_t *value = json_object_getn(reading->memo, text.data, text.size);
    buffer_free(&text);
    return value;
}

json_t *memo_add(Reading *reading, MemoKey key, json_t *value) {
    Buffer text = spell_key(key);
    terms_charge(reading->terms, text.size + estimate_bytes(value));
    json_object_setn_new_nocheck(reading->memo, text.data, text.size, value);
    buffer_free(&text);
    return value;
}

/* A part of the memo whose keys are texts. */
static json_t *memo_table(Reading *reading, char kind) {
    MemoKey key = {kind, NULL, false};
    json_t *table = memo_find(reading, key);
    return table ? table : memo_add(reading, key, json_object());
}

void reading_pass_over(Reading *reading, const char *keyword, const char *reason) {
    const char *tool = reading->options->tool;
    if (!tool) {
        terms_fail(reading->terms, "the schema's `%s` cannot be enforced: %s", keyword, reason);
        return;
    }
    json_t *logged = memo_table(reading, 'l');
    if (terms_failed(reading->terms) || json_object_get(logged, keyword) ||
        json_object_size(logged) == MAX_LOGGED)
        return;
    json_object_set_new(logged, keyword, json_true());
    log_warning("Tool '%.100s': `%s` is passed over, since it cannot be enforced: %s", tool, keyword, reason);
}

Term reading_pattern(Reading *reading, const char *pattern, Spelling spelling) {
    json_t *table = memo_table(reading, (char)('0' + spelling));
    const json_t *known = json_object_get(table, pattern);
    if (known) return (Term)json_integer_value(known);
    Term term;
    Error error;
    (void)regex_compile(reading->terms, pattern, strlen(pattern), (RegexOptions){spelling, .search = true},
                        &term, &error);
    json_object_set_new_nocheck(table, pattern, json_integer(term));
    return term;
}

/* The node is its own clean form. `not`, `oneOf` and `if` differ in their first letters. */
const json_t *reading_negation(Reading *reading, const char *name, const json_t *schema) {
    if (json_is_boolean(schema)) return json_boolean(json_is_false(schema));
    MemoKey key = {*name, schema, false};
    json_t *node = memo_find(reading, key);
    if (node) return node;
    node = memo_add(reading, key, json_pack("{sO ss}", "not", schema, "origin", name));
    return memo_add(reading, (MemoKey){'c', node, false}, json_incref(node));
}
