/* What holds for any output: how it is cut does not matter, and its time is linear. */
#include "base/mix.h"
#include "chat/parser_cases.h"

/* Half the outputs start with a call's head, since chance would seldom get that far. */
static char *random_output(uint64_t *seed, const char *head) {
    static const char *const words[] = {"<think>",
                                        "</think>",
                                        "<tool_call>",
                                        "</tool_call>",
                                        "<arg_key>",
                                        "</arg_key>",
                                        "<arg_value>",
                                        "</arg_value>",
                                        "</arg_key><arg_value>",
                                        "</arg_value><arg_key>",
                                        "<|python_tag|>",
                                        "<|START_ACTION|>",
                                        "<|END_ACTION|>",
                                        "<|END_RESPONSE|>",
                                        "<function=",
                                        "</function>",
                                        "<parameter=note>",
                                        "</parameter>",
                                        ">",
                                        "True",
                                        "clock",
                                        "scan",
                                        "depth",
                                        "note",
                                        "{'name':'clock'",
                                        "{'tool_name':'scan'",
                                        ",'parameters':",
                                        "{",
                                        "}",
                                        "}}",
                                        "[",
                                        "]",
                                        ",",
                                        ":",
                                        "'",
                                        "'a'",
                                        "\\",
                                        "1",
                                        "null",
                                        " ",
                                        "\n",
                                        "\n",
                                        "<",
                                        "</",
                                        "é"};
    Buffer text = {0};
    if (mix64(++*seed) % 2) buffer_puts(&text, head);
    for (uint64_t count = mix64(++*seed) % 14; count; count--)
        buffer_puts(&text, words[mix64(++*seed) % COUNT_OF(words)]);
    char *output = requote(buffer_text(&text));
    buffer_free(&text);
    return output;
}

static void check_arguments_are_json(const ParserOptions *options, const char *output, End end) {
    Turn turn = {0};
    Parser *parser = parser_open(options, 1, &turn);
    parser_push(parser, output, strlen(output));
    parser_finish(parser, end == CUT);
    for (size_t i = 0; i < turn.count; i++) {
        const Block *block = &turn.blocks[i];
        json_t *value = json_loads(buffer_text(&block->text), 0, NULL);
        if (block->kind == BLOCK_CALL && json_is_object(value) == block->cut) fail_msg("%s", output);
        json_decref(value);
    }
    parser_close(parser);
    turn_free(&turn);
}

static void any_output_parses_the_same_however_it_is_cut(void **state) {
    (void)state;
    static const char *const families[][3] = {
        {"glm45", "glm47", "<tool_call>scan<arg_key>depth</arg_key><arg_value>"},
        {NULL, "glm45", "<tool_call>scan\n<arg_key>"},
        {"qwen3", "qwen3_coder", "<tool_call>\n<function=scan>\n<parameter=depth>"},
        {"glm45", "glm47", "<tool_call>scan"},
        {"qwen3", "hermes", "<tool_call>{'name':'scan','arguments':{"},
        {"deepseek_r1", "llama3_json", "{'name':'scan'"},
        {"cohere_command3", "cohere_command3", "<|START_ACTION|>[{'tool_name':'scan','parameters':{}"}};
    uint64_t seed = 0;
    for (size_t i = 0; i < 6000; i++) {
        const char *const *family = families[i % COUNT_OF(families)];
        ParserOptions options = options_for(family[0], family[1], (Opening)(i % 3));
        End end = (End)(i % 2);
        char *output = random_output(&seed, family[2]),
             *whole = spell(&options, output, strlen(output), 1, end);
        check_cuts(&options, output, end, whole);
        if (options.calls->style != CALLS_JSON) check_arguments_are_json(&options, output, end);
        free(output);
        free(whole);
        json_decref(options.tools);
    }
}

/* Reading any of these again for each byte would take hours. */
static void long_undecided_runs_are_read_once(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"glm47", "", "\n"},
        {"glm47", "a", "\n"},
        {"glm47", "<tool_call>", "a"},
        {"glm47", "<tool_call>clock", " "},
        {"glm47", "", "<tool_call>"},
        {"glm47", "<tool_call>edit<arg_key>", "a"},
        {"glm47", "<tool_call>edit" ARG("text", ""), " "},
        {"glm47", "<tool_call>scan<arg_key>globs</arg_key><arg_value>[", "1,"},
        {"glm47", "<tool_call>edit<arg_key>text</arg_key><arg_value></tool_call>", " "},
        {"glm47", "<tool_call>edit<arg_key>text</arg_key><arg_value><arg_key>", "a"},
        {"glm47", "<tool_call>edit<arg_key>", " "},
        {"glm47", "<tool_call>scan<arg_key>globs</arg_key><arg_value>[", "True,"},
        {"glm47", "<tool_call>scan<arg_key>globs</arg_key><arg_value>[", "(1),"},
        {"qwen3_coder", "", "<function="},
        {"qwen3_coder", "<function=", "a"},
        {"qwen3_coder", "<function=clock></function>", " "},
        {"qwen3_coder", "<function=edit><parameter=text></parameter>", "\n"},
        {"hermes", "<tool_call>{'a':'", "<tool_call>{"},
        {"hermes", "<tool_call>{'arguments':[", "'<tool_call>[[',"},
        {"hermes", "<tool_call>{'name':'edit','arguments':{'a':", "["},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ParserOptions options = options_for("glm45", cases[i][0], OPENING_UNDECIDED);
        Buffer text = {0};
        buffer_puts(&text, cases[i][1]);
        while (text.size < 1 << 20) buffer_puts(&text, cases[i][2]);
        char *output = requote(text.data), *bytewise = spell(&options, output, 1, 1, ENDED);
        char *whole = spell(&options, output, text.size, 1, ENDED);
        assert_true(strcmp(whole, bytewise) == 0);
        free(whole);
        free(bytewise);
        free(output);
        buffer_free(&text);
        json_decref(options.tools);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_output_parses_the_same_however_it_is_cut),
        cmocka_unit_test(long_undecided_runs_are_read_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
