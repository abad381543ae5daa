#include "chat/markup.h"

#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

enum { THINKING_GLM45, THINKING_QWEN3, THINKING_DEEPSEEK, THINKING_COHERE };
enum { CALLS_GLM47, CALLS_GLM45, CALLS_HERMES, CALLS_QWEN3_CODER, CALLS_LLAMA3, CALLS_COHERE, CALLS_COHERE4 };

static const ThinkingMarkup thinkings[] = {
    [THINKING_GLM45] = {"glm45", "<think>", "</think>", false},
    [THINKING_QWEN3] = {"qwen3", "<think>", "</think>", false},
    [THINKING_DEEPSEEK] = {"deepseek_r1", "<think>", "</think>", true},
    [THINKING_COHERE] = {"cohere_command3", "<|START_THINKING|>", "<|END_THINKING|>", false},
};

static const CallMarkup calls[] = {
    [CALLS_GLM47] = {"glm47", CALLS_TAGGED, "<tool_call>", "</tool_call>", .gap = ""},
    [CALLS_GLM45] = {"glm45", CALLS_TAGGED, "<tool_call>", "</tool_call>", .gap = "\n"},
    [CALLS_HERMES] = {"hermes", CALLS_JSON, "<tool_call>", "</tool_call>", .gap = "\n", .name_key = "name",
                      .arguments_key = "arguments"},
    [CALLS_QWEN3_CODER] = {"qwen3_coder", CALLS_XML, "<tool_call>", "</tool_call>", .gap = "\n"},
    [CALLS_LLAMA3] = {"llama3_json", CALLS_JSON, "<|python_tag|>", "", .gap = "", .name_key = "name",
                      .arguments_key = "parameters", .bare = true},
    [CALLS_COHERE] = {"cohere_command3", CALLS_JSON, "<|START_ACTION|>", "<|END_ACTION|>", .gap = "",
                      .name_key = "tool_name", .arguments_key = "parameters", .listed = true,
                      .text_open = "<|START_RESPONSE|>", .text_close = "<|END_RESPONSE|>",
                      .thinking = &thinkings[THINKING_COHERE]},
    [CALLS_COHERE4] = {"cohere_command4", CALLS_JSON, "<|START_ACTION|>", "<|END_ACTION|>", .gap = "",
                       .name_key = "tool_name", .arguments_key = "parameters", .listed = true,
                       .text_open = "<|START_TEXT|>", .text_close = "<|END_TEXT|>",
                       .thinking = &thinkings[THINKING_COHERE]},
};

typedef struct {
    const char *name;
    int index;
} Alias;

static const Alias thinking_aliases[] = {
    {"glm47", THINKING_GLM45},
    {"ling3", THINKING_GLM45},
    {"poolside_v1", THINKING_GLM45},
    {"qwen4", THINKING_QWEN3},
    {"mimo", THINKING_QWEN3},
    {"nemotron_v3", THINKING_QWEN3},
    {"step3p5", THINKING_QWEN3},
    {"deepseek_v3", THINKING_QWEN3},
    {"holo2", THINKING_QWEN3},
    {"step5", THINKING_DEEPSEEK},
    {"cohere_command4", THINKING_COHERE},
};

static const Alias call_aliases[] = {
    {"ling3", CALLS_GLM45},           {"poolside_v1", CALLS_GLM45},  {"qwen3_json", CALLS_HERMES},
    {"qwen3_xml", CALLS_QWEN3_CODER}, {"qwen4", CALLS_QWEN3_CODER},  {"step3p5", CALLS_QWEN3_CODER},
    {"step5", CALLS_QWEN3_CODER},     {"llama4_json", CALLS_LLAMA3},
};

static void *refuse_name(const char *name, Buffer *known, Error *error) {
    error_format(error, "expected one of%s; found '%.100s'", buffer_text(known), name);
    buffer_free(known);
    return NULL;
}

const ThinkingMarkup *thinking_markup_find(const char *name, Error *error) {
    for (size_t i = 0; i < COUNT_OF(thinkings); i++)
        if (strcmp(name, thinkings[i].name) == 0) return &thinkings[i];
    for (size_t i = 0; i < COUNT_OF(thinking_aliases); i++)
        if (strcmp(name, thinking_aliases[i].name) == 0) return &thinkings[thinking_aliases[i].index];
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(thinkings); i++)
        buffer_printf(&known, "%s %s", i ? "," : "", thinkings[i].name);
    return refuse_name(name, &known, error);
}

const CallMarkup *call_markup_find(const char *name, Error *error) {
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        if (strcmp(name, calls[i].name) == 0) return &calls[i];
    for (size_t i = 0; i < COUNT_OF(call_aliases); i++)
        if (strcmp(name, call_aliases[i].name) == 0) return &calls[call_aliases[i].index];
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(calls); i++) buffer_printf(&known, "%s %s", i ? "," : "", calls[i].name);
    return refuse_name(name, &known, error);
}

const CallMarkup *call_markup_default(void) { return &calls[CALLS_HERMES]; }

bool markup_equals(const char *mark, const char *text, size_t size) {
    return mark && strlen(mark) == size && memcmp(mark, text, size) == 0;
}

static bool is_either(const char *open, const char *close, const char *text, size_t size) {
    return markup_equals(open, text, size) || markup_equals(close, text, size);
}

bool markup_is_result_tag(const char *text, size_t size) {
    return is_either(RESULT_OPEN, RESULT_CLOSE, text, size);
}

bool markup_is_argument_tag(const char *text, size_t size) {
    return is_either(GLM_KEY_OPEN, GLM_KEY_CLOSE, text, size) ||
           is_either(GLM_VALUE_OPEN, GLM_VALUE_CLOSE, text, size);
}

bool markup_is_mark(const char *text, size_t size) {
    for (size_t i = 0; i < COUNT_OF(thinkings); i++)
        if (is_either(thinkings[i].open, thinkings[i].close, text, size)) return true;
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        if (is_either(calls[i].open, calls[i].close, text, size) ||
            is_either(calls[i].text_open, calls[i].text_close, text, size))
            return true;
    return markup_is_argument_tag(text, size);
}

const ThinkingMarkup *thinking_markup_suggest(const char *template) {
    if (strstr(template, "<|START_THINKING|>")) return &thinkings[THINKING_COHERE];
    if (!strstr(template, "</think>")) return NULL;
    if (strstr(template, "[gMASK]")) return &thinkings[THINKING_GLM45];
    return &thinkings[strstr(template, "<|im_start|>") ? THINKING_QWEN3 : THINKING_DEEPSEEK];
}

const CallMarkup *call_markup_suggest(const char *template) {
    if (strstr(template, GLM_KEY_OPEN))
        return &calls[strstr(template, GLM_KEY_CLOSE GLM_VALUE_OPEN) ? CALLS_GLM47 : CALLS_GLM45];
    if (strstr(template, "<|START_ACTION|>"))
        return &calls[strstr(template, "<|START_TEXT|>") ? CALLS_COHERE4 : CALLS_COHERE];
    if (strstr(template, "<tool_call>"))
        return &calls[strstr(template, XML_NAME_OPEN) ? CALLS_QWEN3_CODER : CALLS_HERMES];
    if (strstr(template, "<|start_header_id|>ipython")) return &calls[CALLS_LLAMA3];
    return NULL;
}
