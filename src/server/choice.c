#include "server/choice.h"

#include <string.h>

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
    size_t count = json_array_size(request->stop_strings);
    if (!count) return;
    const char **strings = xcalloc(count, sizeof *strings);
    size_t *sizes = xcalloc(count, sizeof *sizes);
    for (size_t i = 0; i < count; i++) {
        strings[i] = json_string_value(json_array_get(request->stop_strings, i));
        sizes[i] = json_string_length(json_array_get(request->stop_strings, i));
    }
    choice->stops = stop_matcher_open(&(StopMatcherOptions){strings, sizes, count, request->include_stop});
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

static void add_text(Choice *choice, const Event *event) {
    if (choice->output.count == 1) start_text(choice);
    bool is_stop_token = event->last && event->reason == FINISH_STOP;
    if (!is_stop_token || choice->request->include_stop)
        detokenizer_push(&choice->detokenizer, event->score.token, &choice->piece);
    if (event->last) detokenizer_finish(&choice->detokenizer, &choice->piece);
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

void choice_take(Choice *choice, const Event *event) {
    choice->cached_tokens = event->cached_tokens;
    if (event->kind == EVENT_PROMPT_SCORE) add_score(&choice->prompt_scores, event);
    if (event->kind == EVENT_TOKEN) {
        add_score(&choice->output, event);
        if (choice->request->server->tokenizer) add_text(choice, event);
    }
    if (choice->ending || !(event->last || event->kind == EVENT_FINISH)) return;
    choice->ending = ending_of(choice->request, event);
    choice->stop = event->stop_token;
}

bool choice_wants_tools(const Choice *choice) {
    return choice->ending && choice->ending != ENDING_LENGTH && choice->turn.call_count &&
           !turn_last(&choice->turn)->cut;
}

void choice_mark_sent(Choice *choice) {
    choice->sent.anything = true;
    choice->sent.text_bytes = choice->text.size;
    choice->sent.tokens = choice->output.count;
}

void choice_free(Choice *choice) {
    buffer_free(&choice->text);
    buffer_free(&choice->piece);
    free(choice->prompt_scores.scores);
    free(choice->prompt_scores.top);
    free(choice->output.scores);
    free(choice->output.top);
    stop_matcher_close(choice->stops);
}
