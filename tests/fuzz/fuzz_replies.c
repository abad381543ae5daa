/* The parser of reasoning and tool calls. Two bytes choose the options, and the rest is a model's output. */
#include "chat/parser.h"
#include "fuzz.h"

static const char TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"i\": {\"type\": \"integer\"}, \"n\": {\"type\": [\"number\", "
    "\"null\"]},"
    "\"b\": {\"type\": \"boolean\"}, \"o\": {\"type\": \"object\"}, \"a\": {\"type\": \"array\"},"
    "\"u\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"integer\"}]}}}}},"
    "{\"type\": \"function\", \"function\": {\"name\": \"g\", \"parameters\": null}}]";

static ParserOptions choose_options(uint8_t markup, uint8_t switches) {
    static const char *const calls[] = {"glm47",       "glm45",           "hermes",
                                        "llama3_json", "cohere_command3", "qwen3_coder"};
    static const char *const thinkings[] = {"glm45", "deepseek_r1", "cohere_command3", "none"};
    static json_t *tools;
    if (!tools) CHECK(tools = read_json(TOOLS, strlen(TOOLS)));
    Error error;
    return (ParserOptions){.calls = call_markup_find(calls[markup % 6], &error),
                           .thinking = thinking_markup_find(thinkings[markup / 6 % 4], &error),
                           .tools = tools,
                           .opening = markup / 24 % 3,
                           .continues = switches & 1,
                           .single_call = switches & 2,
                           .drop_reasoning = switches & 4,
                           .forced = switches & 8,
                           .formatted = markup >= 192};
}

static Turn parse(const ParserOptions *options, const char *text, size_t size, size_t piece, bool cut) {
    Turn turn = {0};
    Parser *parser = parser_open(options, 1, &turn);
    for (size_t at = 0; at < size; at += piece) parser_push(parser, text + at, MIN(piece, size - at));
    parser_finish(parser, cut);
    parser_close(parser);
    return turn;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2 || !is_utf8(data + 2, size - 2)) return 0;
    ParserOptions options = choose_options(data[0], data[1]);
    const char *text = (const char *)data + 2;
    bool cut = data[1] & 16;
    Turn whole = parse(&options, text, size - 2, size, cut);
    Turn streamed = parse(&options, text, size - 2, 1 + data[1] / 32, cut);
    CHECK(whole.count == streamed.count);
    for (size_t i = 0; i < whole.count; i++) {
        const Block *a = &whole.blocks[i], *b = &streamed.blocks[i];
        CHECK(a->closed && a->kind == b->kind && a->cut == b->cut && are_equal(&a->text, &b->text));
        CHECK(is_utf8(a->text.data, a->text.size));
        if (a->kind != BLOCK_CALL) continue;
        CHECK(strcmp(a->name, b->name) == 0);
        /* Broken arguments in JSON are passed on as they are. */
        CHECK(a->cut || options.calls->style == CALLS_JSON || is_json(&a->text));
    }
    turn_free(&whole);
    turn_free(&streamed);
    return 0;
}
