/* Reasoning and text, and the marks between them. Other readers take over for calls. */
#include "chat/parser.h"

#include "base/memory.h"
#include "chat/call_reader.h"

typedef enum {
    PHASE_START,        /* the opening mark of thinking may come */
    PHASE_ANSWER_START, /* a call without a mark may come */
    PHASE_PROSE,
    PHASE_CALLS,
} Phase;

enum { MARK_THINKING_CLOSE, MARK_CALL, MARK_BARE_CALL, MARK_TEXT_OPEN, MARK_TEXT_CLOSE, MARK_COUNT };

struct Parser {
    Reader reader;
    TaggedCall tagged;
    JsonCalls json;
    Phase phase;
    const char *marks[MARK_COUNT]; /* those that count now; the others are NULL */
    size_t calls_from;             /* an attempt has shown that no call starts before this */
    int calls_seen;
    bool thinking;
    size_t thought_size; /* where thinking ended, or would end if the call being read is one */

    /* Line breaks beside a mark are markup: templates put them back when the turn is replayed. So is any
     * white space that stands alone between marks. */
    Buffer space;     /* held until it is known whether a mark follows */
    bool in_prose;    /* something other than white space came since the last mark */
    bool trims_start; /* line breaks before that are dropped */
    bool has_text;
};

static bool reads_calls(const ParserOptions *options) { return options->calls && options->tools; }

bool parser_reads_mark(const ParserOptions *options, const char *text, size_t size) {
    const ThinkingMarkup *thinking = options->thinking;
    const CallMarkup *calls = options->calls;
    if (thinking && (markup_equals(thinking->open, text, size) || markup_equals(thinking->close, text, size)))
        return true;
    if (!reads_calls(options)) return false;
    if (calls->style == CALLS_TAGGED && markup_is_argument_tag(text, size)) return true;
    return markup_equals(calls->open, text, size) || markup_equals(calls->close, text, size);
}

static bool ends_with(const char *text, size_t size, const char *mark) {
    return size >= strlen(mark) && markup_equals(mark, text + size - strlen(mark), strlen(mark));
}

Opening parser_opening(const ThinkingMarkup *thinking, const char *prompt, size_t size,
                       const char *continued) {
    if (!thinking) return OPENING_ANSWER;
    while (continued && is_space(*continued)) continued++;
    if (continued && *continued) {
        bool opens = strncmp(continued, thinking->open, strlen(thinking->open)) == 0;
        return opens && !strstr(continued, thinking->close) ? OPENING_THINKING : OPENING_ANSWER;
    }
    while (size && is_space(prompt[size - 1])) size--;
    if (ends_with(prompt, size, thinking->close)) return OPENING_ANSWER;
    return thinking->implied || ends_with(prompt, size, thinking->open) ? OPENING_THINKING
                                                                        : OPENING_UNDECIDED;
}

static bool is_break(char byte) { return byte == '\n' || byte == '\r'; }

static void emit(Parser *parser, const char *text, size_t size) {
    if (parser->thinking && parser->reader.options->drop_reasoning) return;
    turn_add_text(parser->reader.turn, parser->thinking ? BLOCK_REASONING : BLOCK_TEXT, text, size);
    parser->has_text |= size && !parser->thinking;
}

static void release_space(Parser *parser) {
    const char *space = buffer_text(&parser->space);
    size_t skipped = !parser->in_prose && parser->trims_start ? strspn(space, "\r\n") : 0;
    emit(parser, space + skipped, parser->space.size - skipped);
    buffer_truncate(&parser->space, 0);
    parser->in_prose = true;
}

/* Takes the output from `start` up to the reader. */
static void add_prose(Parser *parser, size_t start) {
    const char *text = parser->reader.text.data;
    size_t end = parser->reader.at, first = start, last = end;
    while (!parser->in_prose && first < end && is_space(text[first])) first++;
    while (last > first && is_break(text[last - 1])) last--;
    buffer_append(&parser->space, text + start, first - start);
    if (last > first) {
        release_space(parser);
        emit(parser, text + first, last - first);
    }
    buffer_append(&parser->space, text + last, end - last);
}

static void pass_mark(Parser *parser) {
    buffer_truncate(&parser->space, 0);
    parser->in_prose = false;
    parser->trims_start = !parser->has_text; /* texts around a call must not run together */
}

static void set_thinking(Parser *parser, bool thinking) {
    parser->thinking = thinking;
    parser->marks[MARK_THINKING_CLOSE] = thinking ? parser->reader.options->thinking->close : NULL;
}

/* Whether the first text that is not white space is `mark`. */
static Match starts_with(Parser *parser, const char *mark) {
    Reader *reader = &parser->reader;
    size_t start = reader->at;
    bool settled = reader_skip_space(reader);
    add_prose(parser, start);
    return settled ? reader_match(reader, reader->at, mark) : MATCH_WAIT;
}

/* The functions that read a part return false to wait for more output. */

/* A model may repeat the mark with which its prompt ends. */
static bool read_start(Parser *parser) {
    const char *open = parser->reader.options->thinking->open;
    Match match = starts_with(parser, open);
    if (match == MATCH_WAIT) return false;
    if (match == MATCH_YES) {
        parser->reader.at += strlen(open);
        pass_mark(parser);
        set_thinking(parser, true);
    }
    parser->phase = parser->thinking ? PHASE_PROSE : PHASE_ANSWER_START;
    return true;
}

static void start_calls(Parser *parser, size_t mark_size) {
    Reader *reader = &parser->reader;
    reader->tentative = parser->thinking || !mark_size;
    reader->text_start = reader->at;
    if (parser->thinking) parser->thought_size = reader->at;
    reader->at += mark_size;
    parser->phase = PHASE_CALLS;
}

