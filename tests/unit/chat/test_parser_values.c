/* How the bare values between tags get their types. */
#include "chat/parser_cases.h"

static void values_take_the_declared_type_or_stay_strings(void **state) {
    (void)state;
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

static void values_keep_every_byte(void **state) {
    (void)state;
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

/* Here ` stands for Python's single quote. The JSON is that of json.dumps(ast.literal_eval(...)). */
static void a_python_literal_counts_where_no_string_may_stand(void **state) {
    (void)state;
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
        {"depth", "(1)", "1"},
        {"depth", "(1)(2)", "'(1)(2)'"},
        {"globs", "(1)", "'(1)'"},
        {"globs", "(1,)", "[1]"},
        {"globs", "()", "[]"},
        {"globs", "[((`a`)), ((1, 2)), (()), (`b,`)]", "['a',[1,2],[],'b,']"},
        {"opts", "({(`k`): (None)})", "{'k':null}"},
        {"globs", "(1, 2]", "'(1, 2]'"},
        {"globs", "[,]", "'[,]'"},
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

static void the_whole_schema_types_a_value(void **state) {
    (void)state;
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
                            parse_quoted(cases[i][0]));
        char *output = xasprintf(CALL("clock" ARG("v", "%s")), cases[i][1]),
             *wanted = xasprintf("clock[{'v':%s}]", cases[i][2]);
        CHECK_CASES(options, ENDED, {output, wanted});
        free(output);
        free(wanted);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_take_the_declared_type_or_stay_strings),
        cmocka_unit_test(values_keep_every_byte),
        cmocka_unit_test(a_python_literal_counts_where_no_string_may_stand),
        cmocka_unit_test(the_whole_schema_types_a_value),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
