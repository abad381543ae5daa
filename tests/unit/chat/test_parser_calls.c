/* Each family's markup of tool calls, and the mistakes in it that are mended. */
#include "chat/parser_cases.h"

static void calls_need_no_arguments_and_any_spacing_will_do(void **state) {
    (void)state;
    CHECK_CASES(
        GLM_THINKING, ENDED, {"hm</think>" CALL("clock"), "R[hm]clock[{}]"},
        {"hm</think>\n" CALL("clock\n") "\n" CALL(" two words ") "\n", "R[hm]clock[{}]two words[{}]"},
        {"ok</think>" CALL("edit" ARG("path", "a.c") ARG("text", "x")),
         "R[ok]edit[{'path':'a.c','text':'x'}]"},
        {"</think>\nSo.\n" CALL("edit\n<arg_key> path\n</arg_key>\n<arg_value>a</arg_value>\n") "\nDone.",
         "T[So.]edit[{'path':'a'}]T[\nDone.]"});
}

static void forgotten_tags_are_forgiven_but_half_a_value_is_not(void **state) {
    (void)state;
    CHECK_CASES(GLM_ANSWER, ENDED, {"<tool_call>clock", "clock[{}]"},
                {"<tool_call>edit" ARG("path", "a") "\n", "edit[{'path':'a'}]"},
                {CALL("edit<arg_key>path<arg_value>a</arg_value>"), "edit[{'path':'a'}]"},
                {CALL("edit<arg_key>path</arg_key>a</arg_value>"), "edit[{'path':'a'}]"},
                {CALL("edit<arg_key>path</arg_key>" ARG("text", "a")), "edit[{'text':'a'}]"},
                {"<tool_call>edit<arg_key>path</arg_key><arg_value>a", "edit[{'path':'a]..."});
}

static void one_wrong_or_missing_tag_is_mended(void **state) {
    (void)state;
    static const char *const parts[] = {"<tool_call>", "edit",         "<arg_key>",   "path",
                                        "</arg_key>",  "<arg_value>",  "a.c",         "</arg_value>",
                                        "<arg_key>",   "text",         "</arg_key>",  "<arg_value>",
                                        "x y",         "</arg_value>", "</tool_call>"};
    static const char *const slips[] = {"", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"};
    static const char *const sequels[][2] = {{"", ""},
                                             {"\n", ""},
                                             {CALL("clock"), "clock[{}]"},
                                             {CALL("scan" ARG("depth", "1")), "scan[{'depth':1}]"}};
    for (size_t wrong = 1; wrong < COUNT_OF(parts); wrong++) {
        size_t kinds = *parts[wrong] != '<' ? 0 : wrong + 1 == COUNT_OF(parts) ? 1 : COUNT_OF(slips);
        for (size_t i = 0; i < kinds * COUNT_OF(sequels); i++) {
            Buffer output = {0};
            for (size_t at = 0; at < COUNT_OF(parts); at++)
                buffer_puts(&output, at == wrong ? slips[i % kinds] : parts[at]);
            buffer_puts(&output, sequels[i / kinds][0]);
            char *wanted = xasprintf("edit[{'path':'a.c','text':'x y'}]%s", sequels[i / kinds][1]);
            CHECK_CASES(GLM_ANSWER, ENDED, {output.data, wanted});
            free(wanted);
            buffer_free(&output);
        }
    }
    CHECK_CASES(
        GLM_THINKING, ENDED,
        {"</think>" CALL("edit path</arg_key><arg_value>a.c</arg_value>"), "edit[{'path':'a.c'}]"},
        {"hm" CALL("two words\nk</arg_key>\n<arg_value>1</arg_value>\n"), "R[hm]two words[{'k':1}]"},
        {"</think>" CALL("edit\n<arg_key>path</arg_key>\n<arg_value>a.c\n"), "edit[{'path':'a.c'}]"},
        {"</think>" CALL("edit<arg_key>text</arg_key><arg_value>a </tool_call> b\n"),
         "edit[{'text':'a </tool_call> b\\n'}]"},
        {"</think>" CALL("scan<arg_key><arg_key>depth</arg_key></arg_key><arg_value>3"), "scan[{'depth':3}]"},
        {"</think><tool_call>edit" ARG("path", "a") "<tool_call>", "edit[{'path':'a'}]"},
        {"</think><tool_call>clock" CALL("clock</arg_value>"), "clock[{}]clock[{}]"});
    CHECK_CASES(GLM_ANSWER, CUT,
                {CALL("edit<arg_key>path</arg_key><arg_value>a"), "edit[{'path':'a</tool_call>]..."});
}

static void quoted_markup_is_no_slip(void **state) {
    (void)state;
    static const char *const values[] = {"<arg_key>k</arg_key><arg_value>v",
                                         "<arg_key>path</arg_key><arg_value>v",
                                         "a</arg_value>path</arg_key>",
                                         "a</tool_call>" CALL("clock") "b",
                                         CALL("clock") CALL("clock") CALL("clock"),
                                         "a</arg_key>",
                                         "a</tool_call>"};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        char *output = xasprintf(CALL("edit" ARG("path", "a") ARG("text", "%s")), values[i]);
        char *wanted = xasprintf("edit[{'path':'a','text':'%s'}]", values[i]);
        CHECK_CASES(GLM_ANSWER, ENDED, {output, wanted});
        free(output);
        free(wanted);
    }
}

