/* Every output is parsed whole, cut in two at every byte, and in pieces of 1 to 4 bytes. */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "base/memory.h"
#include "base/mix.h"
#include "chat/parser.h"

#include <cmocka.h>

/* Cases write ' for ", to stay readable. */
static char *requote(const char *quoted) {
    char *text = xstrdup(quoted);
    for (char *at = text; (at = strchr(at, '\''));) *at = '"';
    return text;
}

static json_t *parse_json(const char *quoted) {
    char *text = requote(quoted);
    json_t *value = json_loads(text, 0, NULL);
    free(text);
    assert_non_null(value);
    return value;
}

static const char tools[] =
    "[{'function': {'name': 'clock'}}, {'function': {'name': 'two words'}},"
    " {'function': {'name': 'edit', 'parameters': {'properties': {"
    "   'path': {'type': 'string'}, 'text': {'type': 'string'}}}}},"
    " {'function': {'name': 'scan', 'parameters': {'properties': {"
    "   'dir': {'type': 'string'}, 'depth': {'type': 'integer'}, 'hidden': {'type': 'boolean'},"
    "   'globs': {'type': 'array'}, 'opts': {'type': 'object'}, 'note': {'type': ['string', 'null']}}}}}]";

static ParserOptions options_for(const char *thinking, const char *calls, Opening opening) {
    Error error;
    return (ParserOptions){.thinking = thinking ? thinking_markup_find(thinking, &error) : NULL,
                           .calls = calls ? call_markup_find(calls, &error) : NULL,
                           .tools = parse_json(tools),
                           .opening = opening};
}

/* Spells events as "R[reasoning]", "T[text]" and "name[arguments]", with "..." after a call that was cut. */
static void spell_events(const Turn *turn, TurnCursor *cursor, Buffer *out) {
    for (TurnEvent event; turn_next(turn, cursor, &event);) {
        const Block *block = event.block;
        if (event.step == TURN_BEGIN)
            buffer_printf(out, "%s[", block->name ? block->name : block->kind == BLOCK_TEXT ? "T" : "R");
        if (event.step == TURN_DELTA) buffer_append(out, event.text, event.size);
        if (event.step == TURN_END) buffer_puts(out, block->cut ? "]..." : "]");
    }
}

typedef enum { ENDED, CUT, STILL_RUNNING } End;

/* The first piece has `first` bytes, and the others `step`. */
static char *spell(const ParserOptions *options, const char *output, size_t first, size_t step, End end) {
    Turn turn = {0};
    TurnCursor cursor = {0};
    Buffer out = {0};
    Parser *parser = parser_open(options, 1, &turn);
    size_t size = strlen(output);
    for (size_t at = 0, piece = first; at < size; at += piece, piece = step) {
        parser_push(parser, output + at, MIN(piece, size - at));
        spell_events(&turn, &cursor, &out);
    }
    if (end != STILL_RUNNING) parser_finish(parser, end == CUT);
    spell_events(&turn, &cursor, &out);
    parser_close(parser);
    turn_free(&turn);
    return buffer_take(&out);
}

static void check_cuts(const ParserOptions *options, const char *output, End end, const char *wanted) {
    size_t size = strlen(output);
    for (size_t i = 0; i <= size + 4; i++) {
        size_t first = i <= size ? i : i - size, step = i <= size ? size : first;
        char *found = spell(options, output, first, step, end);
        if (strcmp(found, wanted) != 0)
            fail_msg("%s\nin pieces of %zu, then %zu, gave\n%s\nand not\n%s", output, first, step, found,
                     wanted);
        free(found);
    }
}

typedef struct {
    const char *output, *parse;
} Case;

static void check_cases(ParserOptions options, End end, const Case *cases) {
    for (; cases->output; cases++) {
        char *output = requote(cases->output), *wanted = requote(cases->parse);
        check_cuts(&options, output, end, wanted);
        free(output);
        free(wanted);
    }
    json_decref(options.tools);
}

#define CHECK_CASES(options, end, ...) check_cases(options, end, (const Case[]){__VA_ARGS__, {NULL, NULL}})
#define GLM_THINKING options_for("glm45", "glm47", OPENING_THINKING)
#define GLM_ANSWER options_for("glm45", "glm47", OPENING_ANSWER)
#define CALL(inside) "<tool_call>" inside "</tool_call>"
#define ARG(key, value) "<arg_key>" key "</arg_key><arg_value>" value "</arg_value>"
#define TEST(name) static void name(__attribute__((unused)) void **state)

