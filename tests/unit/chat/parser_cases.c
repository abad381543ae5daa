#include "chat/parser_cases.h"

static const char tools[] =
    "[{'function': {'name': 'clock'}}, {'function': {'name': 'two words'}},"
    " {'function': {'name': 'edit', 'parameters': {'properties': {"
    "   'path': {'type': 'string'}, 'text': {'type': 'string'}}}}},"
    " {'function': {'name': 'scan', 'parameters': {'properties': {"
    "   'dir': {'type': 'string'}, 'depth': {'type': 'integer'}, 'hidden': {'type': 'boolean'},"
    "   'globs': {'type': 'array'}, 'opts': {'type': 'object'}, 'note': {'type': ['string', 'null']}}}}}]";

ParserOptions options_for(const char *thinking, const char *calls, Opening opening) {
    Error error;
    return (ParserOptions){.thinking = thinking ? thinking_markup_find(thinking, &error) : NULL,
                           .calls = calls ? call_markup_find(calls, &error) : NULL,
                           .tools = parse_quoted(tools),
                           .opening = opening};
}

static void spell_events(const Turn *turn, TurnCursor *cursor, Buffer *out) {
    for (TurnEvent event; turn_next(turn, cursor, &event);) {
        const Block *block = event.block;
        if (event.step == TURN_BEGIN)
            buffer_printf(out, "%s[", block->name ? block->name : block->kind == BLOCK_TEXT ? "T" : "R");
        if (event.step == TURN_DELTA) buffer_append(out, event.text, event.size);
        if (event.step == TURN_END) buffer_puts(out, block->cut ? "]..." : "]");
    }
}

char *spell(const ParserOptions *options, const char *output, size_t first, size_t step, End end) {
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

void check_cuts(const ParserOptions *options, const char *output, End end, const char *wanted) {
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

void check_cases(ParserOptions options, End end, const Case *cases) {
    for (; cases->output; cases++) {
        char *output = requote(cases->output), *wanted = requote(cases->parse);
        check_cuts(&options, output, end, wanted);
        free(output);
        free(wanted);
    }
    json_decref(options.tools);
}
