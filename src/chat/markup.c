#include "chat/markup.h"

#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

enum { THINKING_GLM45, THINKING_QWEN3, THINKING_DEEPSEEK, THINKING_COHERE };
enum { CALLS_GLM47, CALLS_GLM45, CALLS_HERMES, CALLS_LLAMA3, CALLS_COHERE };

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
    [CALLS_LLAMA3] = {"llama3_json", CALLS_JSON, "<|python_tag|>", "", .gap = "", .name_key = "name",
                      .arguments_key = "parameters", .bare = true},
    [CALLS_COHERE] = {"cohere_command3", CALLS_JSON, "<|START_ACTION|>", "<|END_ACTION|>", .gap = "",
                      .name_key = "tool_name", .arguments_key = "parameters", .listed = true,
                      .text_open = "<|START_RESPONSE|>", .text_close = "<|END_RESPONSE|>",
                      .thinking = &thinkings[THINKING_COHERE]},
};

static void *refuse_name(const char *name, Buffer *known, Error *error) {
    error_format(error, "expected one of%s; found '%.100s'", buffer_text(known), name);
    buffer_free(known);
    return NULL;
}

const ThinkingMarkup *thinking_markup_find(const char *name, Error *error) {
    for (size_t i = 0; i < COUNT_OF(thinkings); i++)
        if (strcmp(name, thinkings[i].name) == 0) return &thinkings[i];
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(thinkings); i++)
        buffer_printf(&known, "%s %s", i ? "," : "", thinkings[i].name);
    return refuse_name(name, &known, error);
}

const CallMarkup *call_markup_find(const char *name, Error *error) {
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        if (strcmp(name, calls[i].name) == 0) return &calls[i];
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(calls); i++) buffer_printf(&known, "%s %s", i ? "," : "", calls[i].name);
    return refuse_name(name, &known, error);
}

const ThinkingMarkup *thinking_markup_suggest(const char *template) {
    if (strstr(template, "<|START_THINKING|>")) return &thinkings[THINKING_COHERE];
    if (!strstr(template, "</think>")) return NULL;
    if (strstr(template, "[gMASK]")) return &thinkings[THINKING_GLM45];
    return &thinkings[strstr(template, "<|im_start|>") ? THINKING_QWEN3 : THINKING_DEEPSEEK];
}

const CallMarkup *call_markup_suggest(const char *template) {
    if (strstr(template, "<arg_key>"))
        return &calls[strstr(template, "</arg_key><arg_value>") ? CALLS_GLM47 : CALLS_GLM45];
    if (strstr(template, "<|START_ACTION|>")) return &calls[CALLS_COHERE];
    /* Qwen3-Coder has the same tags, with XML inside. */
    if (strstr(template, "<tool_call>") && !strstr(template, "<function=")) return &calls[CALLS_HERMES];
    if (strstr(template, "<|start_header_id|>ipython")) return &calls[CALLS_LLAMA3];
    return NULL;
}
