/* Where reasoning, text and calls start and end, and when each is passed on. */
#include "chat/parser_cases.h"

static void the_prompt_decides_where_the_output_starts(void **state) {
    (void)state;
    CHECK_CASES(GLM_THINKING, ENDED, {"2 and 2</think>4", "R[2 and 2]T[4]"}, {"</think>4", "T[4]"},
                {"<think>again</think>4", "R[again]T[4]"}, {"only thought", "R[only thought]"}, {"", ""},
                {"a</think>b</think><think>c", "R[a]T[b</think><think>c]"});
    CHECK_CASES(GLM_ANSWER, ENDED, {"4", "T[4]"}, {"\n  4\n", "T[  4\n]"});
    CHECK_CASES(options_for("qwen3", NULL, OPENING_UNDECIDED), ENDED,
                {"<think>\na\n\nb\n</think>\n\nc\n\nd", "R[a\n\nb]T[c\n\nd]"},
                {"<think>\n\n</think>\n\nc", "T[c]"}, {"a <think>b</think>", "T[a <think>b</think>]"},
                {"<thin", "T[<thin]"});
    CHECK_CASES(options_for(NULL, NULL, OPENING_ANSWER), ENDED,
                {"\na</think>" CALL("clock"), "T[\na</think>" CALL("clock") "]"});
    CHECK_CASES(options_for(NULL, "glm47", OPENING_ANSWER), ENDED,
                {"a</think>" CALL("clock"), "T[a</think>]clock[{}]"});
}

static void the_opening_is_read_from_the_end_of_the_prompt(void **state) {
    (void)state;
    static const struct {
        const char *parser, *prompt, *continued;
        Opening opening;
    } cases[] = {
        {"glm45", "<|assistant|><think>", NULL, OPENING_THINKING},
        {"glm45", "<|assistant|></think>", NULL, OPENING_ANSWER},
        {"glm45", "<|user|>what is <think><|assistant|>", NULL, OPENING_UNDECIDED},
        {"qwen3", "assistant\n<think>\n", NULL, OPENING_THINKING},
        {"qwen3", "assistant\n<think>\n\n</think>\n\n", NULL, OPENING_ANSWER},
        {"deepseek_r1", "Assistant:", NULL, OPENING_THINKING},
        {"deepseek_r1", "Assistant:One,", "One,", OPENING_ANSWER},
        {"glm45", "</think><think>So", "<think>So", OPENING_THINKING},
        {"glm45", "</think>Write <think>", "Write <think>", OPENING_ANSWER},
        {"glm45", "", NULL, OPENING_UNDECIDED},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Error error;
        const ThinkingMarkup *thinking = thinking_markup_find(cases[i].parser, &error);
        if (parser_opening(thinking, cases[i].prompt, strlen(cases[i].prompt), cases[i].continued) !=
            cases[i].opening)
            fail_msg("%s", cases[i].prompt);
    }
}

static void text_that_only_looks_like_a_tag_is_kept(void **state) {
    (void)state;
    CHECK_CASES(
        GLM_THINKING, ENDED,
        {"x</think>if a < b " CALL("clock") CALL("clock"), "R[x]T[if a < b ]clock[{}]clock[{}]"},
        {"</think>see <tool_", "T[see <tool_]"}, {"a <</thi</think>b", "R[a <</thi]T[b]"},
        {"a <tool_call> tag opens it</think>b", "R[a <tool_call> tag opens it]T[b]"},
        {"</think>a\n<tool_call> tag opens it</tool_call>", "T[a\n<tool_call> tag opens it</tool_call>]"},
        {"</think>" CALL("...") CALL("") "<tool_call>", "T[" CALL("...") CALL("") "<tool_call>]"},
        {"</think><tool_call>" CALL("clock"), "T[<tool_call>]clock[{}]"});
}

