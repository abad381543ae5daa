#include "chat/trusted.h"

#include <string.h>

#include "base/memory.h"
#include "chat/conversation.h"
#include "chat/markup.h"

void trusted_add_all(TrustedList *list, const json_t *value, Trust trust) {
    if (json_is_string(value)) {
        RESERVE(list->strings, list->capacity, list->count + 1);
        list->strings[list->count++] = (TrustedString){value, trust};
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        trusted_add_all(list, json_array_get(value, i), trust);
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)value, key, member) trusted_add_all(list, member, trust);
}

/* Templates make tokens of roles, as in '<|' + role + '|>'. A role that is a plain word holds none itself. */
static bool is_word(const json_t *role) {
    return strspn(json_string_value(role), "abcdefghijklmnopqrstuvwxyz_") == json_string_length(role);
}

/* Qwen's clients may send results as a user's message, which its templates know by these tags around it. */
static bool is_wrapped_result(const json_t *content) {
    if (json_array_size(content) == 1) content = json_object_get(json_array_get(content, 0), "text");
    const char *text = json_string_value(content);
    size_t size = json_string_length(content), tail = strlen(RESULT_CLOSE);
    return size > tail && strncmp(text, RESULT_OPEN, strlen(RESULT_OPEN)) == 0 &&
           strcmp(text + size - tail, RESULT_CLOSE) == 0;
}

void trusted_add_messages(TrustedList *list, const json_t *messages) {
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        const json_t *role = json_object_get(message, "role"), *content = json_object_get(message, "content");
        if (is_word(role)) trusted_add_all(list, role, TRUST_FULL);
        if (message_has_role(message, "assistant")) trusted_add_all(list, content, TRUST_SOME);
        if (message_has_role(message, "user") && is_wrapped_result(content))
            trusted_add_all(list, content, TRUST_MORE);
    }
}
