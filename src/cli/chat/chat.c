/* nibble chat: a conversation in the terminal, as a client of Chat Completions. */
#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/words.h"
#include "cli/chat/editor.h"
#include "cli/client/own_server.h"
#include "cli/client/target.h"
#include "cli/commands.h"
#include "cli/text_input.h"

#define DIM "\033[2m"
#define PLAIN "\033[0m"

typedef struct {
    const Flags *flags;
    Client client;
    json_t *messages;
    enum { THINK_DEFAULT, THINK_ON, THINK_OFF } think;
} Chat;

typedef enum { PART_NONE, PART_THINKING, PART_ANSWER } ReplyPart;

typedef struct {
    ReplyPart part; /* that was last shown */
    bool at_line_start, finished, cut_short;
    Buffer answer;
    double sent_at, first_at, last_at;
    int64_t tokens;
} Reply;

/* For the signal handler. */
static volatile sig_atomic_t may_interrupt, interrupted;

/* A second Ctrl-C ends the process, in case the server has fallen silent. */
static void on_signal(int number) {
    if (number == SIGINT && may_interrupt && !interrupted) {
        interrupted = true;
        return;
    }
    own_server_on_signal(number);
}

/* Only answers go to standard output, so that it can be piped. */
static FILE *stream_of(ReplyPart part) { return part == PART_ANSWER ? stdout : stderr; }

static void print(ReplyPart part, const char *text) {
    FILE *out = stream_of(part);
    bool dim = part != PART_ANSWER && is_rich_terminal(fileno(out));
    Buffer safe = {0};
    append_printable(&safe, text, "\n\t");
    fprintf(out, "%s%s%s", dim ? DIM : "", buffer_text(&safe), dim ? PLAIN : "");
    fflush(out);
    buffer_free(&safe);
}

static void end_part(Reply *reply) {
    if (reply->part != PART_NONE && !reply->at_line_start) print(reply->part, "\n");
    reply->at_line_start = true;
}

static void show(Reply *reply, ReplyPart part, const char *text, double now) {
    if (!text || !*text) return;
    if (reply->first_at == 0) reply->first_at = now;
    if (part == PART_ANSWER) buffer_puts(&reply->answer, text);
    if (part != reply->part) text += strspn(text, "\n");
    if (!*text) return;
    if (part != reply->part) end_part(reply);
    print(part, text);
    reply->part = part;
    reply->at_line_start = text[strlen(text) - 1] == '\n';
}

static bool take_chunk(void *context, const json_t *chunk, double now, Error *error) {
    Reply *reply = context;
    const json_t *choice = json_array_get(json_object_get(chunk, "choices"), 0);
    const json_t *delta = json_object_get(choice, "delta"),
                 *reason = json_object_get(choice, "finish_reason");
    const char *thinking = json_string_value(json_object_get(delta, "reasoning"));
    if (!thinking) thinking = json_string_value(json_object_get(delta, "reasoning_content"));
    show(reply, PART_THINKING, thinking, now);
    show(reply, PART_ANSWER, json_string_value(json_object_get(delta, "content")), now);
    if (choice) reply->last_at = now;
    reply->finished |= json_is_string(reason);
    reply->cut_short |= json_is_word(reason, "length");
    const json_t *tokens = json_object_get(json_object_get(chunk, "usage"), "completion_tokens");
    if (tokens) reply->tokens = json_integer_value(tokens);
    return !interrupted || error_set(error, "interrupted");
}

static void show_speed(const Reply *reply) {
    Buffer line = {0};
    buffer_putc(&line, '[');
    if (reply->tokens)
        buffer_printf(&line, "%lld token%s, ", (long long)reply->tokens, reply->tokens == 1 ? "" : "s");
    if (reply->tokens > 1 && reply->first_at > 0 && reply->last_at > reply->first_at)
        buffer_printf(&line, "%.1f tokens/s, ",
                      (double)(reply->tokens - 1) / (reply->last_at - reply->first_at));
    if (reply->first_at > 0)
        buffer_printf(&line, "the first after %.2f s", reply->first_at - reply->sent_at);
    else
        buffer_puts(&line, "no text");
    buffer_printf(&line, "%s]\n", reply->cut_short ? "; stopped at the limit" : "");
    print(PART_NONE, line.data);
    buffer_free(&line);
}

static void add_message(Chat *chat, const char *role, const char *text) {
    json_array_append_new(chat->messages,
                          json_pack("{ssso}", "role", role, "content", json_string_nocheck(text)));
}

/* nibble translates the field for any template. vLLM reads only the template's variable. */
static void write_template_fields(const Chat *chat, JsonWriter *json) {
    json_t *given = flags_json(chat->flags, "default-chat-template-kwargs");
    json_t *variables = given ? json_copy(given) : json_object();
    if (chat->think != THINK_DEFAULT) {
        json_write_bool(json, "enable_thinking", chat->think == THINK_ON);
        json_object_set_new(variables, "enable_thinking", json_boolean(chat->think == THINK_ON));
    }
    if (json_object_size(variables)) json_write_value(json, "chat_template_kwargs", variables);
    json_decref(variables);
}