static void a_strict_tool_is_read_as_its_grammar_wrote_it(void **state) {
    (void)state;
    ParserOptions options = GLM_ANSWER;
    json_object_set(json_object_get(json_array_get(options.tools, 2), "function"), "strict", json_true());
    CHECK_CASES(
        options, ENDED,
        {CALL("edit" ARG("path", "a<arg_key>text</arg_key>")), "edit[{'path':'a<arg_key>text</arg_key>'}]"},
        {CALL("editpath</arg_key>"), "T[" CALL("editpath</arg_key>") "]"});
}

#define QWEN_XML(opening) options_for("qwen3", "qwen3_xml", opening)
#define FUNCTION(name, inside) "<function=" name ">\n" inside "</function>"
#define XML_CALL(name, inside) CALL("\n" FUNCTION(name, inside) "\n")
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"

static void qwen_xml(void **state) {
    (void)state;
    CHECK_CASES(
        QWEN_XML(OPENING_THINKING), ENDED,
        {"a\n</think>\n\nSo.\n\n" XML_CALL(
             "edit", PARAMETER("path", "a.c") PARAMETER("text", "\n\tx \n")) "\n" XML_CALL("clock", ""),
         "R[a]T[So.]edit[{'path':'a.c','text':'\\n\\tx \\n'}]clock[{}]"},
        {"a" XML_CALL("clock", ""), "R[a]clock[{}]"},
        {"a" XML_CALL("other", "") "</think>" XML_CALL("other", PARAMETER("k", "1")),
         "R[a" XML_CALL("other", "") "]other[{'k':1}]"},
        {FUNCTION("clock", "") "</think>b", "R[" FUNCTION("clock", "") "]T[b]"});
    CHECK_CASES(
        QWEN_XML(OPENING_ANSWER), ENDED,
        {XML_CALL("scan", PARAMETER("dir", "2024") PARAMETER("depth", "3") PARAMETER("hidden", "True")
                              PARAMETER("note", "None") PARAMETER("globs", "['*.c']")),
         "scan[{'dir':'2024','depth':3,'hidden':true,'note':null,'globs':['*.c']}]"},
        {XML_CALL("scan", PARAMETER("dir", "None") PARAMETER("note", "None yet") PARAMETER("x", "True")),
         "scan[{'dir':'None','note':'None yet','x':'True'}]"},
        {XML_CALL("edit", PARAMETER("path", "") "<parameter=text>x</parameter>"),
         "edit[{'path':'','text':'x'}]"},
        {XML_CALL("edit", PARAMETER("text", "a\n</parameter> b\n</function>\n</tool_call> c\n<parameter=k>")),
         "edit[{'text':'a\\n</parameter> b\\n</function>\\n</tool_call> c\\n<parameter=k>'}]"},
        {XML_CALL("edit", "<parameter=path>\na\n<parameter=text>\nx\n") "\n" XML_CALL("clock", ""),
         "edit[{'path':'a','text':'x'}]clock[{}]"},
        {"So.\n" FUNCTION("clock", "") "\n" FUNCTION("clock", "") "\n</tool_call>\nDone.",
         "T[So.]clock[{}]clock[{}]T[\nDone.]"},
        {"<tool_call><function=edit\n<parameter=path\na\n</parameter>", "edit[{'path':'a'}]"},
        {"A <function=x> and a <tool_call> tag", "T[A <function=x> and a <tool_call> tag]"});
    CHECK_CASES(QWEN_XML(OPENING_ANSWER), CUT, {"a\n<tool_call>\n<func", "T[a]"},
                {"<tool_call>\n<function=ed", ""},
                {"<tool_call>\n<function=edit>\n" PARAMETER("path", "a"), "edit[{'path':'a']..."},
                {"<tool_call>\n<function=edit>\n<parameter=path>\na\n</function>",
                 "edit[{'path':'a\\n</function>]..."});
    CHECK_CASES(QWEN_XML(OPENING_ANSWER), STILL_RUNNING,
                {"<tool_call>\n<function=edit>\n<parameter=text>\na\nb\n", "edit[{'text':'a\\nb"});
}

