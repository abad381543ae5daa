#include "chat/thought_filter.h"

#include <string.h>

#include "base/memory.h"

struct ThoughtFilter {
    Parser *parser;
    Turn turn;
    Buffer output;
    size_t passed; /* bytes of it */
    bool keeps_breaks;
};

ThoughtFilter *thought_filter_open(const ParserOptions *options) {
    ThoughtFilter *filter = xcalloc(1, sizeof *filter);
    filter->parser = parser_open(options, 0, &filter->turn);
    filter->keeps_breaks = options->continues && options->opening != OPENING_THINKING;
    return filter;
}

void thought_filter_close(ThoughtFilter *filter) {
    if (!filter) return;
    parser_close(filter->parser);
    turn_free(&filter->turn);
    buffer_free(&filter->output);
    free(filter);
}

bool thought_filter_push(ThoughtFilter *filter, Buffer *piece, bool is_last, Buffer *thought) {
    buffer_append(&filter->output, buffer_text(piece), piece->size);
    parser_push(filter->parser, buffer_text(piece), piece->size);
    if (is_last) parser_finish(filter->parser, false);
    buffer_truncate(piece, 0);

    const char *output = buffer_text(&filter->output);
    bool is_over;
    size_t end = parser_thought_size(filter->parser, &is_over);
    end = MAX(end, filter->passed);
    if (is_over && !filter->keeps_breaks) end += strspn(output + end, "\r\n");
    buffer_append(thought, output + filter->passed, end - filter->passed);
    filter->passed = end;
    if (!is_last && !(is_over && end < filter->output.size)) return false;
    buffer_append(piece, output + end, filter->output.size - end);
    return true;
}
