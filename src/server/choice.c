#include "server/choice.h"

#include <string.h>
#include <sys/random.h>

#include "base/memory.h"

static void add_score(ScoreList *list, const Event *event) {
    size_t top = (size_t)event->top_count;
    list->top_count = event->top_count;
    RESERVE(list->scores, list->capacity, list->count + 1);
    RESERVE(list->top, list->top_capacity, (list->count + 1) * top + 1);
    list->scores[list->count] = event->score;
    if (top) memcpy(list->top + list->count * top, event->top, top * sizeof *event->top);
    list->count++;
}

static void start_text(Choice *choice) {
    const Request *request = choice->request;
    choice->detokenizer = (Detokenizer){.tokenizer = request->server->tokenizer,
                                        .skip_special_tokens = request->skip_special_tokens};
    if (request->is_chat) {
        /* Not from the request's seed: agents need ids that differ between turns. */
        uint64_t id_seed;
        CHECK(getrandom(&id_seed, sizeof id_seed, 0) == sizeof id_seed);
        choice->parser = parser_open(&request->parsing, id_seed, &choice->turn);
    }
    size_t count = json_array_size(request->stop_strings);
    if (!count) return;
    const char **strings = xcalloc(count, sizeof *strings);
    size_t *sizes = xcalloc(count, sizeof *sizes);
    for (size_t i = 0; i < count; i++) {
        strings[i] = json_string_value(json_array_get(request->stop_strings, i));
        sizes[i] = json_string_length(json_array_get(request->stop_strings, i));
    }
    choice->stops = stop_matcher_open(&(StopMatcherOptions){strings, sizes, count, request->include_stop});
    if (request->parsing.thinking) choice->thoughts = thought_filter_open(&request->parsing);
    free((void *)strings);
    free(sizes);
}

/* Moves `piece` to the text, through the stop strings. */
static void add_piece(Choice *choice) {
    const char *piece = buffer_text(&choice->piece);
    size_t size = choice->piece.size;
    int stop = NO_STOP;
    if (!choice->stops)
        buffer_append(&choice->text, piece, size);
    else if (choice->output.count <= (size_t)choice->request->min_tokens)
        stop_matcher_pass(choice->stops, piece, size, &choice->text);
    else
        stop = stop_matcher_push(choice->stops, piece, size, &choice->text);
    buffer_truncate(&choice->piece, 0);
    if (stop == NO_STOP) return;
    choice->ending = ENDING_STOP_STRING;
    choice->stop = stop;
}

/* Some families' marks are special tokens, which the parser needs to see. */
static void detokenize(Choice *choice, int32_t token) {
    const Request *request = choice->request;
    size_t size;
    const char *bytes = tokenizer_token_bytes(request->server->tokenizer, token, &size);
    choice->detokenizer.skip_special_tokens =
        request->skip_special_tokens && !parser_reads_mark(&request->parsing, bytes, size);
    detokenizer_push(&choice->detokenizer, token, &choice->piece);
}

static void add_text(Choice *choice, const Event *event) {
    if (choice->output.count == 1) start_text(choice);
    bool is_stop_token = event->last && event->reason == FINISH_STOP;
    if (!is_stop_token || choice->request->include_stop) detokenize(choice, event->score.token);
    if (event->last) detokenizer_finish(&choice->detokenizer, &choice->piece);
    if (choice->thoughts &&
        thought_filter_push(choice->thoughts, &choice->piece, event->last, &choice->text)) {
        thought_filter_close(choice->thoughts);
        choice->thoughts = NULL;
    }
    add_piece(choice);
    if (!choice->stops || !(event->last || choice->ending)) return;
    if (!choice->ending) stop_matcher_finish(choice->stops, &choice->text);
    stop_matcher_close(choice->stops);
    choice->stops = NULL;
}

static Ending ending_of(const Request *request, const Event *event) {
    const ServerOptions *server = request->server;
    if (event->reason != FINISH_STOP) return ENDING_LENGTH;
    bool is_eos = !request->ignore_eos && server->eos_count && event->stop_token == server->eos_tokens[0];
    return is_eos ? ENDING_EOS : ENDING_STOP_TOKEN;
}

/* Takes the text that the last token released, from `start` on. The marks of thinking count as thinking. */
static void parse(Choice *choice, size_t start) {
    bool was_thinking = parser_is_thinking(choice->parser);
    parser_push(choice->parser, buffer_text(&choice->text) + start, choice->text.size - start);
    choice->reasoning_tokens += was_thinking || parser_is_thinking(choice->parser);
}

/* A stop string cuts a call short, unless it is the mark that ends calls. */
static bool was_cut(const Choice *choice) {
    if (choice->ending != ENDING_STOP_STRING) return choice->ending == ENDING_LENGTH;
    const CallMarkup *calls = choice->request->parsing.calls;
    const char *stop = json_string_value(json_array_get(choice->request->stop_strings, (size_t)choice->stop));
    return !calls || strcmp(stop, calls->close) != 0;
}

void choice_take(Choice *choice, const Event *event) {
    choice->cached_tokens = event->cached_tokens;
    if (event->kind == EVENT_PROMPT_SCORE) add_score(&choice->prompt_scores, event);
    if (event->kind == EVENT_TOKEN) {
        size_t start = choice->text.size;
        add_score(&choice->output, event);
        if (choice->request->server->tokenizer) add_text(choice, event);
        if (choice->parser) parse(choice, start);
    }
    if (!choice->ending && (event->last || event->kind == EVENT_FINISH)) {
        choice->ending = ending_of(choice->request, event);
        choice->stop = event->stop_token;
    }
    if (choice->ending && choice->parser) parser_finish(choice->parser, was_cut(choice));
}

bool choice_wants_tools(const Choice *choice) {
    return choice->ending && choice->ending != ENDING_LENGTH && choice->turn.call_count &&
           !turn_last(&choice->turn)->cut;
}

const char *choice_finish_reason(const Choice *choice) {
    if (!choice->ending) return NULL;
    if (choice_wants_tools(choice) && choice->request->tool_choice != TOOL_CHOICE_NAMED) return "tool_calls";
    return choice->ending == ENDING_LENGTH ? "length" : "stop";
}

Usage choices_usage(const Choice *choices, int count) {
    Usage usage = {0};
    for (int i = 0; i < count; i++) {
        usage.output += (int64_t)choices[i].output.count;
        usage.reasoning += choices[i].reasoning_tokens;
        if (i % choices->request->samples) continue;
        usage.prompt += (int64_t)choices[i].prompt->tokens.count;
        usage.cached += choices[i].cached_tokens;
    }
    return usage;
}

void choice_mark_sent(Choice *choice) {
    choice->sent.anything = true;
    choice->sent.text_bytes = choice->text.size;
    choice->sent.tokens = choice->output.count;
}

void choice_free(Choice *choice) {
    buffer_free(&choice->text);
    buffer_free(&choice->piece);
    parser_close(choice->parser);
    thought_filter_close(choice->thoughts);
    turn_free(&choice->turn);
    free(choice->prompt_scores.scores);
    free(choice->prompt_scores.top);
    free(choice->output.scores);
    free(choice->output.top);
    stop_matcher_close(choice->stops);
}