static void hermes(void **state) {
    (void)state;
    CHECK_CASES(
        options_for("qwen3", "hermes", OPENING_UNDECIDED), ENDED,
        {"<think>\na\n</think>\n\nSo.\n" CALL(
             "\n{'name': 'edit', 'arguments': {'text': ' </tool_call>}'}}\n") "\n" CALL("\n{'name': 'clock', "
                                                                                        "'arguments': {}}\n"),
         "R[a]T[So.]edit[{'text':' </tool_call>}'}]clock[{}]"},
        {CALL("{'arguments': {'name': 1}, 'x': [{}], 'name': 'cl\\u006fck'}"), "clock[{'name':1}]"},
        {CALL("{'name': 'clock'}") CALL("{'name': 'other', 'arguments': null}"), "clock[{}]other[{}]"},
        {CALL("{'name': 'edit', 'arguments': '{\\'a\\': 1}'}"), "edit[{'a': 1}]"},
        {CALL("{'name': 'edit', 'arguments': {'a': 'b\nc'}\n") "d", "edit[{'a':'b\\nc'}]T[d]"},
        {CALL("{'name': 'edit', 'arguments': {'a': b}}") "c", "edit[{'a':b}}]T[c]"},
        {"<tool_call>{'name': 'clock', 'arguments': {}}", "clock[{}]"},
        {CALL("{'name': 3}") CALL("{}") CALL("no"), "T[" CALL("{'name': 3}") CALL("{}") CALL("no") "]"},
        {"<think><tool_call>{'a</think>b", "R[<tool_call>{'a]T[b]"},
        {"<think>a" CALL("{'name': 'clock', 'arguments': {}}"), "R[a]clock[{}]"});
}

static void llama(void **state) {
    (void)state;
    CHECK_CASES(options_for(NULL, "llama3_json", OPENING_ANSWER), ENDED,
                {"{'name': 'edit', 'parameters': {'path': 'a;'}}", "edit[{'path':'a;'}]"},
                {"<|python_tag|>{'type': 'function', 'name': 'clock', 'parameters': {}}; {'name': 'clock'}\n",
                 "clock[{}]clock[{}]"},
                {" {'name': 'Ann', 'parameters': {}}", "T[ {'name': 'Ann', 'parameters': {}}]"},
                {"Use {'name': 'clock'}", "T[Use {'name': 'clock'}]"},
                {"{'name': 'clock'} Done.", "clock[{}]T[ Done.]"});
}

static void cohere(void **state) {
    (void)state;
    CHECK_CASES(options_for("cohere_command3", "cohere_command3", OPENING_UNDECIDED), ENDED,
                {"<|START_THINKING|>Plan.<|END_THINKING|><|START_ACTION|>[\n    {'tool_call_id': '0', "
                 "'tool_name': 'edit', 'parameters': {'path': ']'}},\n"
                 "    {'tool_call_id': '1', 'tool_name': 'clock', 'parameters': {}}\n]<|END_ACTION|>",
                 "R[Plan.]edit[{'path':']'}]clock[{}]"},
                {"<|START_RESPONSE|>Hi <co>you</co><|END_RESPONSE|>", "T[Hi <co>you</co>]"});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_need_no_arguments_and_any_spacing_will_do),
        cmocka_unit_test(forgotten_tags_are_forgiven_but_half_a_value_is_not),
        cmocka_unit_test(one_wrong_or_missing_tag_is_mended),
        cmocka_unit_test(quoted_markup_is_no_slip),
        cmocka_unit_test(a_strict_tool_is_read_as_its_grammar_wrote_it),
        cmocka_unit_test(qwen_xml),
        cmocka_unit_test(hermes),
        cmocka_unit_test(llama),
        cmocka_unit_test(cohere),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