static char *write_request(const Chat *chat) {
    const Flags *flags = chat->flags;
    Buffer body = {0};
    JsonWriter json = {.out = &body};
    json_begin_object(&json, NULL);
    json_write_string(&json, "model", chat->client.model);
    json_write_value(&json, "messages", chat->messages);
    if (flags_given(flags, "max-tokens"))
        json_write_value(&json, "max_tokens", flags_json(flags, "max-tokens"));
    if (flags_given(flags, "temperature"))
        json_write_value(&json, "temperature", flags_json(flags, "temperature"));
    write_template_fields(chat, &json);
    json_write_bool(&json, "stream", true);
    json_write_raw(&json, "stream_options", "{\"include_usage\":true}");
    json_end_object(&json);
    return buffer_take(&body);
}

/* A turn that got no answer is forgotten, since many templates refuse two of the user's in a row. */
static bool take_turn(Chat *chat, const char *text, Error *error) {
    add_message(chat, "user", text);
    char *body = write_request(chat);
    Reply reply = {.sent_at = clock_seconds()};
    bool ok = client_stream(&chat->client, "/v1/chat/completions", body, take_chunk, &reply, error) &&
              (reply.finished || error_set(error, "the server ended its stream before the reply"));
    end_part(&reply);
    if (ok) show_speed(&reply);
    if (ok || reply.answer.size)
        add_message(chat, "assistant", buffer_text(&reply.answer));
    else
        json_array_remove(chat->messages, json_array_size(chat->messages) - 1);
    buffer_free(&reply.answer);
    free(body);
    return ok || interrupted;
}

static void start_over(Chat *chat) {
    json_array_clear(chat->messages);
    if (flags_given(chat->flags, "system-prompt"))
        add_message(chat, "system", flags_text(chat->flags, "system-prompt"));
}

static bool is_blank(const char *text) { return !text[strspn(text, " \t\n")]; }

/* A slash and a word. Anything longer, such as a path, is a message. */
static bool is_command(const char *text) { return fnmatch("/+([a-z?])*( )", text, FNM_EXTMATCH) == 0; }

/* False if it ends the chat. */
static bool run_command(Chat *chat, const char *text) {
    static const char HELP[] = "/think, /nothink  turn the model's thinking on or off\n"
                               "/clear            forget the conversation\n"
                               "/exit, Ctrl-D     leave\n"
                               "Ctrl-C            stop a reply\n"
                               "A \\ at the end of a line goes on in the next.\n";
    if (is_listed(text, " ", "/exit")) return false;
    if (is_listed(text, " ", "/clear"))
        start_over(chat);
    else if (is_listed(text, " ", "/think"))
        chat->think = THINK_ON;
    else if (is_listed(text, " ", "/nothink"))
        chat->think = THINK_OFF;
    else
        print(PART_NONE, HELP);
    return true;
}

/* A failed turn is only reported. */
static void converse(Chat *chat) {
    Editor editor = editor_open();
    may_interrupt = true;
    print(PART_NONE, "/help lists the commands, and Ctrl-D leaves.\n");
    for (bool ended = false; !ended; interrupted = false) {
        char *text = editor_read(&editor);
        Error error;
        if (!text) {
            print(PART_NONE, "\n");
            ended = !interrupted;
        } else if (is_command(text)) {
            ended = !run_command(chat, text);
        } else if (!is_blank(text) && !take_turn(chat, text, &error)) {
            log_error("%s", error.message);
        }
        free(text);
    }
}

/* All of it is one message, without its last line break. */
static bool read_pipe(Buffer *message, Error *error) {
    if (!text_input_read(message, "-", error)) return false;
    if (is_blank(buffer_text(message)))
        return error_set(error, "the input is empty; pipe a message in, or use a terminal");
    if (message->data[message->size - 1] == '\n') buffer_truncate(message, message->size - 1);
    return true;
}

bool chat_run(const Flags *flags, Error *error) {
    Chat chat = {.flags = flags, .messages = json_array()};
    if (flags_given(flags, "think")) chat.think = flags_bool(flags, "think") ? THINK_ON : THINK_OFF;
    start_over(&chat);
    own_server_catch_signals(on_signal);
    if (target_is_running(flags, TARGET_MAIN)) target_warn_of_server_flags(flags);
    bool piped = !isatty(STDIN_FILENO);
    Buffer message = {0};
    bool ok = (!piped || read_pipe(&message, error)) && target_open(&chat.client, flags, TARGET_MAIN, error);
    if (ok && piped) ok = take_turn(&chat, message.data, error);
    if (ok && !piped) converse(&chat);
    target_close(&chat.client);
    buffer_free(&message);
    json_decref(chat.messages);
    return ok;
}
