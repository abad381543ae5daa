#include "chat/results.h"

#include "chat/conversation.h"

static json_t *find(const json_t *by_id, const json_t *id) {
    return json_is_string(id) ? json_object_getn(by_id, json_string_value(id), json_string_length(id)) : NULL;
}

/* False if the id is missing or taken. */
static bool enter(json_t *by_id, const json_t *id, json_t *value) {
    return json_is_string(id) && !find(by_id, id) &&
           json_object_setn_nocheck(by_id, json_string_value(id), json_string_length(id), value) == 0;
}

void results_order(json_t *messages, size_t caller) {
    const json_t *calls = json_object_get(json_array_get(messages, caller), "tool_calls");
    if (json_array_size(calls) < 2) return;
    json_t *results = json_object(), *called = json_object();
    bool matches = true;
    size_t end = caller + 1;
    for (json_t *message;
         (message = json_array_get(messages, end)) && !message_has_role(message, "assistant"); end++)
        if (message_has_role(message, "tool"))
            matches &= enter(results, json_object_get(message, "tool_call_id"), message);
    matches &= json_object_size(results) == json_array_size(calls);
    for (size_t i = 0; matches && i < json_array_size(calls); i++) {
        const json_t *id = json_object_get(json_array_get(calls, i), "id");
        matches = find(results, id) && enter(called, id, json_null());
    }
    for (size_t at = caller + 1, next = 0; matches && at < end; at++)
        if (message_has_role(json_array_get(messages, at), "tool"))
            json_array_set(messages, at, find(results, json_object_get(json_array_get(calls, next++), "id")));
    json_decref(results);
    json_decref(called);
}

/* Replaces an item of a list by a copy with one member set, whose reference it takes. */
static void set_in_copy(json_t *list, size_t index, const char *key, json_t *value) {
    json_t *copy = json_copy(json_array_get(list, index));
    json_object_set_new(copy, key, value);
    json_array_set_new(list, index, copy);
}

static json_t *unique_calls(json_t *given, size_t caller, json_t *used) {
    json_t *calls = json_copy(given);
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!enter(used, json_object_get(json_array_get(calls, i), "id"), json_null()))
            set_in_copy(calls, i, "id", json_sprintf("message_%zu_call_%zu", caller, i));
    return calls;
}

void results_make_ids_unique(json_t *messages) {
    json_t *call_ids = json_object(), *result_ids = json_object(), *given = NULL;
    const json_t *calls = NULL;
    for (size_t at = 0, place = 0; at < json_array_size(messages); at++) {
        const json_t *message = json_array_get(messages, at);
        if (json_object_get(message, "tool_calls")) {
            json_decref(given);
            given = json_incref(json_object_get(message, "tool_calls"));
            set_in_copy(messages, at, "tool_calls", unique_calls(given, at, call_ids));
            calls = json_object_get(json_array_get(messages, at), "tool_calls");
            place = 0;
        } else if (message_has_role(message, "tool")) {
            json_t *id = json_object_get(message, "tool_call_id");
            const json_t *called = json_object_get(json_array_get(given, place), "id");
            if (place < json_array_size(calls) && (!id || !called || json_equal(id, called)))
                id = json_object_get(json_array_get(calls, place), "id");
            bool is_new = enter(result_ids, id, json_null());
            set_in_copy(messages, at, "tool_call_id",
                        is_new ? json_incref(id) : json_sprintf("message_%zu", at));
            place++;
        }
    }
    json_decref(given);
    json_decref(call_ids);
    json_decref(result_ids);
}