static bool read_answer_start(Parser *parser) {
    const ParserOptions *options = parser->reader.options;
    Match match = reads_calls(options) && options->calls->bare ? starts_with(parser, "{") : MATCH_NO;
    if (match == MATCH_YES) start_calls(parser, 0);
    if (match == MATCH_NO) parser->phase = PHASE_PROSE;
    return match != MATCH_WAIT;
}

/* Whether the mark at the reader counts, or is only text. */
static Match counts(const Parser *parser, int mark) {
    const Reader *reader = &parser->reader;
    if (mark == MARK_CALL || mark == MARK_BARE_CALL) {
        if (reader->at < parser->calls_from || (mark == MARK_BARE_CALL && parser->thinking)) return MATCH_NO;
    }
    if (!reader->options->formatted || !parser->has_text) return MATCH_YES;
    bool is_last = mark == MARK_TEXT_CLOSE && reader->at + strlen(parser->marks[mark]) == reader->text.size;
    return !is_last ? MATCH_NO : reader->ended ? MATCH_YES : MATCH_WAIT;
}

static bool read_prose(Parser *parser) {
    Reader *reader = &parser->reader;
    size_t start = reader->at;
    int found = reader_find(reader, parser->marks, MARK_COUNT);
    add_prose(parser, start);
    Match match = found < 0 ? MATCH_WAIT : counts(parser, found);
    if (match == MATCH_NO) add_prose(parser, reader->at++);
    if (match != MATCH_YES) return match == MATCH_NO;
    if (found == MARK_CALL || found == MARK_BARE_CALL) {
        start_calls(parser, found == MARK_CALL ? strlen(parser->marks[found]) : 0);
        return true;
    }
    reader->at += strlen(parser->marks[found]);
    pass_mark(parser);
    if (parser->thinking) {
        turn_close(reader->turn);
        parser->thought_size = reader->at;
        parser->phase = PHASE_ANSWER_START;
    }
    set_thinking(parser, false);
    return true;
}

static ReadStatus read_markup(Parser *parser) {
    Reader *reader = &parser->reader;
    if (reader->options->calls->style == CALLS_JSON) return json_calls_read(&parser->json, reader);
    bool is_xml = reader->options->calls->style == CALLS_XML;
    ReadStatus status;
    do status = is_xml ? xml_call_step(&parser->tagged, reader) : glm_call_step(&parser->tagged, reader);
    while (status == READ_ON);
    return status;
}

static bool read_calls(Parser *parser) {
    Reader *reader = &parser->reader;
    ReadStatus status = read_markup(parser);
    int calls = reader->turn->call_count + reader->dropped.call_count;
    if (calls > parser->calls_seen || status == READ_DONE) {
        parser->calls_seen = calls;
        parser->thinking = false; /* its closing mark is still dropped if it follows */
        pass_mark(parser);
    }
    if (status == READ_WAIT) return false;
    if (status == READ_TEXT) {
        parser->calls_from = reader->at;
        reader->at = reader->text_start;
    }
    tagged_call_reset(&parser->tagged);
    json_calls_reset(&parser->json);
    parser->phase = PHASE_PROSE;
    return true;
}

static bool step(Parser *parser) {
    switch (parser->phase) {
    case PHASE_START: return read_start(parser);
    case PHASE_ANSWER_START: return read_answer_start(parser);
    case PHASE_PROSE: return read_prose(parser);
    default: return read_calls(parser);
    }
}

Parser *parser_open(const ParserOptions *options, uint64_t id_seed, Turn *turn) {
    Parser *parser = xcalloc(1, sizeof *parser);
    parser->reader = (Reader){.options = options, .turn = turn, .id_seed = id_seed};
    bool may_think = options->thinking && options->opening != OPENING_ANSWER;
    parser->phase = options->continues ? PHASE_PROSE : may_think ? PHASE_START : PHASE_ANSWER_START;
    parser->in_prose = options->continues;
    parser->trims_start = options->thinking;
    set_thinking(parser, may_think && options->opening == OPENING_THINKING);
    if (reads_calls(options)) parser->marks[MARK_CALL] = options->calls->open;
    if (reads_calls(options) && options->calls->style == CALLS_XML)
        parser->marks[MARK_BARE_CALL] = XML_NAME_OPEN;
    if (options->calls) {
        parser->marks[MARK_TEXT_OPEN] = options->calls->text_open;
        parser->marks[MARK_TEXT_CLOSE] = options->calls->text_close;
    }
    return parser;
}

void parser_close(Parser *parser) {
    if (!parser) return;
    tagged_call_reset(&parser->tagged);
    json_calls_reset(&parser->json);
    turn_free(&parser->reader.dropped);
    buffer_free(&parser->reader.text);
    buffer_free(&parser->space);
    free(parser);
}

void parser_push(Parser *parser, const char *text, size_t size) {
    const ParserOptions *options = parser->reader.options;
    if (!options->thinking && !parser->marks[MARK_CALL] && !parser->marks[MARK_TEXT_OPEN]) {
        emit(parser, text, size); /* no mark can follow, so not even white space waits */
        return;
    }
    buffer_append(&parser->reader.text, text, size);
    while (step(parser)) continue;
}

void parser_finish(Parser *parser, bool cut) {
    parser->reader.ended = true;
    parser->reader.cut = cut;
    parser_push(parser, "", 0);
    if (parser->in_prose || !parser->calls_seen) release_space(parser);
    turn_close(parser->reader.turn);
}

bool parser_is_thinking(const Parser *parser) { return parser->thinking; }

size_t parser_thought_size(const Parser *parser, bool *is_over) {
    *is_over = !parser->thinking && parser->phase != PHASE_START;
    return parser->thinking && parser->phase == PHASE_PROSE ? parser->reader.at : parser->thought_size;
}