TEST(the_prompt_decides_where_the_output_starts) {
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

TEST(the_opening_is_read_from_the_end_of_the_prompt) {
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

TEST(calls_need_no_arguments_and_any_spacing_will_do) {
    CHECK_CASES(
        GLM_THINKING, ENDED, {"hm</think>" CALL("clock"), "R[hm]clock[{}]"},
        {"hm</think>\n" CALL("clock\n") "\n" CALL(" two words ") "\n", "R[hm]clock[{}]two words[{}]"},
        {"ok</think>" CALL("edit" ARG("path", "a.c") ARG("text", "x")),
         "R[ok]edit[{'path':'a.c','text':'x'}]"},
        {"</think>\nSo.\n" CALL("edit\n<arg_key> path\n</arg_key>\n<arg_value>a</arg_value>\n") "\nDone.",
         "T[So.]edit[{'path':'a'}]T[\nDone.]"});
}

TEST(values_take_the_declared_type_or_stay_strings) {
    CHECK_CASES(GLM_ANSWER, ENDED,
                {CALL("scan" ARG("dir", "2024") ARG("depth", "3") ARG("hidden", "false")
                          ARG("globs", "['*.c']") ARG("opts", "{'k': 1}")),
                 "scan[{'dir':'2024','depth':3,'hidden':false,'globs':['*.c'],'opts':{'k':1}}]"},
                {CALL("scan" ARG("depth", "3.5") ARG("hidden", "1") ARG("globs", "[1,") ARG("opts", "[]")),
                 "scan[{'depth':'3.5','hidden':'1','globs':'[1,','opts':'[]'}]"},
                {CALL("scan" ARG("depth", " -12\n") ARG("hidden", "") ARG("globs", "[] x")),
                 "scan[{'depth':-12,'hidden':'','globs':'[] x'}]"},
                {CALL("scan" ARG("depth", "123456789012345678901234567890")),
                 "scan[{'depth':123456789012345678901234567890}]"},
                {CALL("scan" ARG("depth", "007") ARG("dir", "'a'") ARG("note", "null")),
                 "scan[{'depth':'007','dir':'\\'a\\'','note':null}]"},
                {CALL("scan" ARG("note", "nullable") ARG("x", "[1.5e3]") ARG("y", "a")),
                 "scan[{'note':'nullable','x':[1.5e3],'y':'a'}]"});
}

TEST(values_keep_every_byte) {
    CHECK_CASES(
        GLM_ANSWER, ENDED,
        {CALL("edit" ARG("text", "\treturn 'é\\n';\n\n")), "edit[{'text':'\\treturn \\'é\\\\n\\';\\n\\n'}]"},
        {CALL("edit" ARG("text", " \r\x01&lt;") ARG("path", "")),
         "edit[{'text':' \\r\\u0001&lt;','path':''}]"},
        {CALL("edit" ARG("text", "a </tool_call> b </arg_value> c </think> d")),
         "edit[{'text':'a </tool_call> b </arg_value> c </think> d'}]"},
        {CALL("edit" ARG("text", "<arg_key></arg_value>\n</arg_value><arg_value></arg_value>")),
         "edit[{'text':'<arg_key></arg_value>\\n</arg_value><arg_value></arg_value>'}]"},
        {CALL("scan" ARG("globs", "['</arg_value>', ' ']")), "scan[{'globs':['</arg_value>',' ']}]"});
}

TEST(text_that_only_looks_like_a_tag_is_kept) {
    CHECK_CASES(
        GLM_THINKING, ENDED,
        {"x</think>if a < b " CALL("clock") CALL("clock"), "R[x]T[if a < b ]clock[{}]clock[{}]"},
        {"</think>see <tool_", "T[see <tool_]"}, {"a <</thi</think>b", "R[a <</thi]T[b]"},
        {"a <tool_call> tag opens it</think>b", "R[a <tool_call> tag opens it]T[b]"},
        {"</think>a\n<tool_call> tag opens it</tool_call>", "T[a\n<tool_call> tag opens it</tool_call>]"},
        {"</think>" CALL("...") CALL("") "<tool_call>", "T[" CALL("...") CALL("") "<tool_call>]"},
        {"</think><tool_call>" CALL("clock"), "T[<tool_call>]clock[{}]"});
}

TEST(a_declared_tool_ends_the_thinking) {
    CHECK_CASES(GLM_THINKING, ENDED, {"need the time" CALL("clock"), "R[need the time]clock[{}]"},
                {"a" CALL("clock") "</think>b", "R[a]clock[{}]T[b]"},
                {"a" CALL("other") "</think>" CALL("other"), "R[a" CALL("other") "]other[{}]"},
                {"<tool_call>clock</think>b", "R[<tool_call>clock]T[b]"},
                {"<tool_call>clock is one", "R[<tool_call>clock is one]"});
}

TEST(forgotten_tags_are_forgiven_but_half_a_value_is_not) {
    CHECK_CASES(GLM_ANSWER, ENDED, {"<tool_call>clock", "clock[{}]"},
                {"<tool_call>edit" ARG("path", "a") "\n", "edit[{'path':'a'}]"},
                {CALL("edit<arg_key>path<arg_value>a</arg_value>"), "edit[{'path':'a'}]"},
                {CALL("edit<arg_key>path</arg_key>a</arg_value>"), "edit[{'path':'a'}]"},
                {CALL("edit<arg_key>path</arg_key>" ARG("text", "a")), "edit[{'text':'a'}]"},
                {"<tool_call>edit<arg_key>path</arg_key><arg_value>a", "edit[{'path':'a]..."});
}

TEST(one_wrong_or_missing_tag_is_mended) {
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

TEST(quoted_markup_is_no_slip) {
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

TEST(a_strict_tool_is_read_as_its_grammar_wrote_it) {
    ParserOptions options = GLM_ANSWER;
    json_object_set(json_object_get(json_array_get(options.tools, 2), "function"), "strict", json_true());
    CHECK_CASES(
        options, ENDED,
        {CALL("edit" ARG("path", "a<arg_key>text</arg_key>")), "edit[{'path':'a<arg_key>text</arg_key>'}]"},
        {CALL("editpath</arg_key>"), "T[" CALL("editpath</arg_key>") "]"});
}

/* Here ` stands for Python's single quote. The JSON is that of json.dumps(ast.literal_eval(...)). */
TEST(a_python_literal_counts_where_no_string_may_stand) {
    static const char *const cases[][3] = {
        {"hidden", "False", "false"},
        {"hidden", " True\n", "true"},
        {"hidden", "None", "'None'"},
        {"hidden", "Falsely", "'Falsely'"},
        {"dir", "True", "'True'"},
        {"note", "None", "'None'"},
        {"other", "True", "'True'"},
        {"depth", "1_000", "1000"},
        {"depth", "-0x1F", "-31"},
        {"depth", "+3", "3"},
        {"depth", "1 2", "'1 2'"},
        {"depth", "True", "'True'"},
        {"depth", "`3`", "'`3`'"},
        {"globs", "[`*.c`, 'it`s', ]", "['*.c','it`s']"},
        {"globs", "(.5, 5., None,)", "[0.5,5.0,null]"},
        {"globs", "[`a]", "'[`a]'"},
        {"globs", "[`\\x41\\u00e9\\101\\`\\n\\d'`]", "['AéA`\\n\\\\d\\'']"},
        {"globs", "[f(1)]", "'[f(1)]'"},
        {"opts", "{`k`: True, `l`: {`m`: [false]}}", "{'k':true,'l':{'m':[false]}}"},
        {"opts", "{1: 2}", "'{1: 2}'"},
        {"opts", "[True]", "'[True]'"}};
    ParserOptions options = GLM_ANSWER;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *quoted[] = {xasprintf(CALL("scan" ARG("%s", "%s")), cases[i][0], cases[i][1]),
                          xasprintf("scan[{'%s':%s}]", cases[i][0], cases[i][2])};
        char *texts[] = {requote(quoted[0]), requote(quoted[1])};
        for (size_t j = 0; j < 2; j++)
            for (char *at = texts[j]; (at = strchr(at, '`'));) *at = '\'';
        check_cuts(&options, texts[0], ENDED, texts[1]);
        for (size_t j = 0; j < 2; j++) {
            free(quoted[j]);
            free(texts[j]);
        }
    }
    json_decref(options.tools);
}

#define QWEN_XML(opening) options_for("qwen3", "qwen3_xml", opening)
#define FUNCTION(name, inside) "<function=" name ">\n" inside "</function>"
#define XML_CALL(name, inside) CALL("\n" FUNCTION(name, inside) "\n")
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"

TEST(qwen_xml) {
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

TEST(a_cut_call_is_never_made_whole) {
    CHECK_CASES(GLM_ANSWER, CUT, {"a<tool_call>ed", "T[a]"}, {"<tool_call>clock", ""},
                {"<tool_call>x y", "T[<tool_call>x y]"},
                {"<tool_call>edit" ARG("path", "a"), "edit[{'path':'a']..."},
                {"<tool_call>scan<arg_key>globs</arg_key><arg_value>[1, ", "scan[{'globs':[1,]..."},
                {CALL("clock"), "clock[{}]"});
    CHECK_CASES(options_for(NULL, "hermes", OPENING_ANSWER), CUT, {"a\n<tool_call>\n{'name': 'ed", "T[a]"},
                {"<tool_call>{'name': 'edit', 'arguments': {'a': 'b", "edit[{'a':'b]..."});
}

TEST(output_is_passed_on_as_soon_as_it_is_certain) {
    CHECK_CASES(GLM_THINKING, STILL_RUNNING, {"a b ", "R[a b "}, {"a</think>b <", "R[a]T[b "},
                {"</think><tool_call>clock", ""}, {"a <tool_call> tag opens", "R[a <tool_call> tag opens"},
                {"</think><tool_call>edit<arg_key>text</arg_key><arg_value>a\n ", "edit[{'text':'a\\n "},
                {"</think><tool_call>scan<arg_key>note</arg_key><arg_value>no", "scan[{'note':'no"},
                {"</think><tool_call>scan<arg_key>note</arg_key><arg_value>[1", "scan[{'note':'[1"});
    CHECK_CASES(options_for(NULL, "llama3_json", OPENING_ANSWER), STILL_RUNNING, {"{'age': 4", "T[{'age': 4"},
                {"{'name': 'edit', 'parameters': {'a': [1, 'b", "edit[{'a':[1,'b"});
}

TEST(hermes) {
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

TEST(llama) {
    CHECK_CASES(options_for(NULL, "llama3_json", OPENING_ANSWER), ENDED,
                {"{'name': 'edit', 'parameters': {'path': 'a;'}}", "edit[{'path':'a;'}]"},
                {"<|python_tag|>{'type': 'function', 'name': 'clock', 'parameters': {}}; {'name': 'clock'}\n",
                 "clock[{}]clock[{}]"},
                {" {'name': 'Ann', 'parameters': {}}", "T[ {'name': 'Ann', 'parameters': {}}]"},
                {"Use {'name': 'clock'}", "T[Use {'name': 'clock'}]"},
                {"{'name': 'clock'} Done.", "clock[{}]T[ Done.]"});
}

TEST(cohere) {
    CHECK_CASES(options_for("cohere_command3", "cohere_command3", OPENING_UNDECIDED), ENDED,
                {"<|START_THINKING|>Plan.<|END_THINKING|><|START_ACTION|>[\n    {'tool_call_id': '0', "
                 "'tool_name': 'edit', 'parameters': {'path': ']'}},\n"
                 "    {'tool_call_id': '1', 'tool_name': 'clock', 'parameters': {}}\n]<|END_ACTION|>",
                 "R[Plan.]edit[{'path':']'}]clock[{}]"},
                {"<|START_RESPONSE|>Hi <co>you</co><|END_RESPONSE|>", "T[Hi <co>you</co>]"});
}

TEST(no_mark_counts_inside_an_answer_that_a_grammar_shapes) {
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

TEST(a_request_can_leave_parts_out) {
    ParserOptions options = GLM_THINKING;
    options.single_call = options.drop_reasoning = true;
    CHECK_CASES(options, ENDED, {"a</think>b" CALL("clock") CALL("edit" ARG("path", "a")), "T[b]clock[{}]"});
    options = GLM_ANSWER;
    options.continues = true;
    CHECK_CASES(options, ENDED, {"\nthree", "T[\nthree]"});
}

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

TEST(any_output_parses_the_same_however_it_is_cut) {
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
TEST(long_undecided_runs_are_read_once) {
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

TEST(the_whole_schema_types_a_value) {
#define PROPERTY(schema)                                                                                     \
    "{'properties': {'v': " schema "}, '$defs': {'s': {'type': 'string'}, 'a/b c': {'$ref': '#/$defs/s'}}}"
    static const char *const cases[][3] = {
        {PROPERTY("{'$ref': '#/$defs/s'}"), "1", "'1'"},
        {PROPERTY("{'allOf': [{'$ref': '#/$defs/a~1b%20c'}]}"), "1", "'1'"},
        {PROPERTY("{'anyOf': [{'type': 'string'}, {'type': 'null'}]}"), "1", "'1'"},
        {PROPERTY("{'anyOf': [{'type': 'string'}, {'type': 'null'}]}"), "null", "null"},
        {PROPERTY("{'oneOf': [{'type': 'string'}, {'type': 'array'}]}"), "[1]", "[1]"},
        {PROPERTY("{'anyOf': [{'type': 'string'}, {}]}"), "true", "true"},
        {PROPERTY("{'type': ['integer', 'string']}"), "1", "1"},
        {PROPERTY("{'type': ['integer', 'string']}"), "1.10", "'1.10'"},
        {PROPERTY("{'type': ['integer', 'string'], 'allOf': [{'type': 'string'}]}"), "1", "'1'"},
        {PROPERTY("{'type': 'number'}"), "1.10", "1.10"},
        {PROPERTY("{'type': 'STRING', 'nullable': true}"), "null", "null"},
        {PROPERTY("{'type': 'STRING'}"), "null", "'null'"},
        {PROPERTY("{'enum': ['1', 2]}"), "1", "'1'"},
        {PROPERTY("{'enum': ['1', 2]}"), "2", "2"},
        {PROPERTY("{'const': 'true'}"), "true", "'true'"},
        {PROPERTY("{'pattern': '[0-9]+'}"), "1", "'1'"},
        {PROPERTY("{'anyOf': [{'$ref': '#/properties/v'}, {'$ref': '#/properties/v'}], 'type': 'string'}"),
         "1", "'1'"},
        {PROPERTY("{'$ref': '#/nowhere', 'type': 7}"), "1", "1"},
        {PROPERTY("true"), "1", "1"},
        {"{'$ref': '#/definitions/p', 'definitions': {'p': {'properties': {'v': {'type': 'string'}}}}}", "1",
         "'1'"},
        {"{'oneOf': [{'properties': {'w': {}}}, {'properties': {'v': {'type': 'string'}}}]}", "1", "'1'"},
        {"{'additionalProperties': {'type': 'string'}}", "1", "'1'"},
        {"{'properties': {'v': {}}, 'additionalProperties': {'type': 'string'}}", "1", "1"},
        {"{'patternProperties': {'(': {}, '^w': {}, '^[u-v]$': {'type': 'string'}}}", "1", "'1'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ParserOptions options = GLM_ANSWER;
        json_object_set_new(json_object_get(json_array_get(options.tools, 0), "function"), "parameters",
                            parse_json(cases[i][0]));
        char *output = xasprintf(CALL("clock" ARG("v", "%s")), cases[i][1]),
             *wanted = xasprintf("clock[{'v':%s}]", cases[i][2]);
        CHECK_CASES(options, ENDED, {output, wanted});
        free(output);
        free(wanted);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_prompt_decides_where_the_output_starts),
        cmocka_unit_test(the_opening_is_read_from_the_end_of_the_prompt),
        cmocka_unit_test(calls_need_no_arguments_and_any_spacing_will_do),
        cmocka_unit_test(values_take_the_declared_type_or_stay_strings),
        cmocka_unit_test(values_keep_every_byte),
        cmocka_unit_test(text_that_only_looks_like_a_tag_is_kept),
        cmocka_unit_test(a_declared_tool_ends_the_thinking),
        cmocka_unit_test(forgotten_tags_are_forgiven_but_half_a_value_is_not),
        cmocka_unit_test(one_wrong_or_missing_tag_is_mended),
        cmocka_unit_test(quoted_markup_is_no_slip),
        cmocka_unit_test(a_strict_tool_is_read_as_its_grammar_wrote_it),
        cmocka_unit_test(a_python_literal_counts_where_no_string_may_stand),
        cmocka_unit_test(qwen_xml),
        cmocka_unit_test(a_cut_call_is_never_made_whole),
        cmocka_unit_test(output_is_passed_on_as_soon_as_it_is_certain),
        cmocka_unit_test(hermes),
        cmocka_unit_test(llama),
        cmocka_unit_test(cohere),
        cmocka_unit_test(no_mark_counts_inside_an_answer_that_a_grammar_shapes),
        cmocka_unit_test(a_request_can_leave_parts_out),
        cmocka_unit_test(any_output_parses_the_same_however_it_is_cut),
        cmocka_unit_test(long_undecided_runs_are_read_once),
        cmocka_unit_test(the_whole_schema_types_a_value),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
