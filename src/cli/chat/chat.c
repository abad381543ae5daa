/* nibble chat: a conversation in the terminal, as a client of Chat Completions. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/chat/editor.h"
#include "cli/chat/own_server.h"
#include "cli/commands.h"
#include "cli/flags/flag_table.h"

#define DIM "\033[2m"
#define PLAIN "\033[0m"

typedef struct {
    const Flags *flags;
    Client client;
    json_t *messages;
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
static OwnServer own_server;
static volatile sig_atomic_t may_interrupt, interrupted;

/* A second Ctrl-C ends the process, in case the server has fallen silent. */
static void on_signal(int number) {
    if (number == SIGINT && may_interrupt && !interrupted) {
        interrupted = true;
        return;
    }
    own_server_abandon(&own_server);
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void) {
    static const int NUMBERS[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < COUNT_OF(NUMBERS); i++)
        sigaction(NUMBERS[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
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

static char *write_request(const Chat *chat) {
    static const struct {
        const char *flag, *field;
    } PASSED_ON[] = {{"max-tokens", "max_tokens"},
                     {"temperature", "temperature"},
                     {"default-chat-template-kwargs", "chat_template_kwargs"}};
    Buffer body = {0};
    JsonWriter json = {.out = &body};
    json_begin_object(&json, NULL);
    json_write_string(&json, "model", chat->client.model);
    json_write_value(&json, "messages", chat->messages);
    for (size_t i = 0; i < COUNT_OF(PASSED_ON); i++)
        if (flags_given(chat->flags, PASSED_ON[i].flag))
            json_write_value(&json, PASSED_ON[i].field, flags_json(chat->flags, PASSED_ON[i].flag));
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
    bool ok = client_stream(&chat->client, "chat/completions", body, take_chunk, &reply, error) &&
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

/* On a terminal, a failed turn is only reported. */
static bool converse(Chat *chat, Error *error) {
    Editor editor = editor_open();
    may_interrupt = editor.terminal;
    if (editor.terminal)
        print(PART_NONE, "Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves.\n");
    start_over(chat);
    for (bool ended = false; !ended; interrupted = false) {
        char *text = editor_read(&editor);
        bool ok = true;
        if (!text && editor.terminal) putchar('\n');
        if (!text || strcmp(text, "/exit") == 0)
            ended = !interrupted;
        else if (strcmp(text, "/clear") == 0)
            start_over(chat);
        else if (text[strspn(text, " \t\n")])
            ok = take_turn(chat, text, error);
        free(text);
        if (!ok && !editor.terminal) return false;
        if (!ok) log_error("%s", error->message);
    }
    return true;
}

static void warn_of_server_flags(const Flags *flags) {
    FOR_EACH_FLAG(COMMAND_SERVE, group, flag) {
        bool used = strcmp(flag->name, "model") == 0 || strcmp(flag->name, "config") == 0 ||
                    strcmp(flag->name, "api-key") == 0 ||
                    strcmp(flag->name, "default-chat-template-kwargs") == 0;
        if (!used && flags_given(flags, flag->name))
            log_warning("--%s has no effect on a server that is already running", flag->name);
    }
}

static bool reach_server(Chat *chat, Error *error) {
    const Flags *flags = chat->flags;
    const char *target = flags_text(flags, "model");
    if (strncmp(target, "http://", strlen("http://")) != 0 &&
        strncmp(target, "https://", strlen("https://")) != 0)
        return own_server_start(&own_server, &chat->client, error);
    warn_of_server_flags(flags);
    const char *key = json_string_value(json_array_get(flags_json(flags, "api-key"), 0));
    return client_open(&chat->client, target, flags_text(flags, "model-name"),
                       key ? key : getenv("OPENAI_API_KEY"), error) &&
           client_find_model(&chat->client, error);
}

bool chat_run(const Flags *flags, Error *error) {
    Chat chat = {.flags = flags, .messages = json_array()};
    catch_signals();
    bool ok = reach_server(&chat, error) && converse(&chat, error);
    own_server_stop(&own_server);
    client_close(&chat.client);
    json_decref(chat.messages);
    return ok;
}
