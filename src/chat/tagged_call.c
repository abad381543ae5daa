/* What the two markups with tags around keys and values share. */
#include "chat/call_reader.h"
#include "chat/tools.h"

ReadStatus tagged_call_move(TaggedCall *call, const Reader *reader, int state) {
    call->state = state;
    call->start = reader->at;
    return READ_ON;
}

void tagged_call_begin(TaggedCall *call, Reader *reader, const json_t *tool, const char *name, size_t size) {
    const ParserOptions *options = reader->options;
    call->arguments = (Arguments){.schema = json_object_get(tool, "parameters"),
                                  .shaped = options->forced || tool_is_strict(tool),
                                  .python_words = options->calls->style == CALLS_XML};
    reader_begin_call(reader, name, size);
    buffer_putc(&reader->call->text, '{');
}

ReadStatus tagged_call_end(Reader *reader, bool cut) {
    if (!cut) buffer_putc(&reader->call->text, '}');
    reader_end_call(reader, cut);
    return READ_DONE;
}

ReadStatus tagged_call_read_value(TaggedCall *call, Reader *reader, const char *const *marks, size_t count,
                                  int state) {
    int found = reader_find(reader, marks, count);
    Buffer *out = &reader->call->text;
    arguments_add(&call->arguments, out, reader->text.data + call->start, reader->at - call->start);
    call->start = reader->at;
    if (found == MARK_WAIT) return READ_WAIT;
    if (found != NO_MARK) return tagged_call_move(call, reader, state);
    arguments_cut_value(&call->arguments, out);
    return tagged_call_end(reader, true);
}

void tagged_call_reset(TaggedCall *call) {
    arguments_free(&call->arguments);
    *call = (TaggedCall){0};
}