static void a_declared_tool_ends_the_thinking(void **state) {
    (void)state;
    CHECK_CASES(GLM_THINKING, ENDED, {"need the time" CALL("clock"), "R[need the time]clock[{}]"},
                {"a" CALL("clock") "</think>b", "R[a]clock[{}]T[b]"},
                {"a" CALL("other") "</think>" CALL("other"), "R[a" CALL("other") "]other[{}]"},
                {"<tool_call>clock</think>b", "R[<tool_call>clock]T[b]"},
                {"<tool_call>clock is one", "R[<tool_call>clock is one]"});
}

static void a_cut_call_is_never_made_whole(void **state) {
    (void)state;
    CHECK_CASES(GLM_ANSWER, CUT, {"a<tool_call>ed", "T[a]"}, {"<tool_call>clock", ""},
                {"<tool_call>x y", "T[<tool_call>x y]"},
                {"<tool_call>edit" ARG("path", "a"), "edit[{'path':'a']..."},
                {"<tool_call>scan<arg_key>globs</arg_key><arg_value>[1, ", "scan[{'globs':[1,]..."},
                {CALL("clock"), "clock[{}]"});
    CHECK_CASES(options_for(NULL, "hermes", OPENING_ANSWER), CUT, {"a\n<tool_call>\n{'name': 'ed", "T[a]"},
                {"<tool_call>{'name': 'edit', 'arguments': {'a': 'b", "edit[{'a':'b]..."});
}

static void output_is_passed_on_as_soon_as_it_is_certain(void **state) {
    (void)state;
    CHECK_CASES(GLM_THINKING, STILL_RUNNING, {"a b ", "R[a b "}, {"a</think>b <", "R[a]T[b "},
                {"</think><tool_call>clock", ""}, {"a <tool_call> tag opens", "R[a <tool_call> tag opens"},
                {"</think><tool_call>edit<arg_key>text</arg_key><arg_value>a\n ", "edit[{'text':'a\\n "},
                {"</think><tool_call>scan<arg_key>note</arg_key><arg_value>no", "scan[{'note':'no"},
                {"</think><tool_call>scan<arg_key>note</arg_key><arg_value>[1", "scan[{'note':'[1"});
    CHECK_CASES(options_for(NULL, "llama3_json", OPENING_ANSWER), STILL_RUNNING, {"{'age': 4", "T[{'age': 4"},
                {"{'name': 'edit', 'parameters': {'a': [1, 'b", "edit[{'a':[1,'b"});
}

static void no_mark_counts_inside_an_answer_that_a_grammar_shapes(void **state) {
    (void)state;
    ParserOptions options = GLM_THINKING;
    options.formatted = true;
    CHECK_CASES(options, ENDED,
                {"a</think>{'b': '" CALL("clock") "</think>'}", "R[a]T[{'b': '" CALL("clock") "</think>'}]"},
                {"a</think>\n" CALL("clock") CALL("clock"), "R[a]clock[{}]clock[{}]"});
    options = options_for("cohere_command3", "cohere_command3", OPENING_UNDECIDED);
    options.formatted = true;
    CHECK_CASES(options, ENDED,
                {"<|START_RESPONSE|>['<|END_RESPONSE|>']<|END_RESPONSE|>", "T[['<|END_RESPONSE|>']]"});
}

static void a_request_can_leave_parts_out(void **state) {
    (void)state;
    ParserOptions options = GLM_THINKING;
    options.single_call = options.drop_reasoning = true;
    CHECK_CASES(options, ENDED, {"a</think>b" CALL("clock") CALL("edit" ARG("path", "a")), "T[b]clock[{}]"});
    options = GLM_ANSWER;
    options.continues = true;
    CHECK_CASES(options, ENDED, {"\nthree", "T[\nthree]"});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_prompt_decides_where_the_output_starts),
        cmocka_unit_test(the_opening_is_read_from_the_end_of_the_prompt),
        cmocka_unit_test(text_that_only_looks_like_a_tag_is_kept),
        cmocka_unit_test(a_declared_tool_ends_the_thinking),
        cmocka_unit_test(a_cut_call_is_never_made_whole),
        cmocka_unit_test(output_is_passed_on_as_soon_as_it_is_certain),
        cmocka_unit_test(no_mark_counts_inside_an_answer_that_a_grammar_shapes),
        cmocka_unit_test(a_request_can_leave_parts_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
