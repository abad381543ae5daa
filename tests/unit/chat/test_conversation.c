#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "base/memory.h"
#include "chat/conversation.h"
#include "support/quoted_json.h"

#include <cmocka.h>

static bool read_request(Conversation *conversation, const json_t *request, Error *error) {
    return conversation_read(conversation, json_object_get(request, "messages"),
                             json_object_get(request, "tools"), json_object_get(request, "documents"), error);
}

#define MESSAGE(fields) "{'messages': [{'role': 'user'}, {" fields "}]}"
#define CALL(fields) MESSAGE("'role': 'assistant', 'tool_calls': [{" fields "}]")
#define WITH(fields) "{'messages': [{'role': 'user'}], " fields "}"

static void a_refusal_starts_with_the_path(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{}", "messages: "},
        {"{'messages': []}", "messages: "},
        {"{'messages': ['hi']}", "messages[0]: "},
        {MESSAGE("'content': 'a'"), "messages[1].role: "},
        {MESSAGE("'role': 'user', 'content': 1"), "messages[1].content: "},
        {MESSAGE("'role': 'user', 'content': ['a', 1]"), "messages[1].content[1]: "},
        {MESSAGE("'role': 'user', 'content': [{'text': 'a'}]"), "messages[1].content[0].type: "},
        {MESSAGE("'role': 'user', 'content': [{'type': 'image_url'}]"),
         "messages[1].content[0].type: only text"},
        {MESSAGE("'role': 'user', 'content': [{'type': 'text'}]"), "messages[1].content[0].text: "},
        {MESSAGE("'role': 'user', 'name': 1"), "messages[1].name: "},
        {MESSAGE("'role': 'tool', 'tool_call_id': 1"), "messages[1].tool_call_id: "},
        {MESSAGE("'role': 'assistant', 'reasoning': {}"), "messages[1].reasoning: "},
        {MESSAGE("'role': 'assistant', 'tool_calls': {}"), "messages[1].tool_calls: "},
        {CALL("'type': 'other'"), "messages[1].tool_calls[0].type: "},
        {CALL("'type': 'custom'"), "messages[1].tool_calls[0].custom: "},
        {MESSAGE("'role': 'user', 'tool_calls': [{}]"), "messages[1].tool_calls: "},
        {MESSAGE("'role': 'system', 'tools': [{}]"), "messages[1].tools: "},
        {MESSAGE("'role': 'tool', 'is_error': 1"), "messages[1].is_error: "},
        {MESSAGE("'role': 'assistant', 'function_call': {}"), "messages[1].function_call.name: "},
        {CALL("'id': 'a'"), "messages[1].tool_calls[0].function: "},
        {CALL("'function': {}"), "messages[1].tool_calls[0].function.name: "},
        {WITH("'tools': {}"), "tools: "},
        {WITH("'tools': [{'function': {}}]"), "tools[0].function.name: "},
        {WITH("'tools': [{'function': {'name': 'f', 'parameters': []}}]"), "tools[0].function.parameters: "},
        {WITH("'documents': ['a']"), "documents[0]: "},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        json_t *request = parse_quoted(cases[i][0]);
        Conversation conversation;
        Error error = {"accepted"};
        if (read_request(&conversation, request, &error) ||
            strstr(error.message, cases[i][1]) != error.message)
            fail_msg("%s: %s", cases[i][0], error.message);
        json_decref(request);
    }
}

static void each_thing_gets_one_spelling_and_the_request_is_untouched(void **state) {
    (void)state;
    const char *text = "{'tools': [], 'documents': null, 'messages': [{'role': 'assistant', 'name': null, "
                       "'reasoning_content': 'r',"
                       "'content': [{'type': 'refusal', 'refusal': 'no'}, {'type': 'text', 'text': null}],"
                       "'tool_calls': [{'index': 0, 'function': {'name': 'f', 'arguments': 'null'}}]}]}";
    json_t *request = parse_quoted(text), *original = parse_quoted(text);
    json_t *wanted =
        parse_quoted("[{'role': 'assistant', 'content': [{'type': 'text', 'text': 'no'}], 'reasoning': 'r',"
                     "'reasoning_content': 'r', 'thinking': 'r',"
                     "'tool_calls': [{'type': 'function', 'function': {'name': 'f', 'arguments': {}}}]}]");
    Conversation conversation;
    Error error;
    assert_true(read_request(&conversation, request, &error));
    assert_true(json_equal(request, original));
    json_decref(request);
    assert_true(json_equal(conversation.messages, wanted));
    assert_true(!conversation.tools && !conversation.documents);
    conversation_free(&conversation);
    json_decref(original);
    json_decref(wanted);
}

static void past_arguments_always_become_an_object(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {" ", "{}"},
        {"{", "{}"},
        {"{\"a\": 1, \"b", "{'a': 1}"},
        {"{\"a\": 1, \"b\": tr", "{'a': 1}"},
        {"{\"a\": [1, {\"b\": \"x\ny\\u00", "{'a': [1, {'b': 'x\\ny'}]}"},
        {"\"{\\\"a\\\": 1}\"", "{'a': 1}"},
        {"[1]", "{'arguments': '[1]'}"},
        {"{}{}", "{'arguments': '{}{}'}"},
        {"ls -l", "{'arguments': 'ls -l'}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        json_t *messages = json_pack("[{ss s[{s{ss ss}}]}]", "role", "assistant", "tool_calls", "function",
                                     "name", "f", "arguments", cases[i][0]);
        json_t *wanted = parse_quoted(cases[i][1]), *found;
        Conversation conversation;
        Error error;
        assert_true(conversation_read(&conversation, messages, NULL, NULL, &error));
        assert_int_equal(json_unpack(conversation.messages, "[{s[{s{so}}]}]", "tool_calls", "function",
                                     "arguments", &found),
                         0);
        if (!json_equal(found, wanted)) fail_msg("%s", cases[i][0]);
        conversation_free(&conversation);
        json_decref(messages);
        json_decref(wanted);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refusal_starts_with_the_path),
        cmocka_unit_test(past_arguments_always_become_an_object),
        cmocka_unit_test(each_thing_gets_one_spelling_and_the_request_is_untouched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
